"""What `torch.cuda` and `torch.accelerator` answer when the CPU stands in for the GPU.

torch's own code gets the real answers, or FSDP, the optimizers and autograd would call a driver that is not there.
"""

import collections
import contextlib
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import psutil
import torch

from torchtitan_lite.compat import cuda
from torchtitan_lite.compat.interception import Target, intercept
from torchtitan_lite.probe.cuda_on_cpu import DEVICE_COUNT_VARIABLE
from torchtitan_lite.probe.cuda_on_cpu.devices import to_cpu

# These packages choose their own kernels, and would load CUDA ones if they were told of a GPU.
_SEE_NO_GPU = ("torch", "torchtitan_lite", "triton", "torchao", "deepspeed", "bitsandbytes")
_NAME = "CPU (cuda_on_cpu)"
_CAPABILITY = (8, 0)  # The first with bfloat16, and without float8.
_TENSOR_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


class Event:
    """CPU work is done when its call returns, so an event only keeps the time."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._seconds = 0.0

    def record(self, stream: Any = None) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        return (end_event._seconds - self._seconds) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Stream(contextlib.nullcontext):
    """Work on any stream runs at once, so there is never anything to wait for."""

    cuda_stream = stream_id = priority = 0
    device = torch.device("cpu")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass


class _DeviceGuard(contextlib.nullcontext):
    def __init__(self, device: Any = None) -> None:
        super().__init__()


_RealGenerator = torch.Generator


class _AnyGenerator(type(_RealGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _RealGenerator)


class Generator(_RealGenerator, metaclass=_AnyGenerator):
    """A class, because `torch.Generator` is used in `isinstance` and in annotations. It makes real generators."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return _RealGenerator(to_cpu(device))


class _Selected:
    """The device number that the script chose, and the stream that it sees as current."""

    index = 0
    stream = Stream()


def _set_device(device: Any) -> None:
    index = device if isinstance(device, int) else torch.device(device).index
    if index is not None and index >= 0:
        _Selected.index = index


def _device_count() -> int:
    """By default as on real GPUs, where the runner shows a job one GPU for each of its ranks on the node."""
    return int(os.environ.get(DEVICE_COUNT_VARIABLE) or os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _properties(device: Any = None) -> SimpleNamespace:
    major, minor = _CAPABILITY
    memory = psutil.virtual_memory().total
    return SimpleNamespace(
        name=_NAME, major=major, minor=minor, total_memory=memory, multi_processor_count=1, uuid="cpu", warp_size=32
    )


def _free_and_total_memory(device: Any = None) -> tuple[int, int]:
    memory = psutil.virtual_memory()
    return memory.available, memory.total


def _returns(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _no_context(*args: Any, **kwargs: Any) -> contextlib.nullcontext:
    return contextlib.nullcontext()


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(int(seed))


def _set_all_states(new_states: Any) -> None:
    states = list(new_states)
    torch.set_rng_state(states[_Selected.index % len(states)])


_RANDOM = {
    "manual_seed manual_seed_all": _seed,
    "seed seed_all": lambda: _seed(torch.default_generator.seed()),
    "initial_seed": lambda: torch.initial_seed(),
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "get_rng_state_all": lambda: [torch.get_rng_state() for _ in range(_device_count())],
    "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
    "set_rng_state_all": _set_all_states,
}
_MEMORY = {
    "memory_allocated max_memory_allocated memory_reserved max_memory_reserved": _returns(0),
    "empty_cache reset_peak_memory_stats reset_accumulated_memory_stats": _returns(None),
    "memory_stats": lambda *args, **kwargs: collections.defaultdict(int),
}
_CUDA_MEMORY: dict[str, Any] = {
    **_MEMORY,
    "memory_cached max_memory_cached": _returns(0),
    "reset_max_memory_allocated reset_max_memory_cached set_per_process_memory_fraction": _returns(None),
    "memory_summary list_gpu_processes": _returns(_NAME),
    "memory_snapshot": lambda *args, **kwargs: [],
    "mem_get_info": _free_and_total_memory,
}
_DEVICE = {
    "is_available": _returns(True),
    "device_count": _device_count,
    "synchronize set_stream": _returns(None),
    "current_stream": _returns(_Selected.stream),
}
_BY_MODULE: dict[str, dict[str, Any]] = {
    "torch.cuda": {
        **_DEVICE,
        **_RANDOM,
        **_CUDA_MEMORY,
        "is_bf16_supported can_device_access_peer": _returns(True),
        "is_current_stream_capturing": _returns(False),
        "init ipc_collect set_sync_debug_mode": _returns(None),
        "utilization memory_usage device_memory_used temperature power_draw clock_rate": _returns(0),
        "set_device": _set_device,
        "current_device": lambda: _Selected.index,
        "default_stream": _returns(_Selected.stream),
        "stream": _no_context,
        "get_device_name": _returns(_NAME),
        "get_device_capability": _returns(_CAPABILITY),
        "get_device_properties": _properties,
    },
    "torch.cuda.random": _RANDOM,
    "torch.cuda.memory": {**_CUDA_MEMORY, " ".join(cuda.MEMORY_HISTORY): _returns(None)},
    "torch.cuda.profiler": {"start stop": _returns(None), "profile": _no_context},
    "torch.cuda.nccl": {"version": _returns((2, 27, 0))},
    "torch.accelerator": {
        **_DEVICE,
        **_MEMORY,
        "current_accelerator": _returns(torch.device("cuda")),
        "set_device_index set_device_idx": _set_device,
        "current_device_index current_device_idx": lambda: _Selected.index,
        "get_memory_info": _free_and_total_memory,
    },
    "torch.accelerator.memory": {**_MEMORY, "get_memory_info": _free_and_total_memory},
    "torch.distributed": {"is_nccl_available": _returns(True)},
}
STAND_INS: dict[Target, Callable[..., Any]] = {
    (module, name): stand_in
    for module, table in _BY_MODULE.items()
    for names, stand_in in table.items()
    for name in names.split()
}


def _answer(stand_in: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Frame 1 is the wrapper that `intercept` made. Dynamo cannot read frames, and traces only the script's calls.
    if not torch.compiler.is_dynamo_compiling():
        caller = sys._getframe(2).f_globals.get("__name__", "")
        if caller.partition(".")[0] in _SEE_NO_GPU:
            return original(*args, **kwargs)
    return stand_in(*args, **kwargs)


def install() -> None:
    cuda.trace_as_python(["torch.cuda.", "torch.accelerator."])
    for target, stand_in in STAND_INS.items():
        intercept(target, partial(_answer, stand_in))
    # For every caller, since torch.cuda.nvtx.range calls these from inside torch.
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        intercept(("torch.cuda.nvtx", name), _returns(0))
    vars(torch.cuda).update(Stream=Stream, Event=Event, device=_DeviceGuard, device_of=_DeviceGuard)
    vars(torch.cuda).update({f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in _TENSOR_TYPES})
    vars(torch.cuda.streams).update(Stream=Stream, Event=Event)
    vars(torch.accelerator).update(device_index=_DeviceGuard)
    vars(torch).update(Generator=Generator)
