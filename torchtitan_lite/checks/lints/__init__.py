"""Lints: known slips that one test shows, and that its reference may share. docs/lints.md has a section for each."""
