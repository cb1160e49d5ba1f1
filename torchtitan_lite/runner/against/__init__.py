"""`--against`: runs each test on another revision or interpreter too. docs/checks.md describes it.

git       revisions, and their files
checkout  a revision's copy of the working tree, and a test as that revision defines it
sides     adds each test's old side to the plan
sources   which files each side read, and the diff of those

The old side has today's seeds, `max_steps` and timeouts, and submodules at the old commits. What it writes stays
private, also under `writes`. A test is not compared if its old side read a changed file from the working tree, if an
installed copy of the project is out of date, if a compiled extension's sources changed, or if it reads no tracked file.
The cached old side runs again when its definition, a package, a variable other than a CI service's own, the kind of
CPU or the untracked files change.
"""
