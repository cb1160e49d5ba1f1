"""The functions and classes of `torch._C` that only a CUDA build has. They are set while torch is being imported."""

import ctypes
import functools
import os
import sys
import uuid
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from torchtitan_lite.simulated_gpu import LIBRARY_VARIABLE, needs_gpu

NAME = "Simulated GPU"
CAPABILITY = (8, 0)  # The first with bfloat16, and without float8.

native = ctypes.PyDLL(os.environ[LIBRARY_VARIABLE])
native.simulated_is_bad_fork.restype = ctypes.c_bool
torch: Any = sys.modules["torch"]

_DO_NOTHING = (
    "emptyCache ipc_collect sleep set_sync_debug_mode setMemoryFraction clearCublasWorkspaces "
    "record_memory_history record_memory_history_legacy attach_out_of_memory_observer setMemoryMetadata "
    "resetAccumulatedHostMemoryStats resetPeakHostMemoryStats set_cudnn_benchmark_limit "
    "cudaCachingAllocator_set_allocator_settings"
)


def install(bindings: Any) -> None:
    native.simulated_install()
    removed = frozenset(name for name in vars(bindings) if _is_from_the_driver(name) or name == "_cudnn")
    for name in removed:
        delattr(bindings, name)
    bindings.__getattr__ = functools.partial(_missing_binding, removed)
    vars(bindings).update({f"_cuda_{name}": _returns(None) for name in _DO_NOTHING.split()})
    vars(bindings).update({f"_cuda_{name}": function for name, function in _functions(bindings).items()})
    ranges = ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA", "deviceRangeStart", "deviceRangeEnd")
    vars(bindings).update(
        _has_cuda=True,
        _has_cudnn=False,
        _CudaStreamBase=_stream_class(bindings),
        _CudaEventBase=_event_class(bindings),
        _CUDAGraph=type("_CUDAGraph", (), {"__new__": _refuse("a CUDA graph")}),
        _graph_pool_handle=_refuse("a CUDA graph"),
        _host_emptyCache=_returns(None),
        _cudart=_Runtime(),
        _nvtx=SimpleNamespace(**dict.fromkeys(ranges, _returns(0))),
        _broadcast_coalesced=lambda tensors, devices, _: [[x.detach().cuda(to) for x in tensors] for to in devices],
        _scatter=_scatter,
        _gather=lambda parts, dim, device: torch.cat(
            [part.to("cpu" if device == -1 else device) for part in parts], dim
        ),
        _nccl_version=_returns(2 << 32 | 27 << 16),
        _nccl_version_suffix=_returns(b""),
    )
    start_c10d = bindings._c10d_init
    bindings._c10d_init = lambda: start_c10d() and _add_nccl(bindings._distributed_c10d)


def _is_from_the_driver(name: str) -> bool:
    return name.startswith(("_cuda_", "_nccl_")) and name not in ("_cuda_CUDAAllocator", "_cuda_getCompiledVersion")


@functools.cache
def _names_in_torch() -> str:
    """A CPU build lacks the driver's bindings, and still declares them and calls them."""
    folder = Path(torch.__file__).parent
    return "".join(path.read_text("utf-8") for path in [*folder.glob("_C/__init__.pyi"), *folder.glob("cuda/*.py")])


@functools.cache
def _missing_binding(removed: frozenset[str], name: str) -> Callable[..., NoReturn]:
    """Libraries look for bindings of older releases, so one that no build has must stay absent."""
    if not _is_from_the_driver(name) or (name not in removed and name not in _names_in_torch()):
        raise AttributeError(f"module 'torch._C' has no attribute '{name}'")
    return _refuse(f"torch._C.{name}")


def _scatter(tensor: Any, devices: list[int], sizes: list[int] | None, dim: int, _streams: Any) -> list[Any]:
    """For `nn.DataParallel`."""
    parts = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
    return [part.to(device) for part, device in zip(parts, devices, strict=False)]


def _functions(bindings: Any) -> dict[str, Callable[..., Any]]:
    def stream(device: int) -> tuple[int, int, int]:
        found = bindings._accelerator_getStream(device)
        return found.stream_id, found.device_index, found.device_type

    return {
        "init": _start,
        "getDeviceCount": lambda: native.simulated_count(),
        "getArchFlags": _returns("sm_{}{}".format(*CAPABILITY)),
        "isInBadFork": lambda: native.simulated_is_bad_fork(),
        "getDevice": _current_device,
        "setDevice": _set_device,
        "exchangeDevice": _exchange_device,
        "maybeExchangeDevice": lambda device: _exchange_device(device),  # Dynamo needs two functions.
        "synchronize": lambda: bindings._accelerator_synchronizeDevice(_current_device()),
        "getCurrentStream": stream,
        "getCurrentRawStream": lambda device: stream(device)[0],
        "getDefaultStream": lambda device: (0, *stream(device)[1:]),
        "setStream": lambda **ids: bindings._accelerator_setStream(bindings.Stream(**ids)),
        "isCurrentStreamCapturing": _returns(False),
        "hasPrimaryContext": lambda device: torch.cuda.is_initialized(),
        "canDeviceAccessPeer": _returns(True),
        "get_sync_debug_mode": _returns(0),
        "get_cudnn_benchmark_limit": _returns(0),
        "getAllocatorBackend": _returns("native"),
        "getMemoryFraction": _returns(1.0),
        "isHistoryEnabled": _returns(False),
        "hostMemoryStats": lambda: {},
        "memorySnapshot": lambda *_: {"segments": [], "device_traces": [], "external_annotations": []},
        "memoryStats": lambda device: bindings._accelerator_getDeviceStats(device),
        "resetPeakMemoryStats": lambda device: bindings._accelerator_resetPeakStats(device),
        "resetAccumulatedMemoryStats": lambda device: bindings._accelerator_resetAccumulatedStats(device),
    }


def _returns(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _refuse(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise needs_gpu(what)

    return refuse


def _start() -> None:
    if not native.simulated_count():
        raise RuntimeError("No CUDA GPUs are available")
    native.simulated_start()
    generators = tuple(torch.Generator(f"cuda:{index}") for index in range(native.simulated_count()))
    for generator in generators:
        native.simulated_set_default(ctypes.c_void_p(generator._cdata))
    torch.cuda.default_generators = generators


def _current_device() -> int:
    torch.cuda._lazy_init()
    return native.simulated_current()


def _set_device(device: int) -> None:
    torch.cuda._lazy_init()
    if device >= native.simulated_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    native.simulated_select(device)


def _exchange_device(device: int) -> int:
    if device < 0:
        return -1
    before = _current_device()
    _set_device(device)
    return before


def properties(device: int) -> SimpleNamespace:
    return SimpleNamespace(
        name=NAME,
        major=CAPABILITY[0],
        minor=CAPABILITY[1],
        total_memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"),
        uuid=uuid.UUID(int=device),
        gcnArchName=NAME,
        multi_processor_count=1,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=49152,
        shared_memory_per_block_optin=166912,
        shared_memory_per_multiprocessor=167936,
        L2_cache_size=40 << 20,
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
        pci_bus_id=device,
        pci_device_id=0,
        pci_domain_id=0,
    )


class _Runtime:
    """`torch.cuda.cudart()`."""

    cudaError = SimpleNamespace(success=0)
    cudaProfilerStart = cudaProfilerStop = cudaHostRegister = cudaHostUnregister = staticmethod(_returns(0))

    def cudaMemGetInfo(self, device: int) -> tuple[int, int]:
        return torch._C._accelerator_getMemoryInfo(device)


def _stream_class(bindings: Any) -> type:
    class _CudaStreamBase(bindings.Stream):
        priority = 0
        cuda_stream = property(lambda self: self.stream_id)
        priority_range = staticmethod(lambda: (0, -1))

        def __new__(cls, priority: int = 0, stream_ptr: int | None = None, **ids: int) -> Any:
            return super().__new__(cls, **(ids or {"device": torch.device("cuda", _current_device())}))

    return _CudaStreamBase


def _event_class(bindings: Any) -> type:
    class _CudaEventBase(bindings.Event):
        cuda_event = property(lambda self: self.event_id)

        def __new__(cls, enable_timing: bool = False, **_: bool) -> Any:
            return super().__new__(cls, "cuda", enable_timing=enable_timing)

        def elapsed_time(self, end_event: Any) -> float:
            """torch's own takes no subclass. An event's id is its time in nanoseconds."""
            return (end_event.event_id - self.event_id) / 1e6

    return _CudaEventBase


def _add_nccl(c10d: ModuleType) -> bool:
    """The backend is gloo's. `native/collectives.h` applies NCCL's rules to a group that was made as "nccl"."""
    gloo, group = c10d.ProcessGroupGloo, c10d.ProcessGroup
    made: set[int] = set()

    class Nccl(type):
        def __instancecheck__(cls, backend: object) -> bool:
            return isinstance(backend, gloo) and id(backend) in made

    class ProcessGroupNCCL(metaclass=Nccl):
        class Options(SimpleNamespace):
            def __init__(self, is_high_priority_stream: bool = False) -> None:
                super().__init__(is_high_priority_stream=is_high_priority_stream, config=SimpleNamespace())
                self._timeout = timedelta(minutes=10)

        def __new__(cls, store: Any, rank: int, size: int, options: Any, device: Any = None) -> Any:
            backend = gloo(store, rank, size, timeout=options._timeout)
            backend.options.global_ranks_in_group = options.global_ranks_in_group
            backend.options.group_name = options.group_name
            made.add(id(backend))
            return backend

    def split(world: Any, store: Any, ranks: list[int], options: Any) -> Any:
        return ProcessGroupNCCL(store, ranks.index(world.rank()), len(ranks), options)

    def end_coalescing(*_: Any) -> Any:
        torch.cuda.synchronize()
        done = torch.futures.Future()
        done.set_result([])
        return c10d._create_work_from_future(done)

    def split_group(parent: Any, ranks: list[int], timeout: timedelta, opts: Any, **names: Any) -> Any:
        own, options = parent._get_backend(torch.device("cuda")).options, gloo._Options()
        options._devices, options._threads, options._timeout = own._devices, own._threads, timeout
        return split_with_gloo(parent, ranks, timeout=timeout, opts=options, **names)

    split_with_gloo, group.split_group = group.split_group, split_group
    gloo._Options.__deepcopy__ = lambda options, _: options  # Only `split_group` copies them.
    for name in ("eager_connect_single_device", "perform_nocolor_split", "_group_start", "_group_end"):
        setattr(gloo, name, _returns(None))
    gloo._add_ephemeral_timeout, gloo.uid, gloo.split = _returns(None), -1, split
    group._start_coalescing, group._end_coalescing = _returns(None), end_coalescing
    vars(c10d).update({f"ProcessGroupNCCL{variant}": ProcessGroupNCCL for variant in ("", "2", "Lazy")})
    vars(c10d).update(_DEFAULT_PG_NCCL_TIMEOUT=timedelta(minutes=10))
    return True
