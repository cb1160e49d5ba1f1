"""Keeps a test's jobs from changing the user's files. docs/isolation.md describes the rules and the three levels.

    policy   which paths are private to the test, shared or protected
    view     picks the level on the job's machine, and puts a process under it
    mounts   the level `overlay`
    mirror   the private working directory of the levels `landlock` and `python`
    guard    the audit hook in the ranks
    changes  what the runner does with a test's changes afterwards
    kernel   system calls

Ranks import all but `changes`, so those use the standard library only.
"""
