"""Checks for the built-in trainer. The config says what to look for, and the probe's records show what happened."""

from torchtitan_lite.adapters.llama.checks import computation, layout, outputs, validation  # noqa: F401
