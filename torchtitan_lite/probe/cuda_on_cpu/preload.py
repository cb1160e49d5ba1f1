"""A warm server imports this before the suite's `preload`, since libraries look for a GPU as they are imported."""

from torchtitan_lite.probe.cuda_on_cpu import turn_on

turn_on()
