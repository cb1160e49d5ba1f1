"""Records and traces to numbers and diagnoses. Nothing here imports torch."""
