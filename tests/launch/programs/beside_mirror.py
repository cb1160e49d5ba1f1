"""Found only when `sys.path` starts with the program's folder."""
