"""Takes each of a job's first steps again, on a plain twin of the model.

`calls` records the real forward calls and the gradients that enter them, `twin` repeats them, `writes` follows the
real gradients to the update, and `recorder` records both. compare/replay.py compares the two.
"""
