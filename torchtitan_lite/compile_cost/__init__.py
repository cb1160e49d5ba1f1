"""Catches compile-time regressions by counting instructions or calls, which repeat where seconds do not."""
