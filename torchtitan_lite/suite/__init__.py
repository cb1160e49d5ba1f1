"""What to run: definitions, loading, matrices and selection."""
