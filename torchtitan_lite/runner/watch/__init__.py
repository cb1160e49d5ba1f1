"""`--watch`: one runner and its warm servers stay, and each save starts a run.

events     follows folders, with watchfiles
saves      which changes of files are saves that concern the tests
stale      code that a warm server or the runner has imported, and that has changed since
runner     starts, drops and repeats runs

Events only decide when a run starts. Which tests it reuses follows from the files themselves, in `runner/reuse.py`.
"""
