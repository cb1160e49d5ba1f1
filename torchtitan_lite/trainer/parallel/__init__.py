"""One file for each kind of parallelism. The model itself has no parallelism code."""
