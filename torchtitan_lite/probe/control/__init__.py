"""The instruments that change a job, each under one field of `Controls`."""
