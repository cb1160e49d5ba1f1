"""Compares any two folders: `comparer` finds the first step that differs, and `stages` finds the cause."""
