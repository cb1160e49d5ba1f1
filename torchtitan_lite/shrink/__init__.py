"""Cutting a failing test down to the fewest overrides and ranks that fail the same way."""
