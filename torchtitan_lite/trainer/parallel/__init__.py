"""One file for each kind of parallelism. The model knows of none of them."""
