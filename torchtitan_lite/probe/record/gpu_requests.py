"""On simulated GPUs: whether the program asked for a GPU, or torch chose one because it saw one."""

import os
import sys
from types import FrameType
from typing import Any

from torchtitan_lite import simulated_gpu
from torchtitan_lite.compat.compiler import never_trace
from torchtitan_lite.compat.interception import intercept
from torchtitan_lite.core.records import GpuRequest, GpuRequestsRecord
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext

_QUESTIONS = (
    ("torch._C", "_cuda_getDeviceCount"),
    ("torch._C", "_accelerator_getAccelerator"),
    ("torch.cuda", "_device_count_nvml"),
)
_USES = (("torch._C", "_cuda_init"), ("torch._C", "_cuda_setDevice"))
# These modules pass on their caller's question. The others, such as FSDP's, ask in order to choose a default.
_PASS_ON_QUESTIONS = ("torch.cuda", "torch.accelerator", "torchtitan_lite.compat.interception")
_CHOOSE_A_DEVICE = ("torch.distributed.fsdp", "torch.optim", "torch.utils.data", "torchtitan_lite.probe")


class GpuRequestRecorder(Instrument):
    subject = "requests for a GPU"
    writes = (GpuRequestsRecord,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._seen: set[GpuRequest] = set()
        self._written: tuple[int, int] | None = None
        if simulated_gpu.is_on():
            for target in _QUESTIONS:
                intercept(target, self._question)
            for target in _USES:
                intercept(target, self._use)
            intercept(("torch.distributed.distributed_c10d", "_new_process_group_helper"), self._new_group)
            never_trace(self._question)
            never_trace(self._use)

    def _question(self, original: Original, *args: Any) -> Any:
        if "program" not in self._seen:
            frame = sys._getframe(1)
            while frame.f_back and _is_in(frame, "torch.get_device_module", *_PASS_ON_QUESTIONS):
                frame = frame.f_back
            if not _is_in(frame, "torch", "torchtitan_lite"):
                self._seen.add("program")
        self._write()
        return original(*args)

    def _use(self, original: Original, *args: Any) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and _is_in(frame, "torch", "torchtitan_lite") and not _is_in(frame, *_CHOOSE_A_DEVICE):
            frame = frame.f_back
        self._seen.add("default_device" if _is_in(frame, *_CHOOSE_A_DEVICE) else "program")
        self._write()
        return original(*args)

    def _new_group(
        self, original: Original, size: int, rank: int, ranks: Any, backend: str, *args: Any, **options: Any
    ) -> Any:
        is_default_group = not ranks
        if is_default_group and (backend == "undefined" or "nccl" in backend):
            self._seen.add("default_backend" if backend == "undefined" else "program")
        self._write()
        return original(size, rank, ranks, backend, *args, **options)

    def _write(self) -> None:
        """A spawned worker may ask before it records, and a forked one inherits its parent's requests."""
        if self._seen and self.context.is_recording and self._written != (now := (os.getpid(), len(self._seen))):
            self._written = now
            self.context.write(GpuRequestsRecord(sorted(self._seen)))


def _is_in(frame: FrameType, *places: str) -> bool:
    """Each place is a package, a module or a function."""
    name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}."
    return name.startswith(tuple(f"{place}." for place in places))
