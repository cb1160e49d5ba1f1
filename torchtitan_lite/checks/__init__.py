"""Figures to verdicts."""
