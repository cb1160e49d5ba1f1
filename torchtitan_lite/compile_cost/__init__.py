"""Gates compile time on a count that repeats."""
