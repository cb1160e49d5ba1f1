"""What every layer shares. Ranks import all of it but `manifest`, which needs pydantic."""
