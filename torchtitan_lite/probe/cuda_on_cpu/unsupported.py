"""Names what has no CPU meaning, before it fails somewhere inside a driver."""

import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from torchtitan_lite.compat import cuda
from torchtitan_lite.compat.interception import intercept

Original = Callable[..., Any]


class NeedsGpuError(RuntimeError):
    pass


def needs_gpu(what: str) -> NeedsGpuError:
    return NeedsGpuError(
        f"{what} needs a real GPU, and this rank runs on the CPU with cuda_on_cpu. "
        "Turn that feature off for this test, or run the test on a GPU"
    )


def _cuda_graph(*_: Any, **__: Any) -> NoReturn:
    raise needs_gpu("a CUDA graph")


def _triton_kernel(original: Original, kernel: Any, *_: Any, **__: Any) -> NoReturn:
    while hasattr(kernel, "fn"):  # Autotuners and heuristics wrap the kernel, which wraps the function.
        kernel = kernel.fn
    raise needs_gpu(f"the Triton kernel {kernel.__name__}")


def _load_extension(original: Original, name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
    if any(str(source).endswith(".cu") for source in ([sources] if isinstance(sources, str) else sources)):
        raise needs_gpu(f"the CUDA extension {name}")
    return original(name, sources, *args, **kwargs)


def _load_inline_extension(
    original: Original, name: str, cpp_sources: Any, cuda_sources: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if cuda_sources:
        raise needs_gpu(f"the CUDA extension {name}")
    return original(name, cpp_sources, cuda_sources, *args, **kwargs)


def _start_driver(original: Original) -> NoReturn:
    """Every other use of CUDA ends here. The error names the function of torch that the script called."""
    called = "this use of CUDA"
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] == "torch":
            called = f"{module}.{frame.f_code.co_name}"
        elif module.partition(".")[0] != "torchtitan_lite":
            break
    raise needs_gpu(called)


def install() -> None:
    for name in ("CUDAGraph.__new__", "graph.__init__", "make_graphed_callables"):
        intercept(("torch.cuda", name), _cuda_graph)
    intercept(("triton.runtime.jit", "KernelInterface.__getitem__"), _triton_kernel)
    intercept(("torch.utils.cpp_extension", "load"), _load_extension)
    intercept(("torch.utils.cpp_extension", "load_inline"), _load_inline_extension)
    intercept(cuda.START_DRIVER, _start_driver)
