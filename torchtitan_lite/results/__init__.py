"""The typed form of results.json."""
