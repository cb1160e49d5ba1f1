"""The instruments that only watch a job, and write its records."""
