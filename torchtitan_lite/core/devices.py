"""What a test's ranks run on."""

from typing import Literal

Device = Literal["cpu", "cuda", "simulated"]
DEVICE_CHOICES = ("auto", "cpu", "cuda", "simulated")
DEVICE_HELP = "auto: GPUs if there are any, or else the CPU; simulated: GPUs that the CPU simulates"
