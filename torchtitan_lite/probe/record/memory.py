"""Records a rank's memory: the allocator's on a GPU, and on the CPU what the rank added to its resident pages."""

import re
import sys

import wrapt

from torchtitan_lite.core.records import MemoryRecord, MemoryUseRecord
from torchtitan_lite.probe.context import Instrument, ProbeContext
from torchtitan_lite.probe.step import Step

_STATUS_FIELD = re.compile(rb"^(VmHWM|VmRSS|RssFile):\s+(\d+) kB", re.MULTILINE)


class MemoryRecorder(Instrument):
    subject, writes = "memory", (MemoryRecord, MemoryUseRecord)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._resident = _ResidentGauge()
        self._is_on_gpu: bool | None = None
        self._peak = 0

    def step_ended(self, step: Step) -> None:
        """The peak is read at every step, because a trainer may reset the allocator's, and a rank may be killed."""
        self.context.write(MemoryUseRecord(step.number, self._sample()))

    def finish(self) -> None:
        self._sample()

    def _sample(self) -> int:
        if self._is_on_gpu is None:  # A script that is given GPUs may be written for the CPU.
            self._is_on_gpu = _cuda_bytes()[0] > 0
        used, peak = _cuda_bytes() if self._is_on_gpu else self._resident.used_and_peak_bytes()
        if peak > self._peak:
            self._peak = peak
            self.context.write(MemoryRecord(peak))
        return used


def peak_bytes(device: str) -> int:
    """This process's peak since it started, with its imports."""
    return (_cuda_bytes() if device == "cuda" else _resident())[1]


def _cuda_bytes() -> tuple[int, int]:
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return 0, 0
    devices = range(torch.cuda.device_count())
    return max(map(torch.cuda.memory_allocated, devices)), max(map(torch.cuda.max_memory_allocated, devices))


class _ResidentGauge:
    """Leaves out mapped files and the import of torch, which forked ranks share, so that launchers agree."""

    _IMPORTS = ("torch", "torch._dynamo")

    def __init__(self) -> None:
        self._floor = _resident()[0]
        self._before_import: dict[str, int] = {}
        if late := [name for name in self._IMPORTS if name not in sys.modules]:
            for name in late:
                wrapt.register_post_import_hook(self._imported, name)
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: object) -> None:
        if name in self._IMPORTS:
            self._before_import[name] = _resident()[0]

    def _imported(self, module: object) -> None:
        if (before := self._before_import.get(getattr(module, "__name__", ""))) is not None:
            self._floor += _resident()[0] - before

    def used_and_peak_bytes(self) -> tuple[int, int]:
        used, highest = _resident()
        return used - self._floor, highest - self._floor


def _resident() -> tuple[int, int]:
    """Resident bytes that no file backs: now, and at their highest."""
    with open("/proc/self/status", "rb") as status:
        kib = {name: int(value) for name, value in _STATUS_FIELD.findall(status.read())}
    files = kib.get(b"RssFile", 0)
    return (kib[b"VmRSS"] - files) * 1024, (kib.get(b"VmHWM", kib[b"VmRSS"]) - files) * 1024
