"""`--against`: runs each test on another revision or interpreter too. docs/against.md describes it.

git       revisions, and their files
checkout  a revision's copy of the working tree, and a test as that revision defines it
sides     adds each test's old side to the plan
sources   which files each side read, and the diff of those
"""
