"""Files to figures. Nothing here imports torch."""
