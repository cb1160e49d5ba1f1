"""The adapter for the built-in Llama trainer."""
