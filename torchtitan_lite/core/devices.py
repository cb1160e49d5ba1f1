"""What a test's ranks run on."""

from typing import Literal

Device = Literal["cpu", "cuda", "simulated"]
DEVICE_CHOICES = ("auto", "cpu", "cuda", "simulated")
