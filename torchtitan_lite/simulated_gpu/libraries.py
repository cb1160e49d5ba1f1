"""The places where torch's Python code, or another library, would go past the device to a real driver."""

import ctypes
import logging
import os
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any, NoReturn

import torch

from torchtitan_lite.compat.compiler import never_trace
from torchtitan_lite.compat.interception import intercept
from torchtitan_lite.simulated_gpu import driver, needs_gpu

Original = Callable[..., Any]

_TENSOR_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
_FROM_NVML = ("utilization", "memory_usage", "device_memory_used", "temperature", "power_draw", "clock_rate")


def install() -> None:
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # Or transformers downloads CUDA kernels for its models.
    vars(torch.cuda).update(_get_device_properties=driver.properties, _device_count_nvml=torch._C._cuda_getDeviceCount)
    vars(torch.cuda).update(dict.fromkeys(_FROM_NVML, lambda device=None: 0))
    vars(torch.backends.cudnn).update(is_acceptable=lambda tensor: False)
    vars(torch.cuda.nccl).update(is_available=lambda tensors: False)  # `nn.DataParallel` then adds by itself.
    for binding in (*vars(torch._C).values(), torch._C._CudaStreamBase.__new__, torch._C._CudaEventBase.__new__):
        if isinstance(binding, FunctionType) and binding.__module__ == driver.__name__:
            never_trace(binding)  # The real ones have no Python frames for dynamo to compile.
    if not torch.version.cuda:
        torch.version.cuda = "12.8"
        logging.getLogger("torch.utils.flop_counter").setLevel(logging.ERROR)  # It would warn that Triton is missing.
        vars(torch.cuda).update({f"{kind}Tensor": _tensor_type(kind) for kind in _TENSOR_TYPES})
        intercept(("torch", "set_default_tensor_type"), _set_default_tensor_type)
    intercept(("torch.cuda", "get_device_properties"), _device_properties)
    torch.UntypedStorage.__new__ = _new_storage  # type: ignore[assignment]
    intercept(("torch", "UntypedStorage.resize_"), _resize_storage)
    intercept(("torch.autograd.profiler", "profile.__init__"), _profile_the_host)
    intercept(("torch._inductor.compile_fx", "compile_fx"), _compile_without_triton)
    intercept(("triton.runtime.jit", "KernelInterface.__getitem__"), _triton_kernel)
    intercept(("torch.utils.cpp_extension", "load"), _load_extension)
    intercept(("torch.utils.cpp_extension", "load_inline"), _load_inline_extension)
    intercept(("deepspeed.ops.op_builder.builder", "CUDAOpBuilder.load"), _load_deepspeed_extension)
    intercept(("kernels", "has_kernel"), lambda *_, **__: False)  # Trainers then fall back on torch's own attention.
    intercept(("kernels", "get_kernel"), _hub_kernel)


def _tensor_type(kind: str) -> type:
    """A CPU build refuses to construct `torch.cuda.FloatTensor`. `Tensor.type` reads only a class's name."""
    on_device, on_host = getattr(torch.cuda, f"{kind}Tensor"), getattr(torch, f"{kind}Tensor")

    class TensorType(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, on_device)

        def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
            return on_host(*args).cuda(device)

    fields = {"dtype": on_host.dtype, "layout": torch.strided, "is_cuda": True, "is_sparse": False}
    return TensorType(f"torch.cuda.{kind}Tensor", (), fields)


def _set_default_tensor_type(original: Original, t: Any) -> None:
    found = torch._utils._import_dotted_name(t) if isinstance(t, str) else t
    torch.set_default_device("cuda" if found.is_cuda else None)
    torch.set_default_dtype(found.dtype)


def _device_properties(original: Original, device: Any = None) -> Any:
    """A warm server sets this variable while it imports. torchao, and so transformers, asks for the capability then."""
    if torch.cuda.is_initialized() or os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") != "1":
        return original(device)
    return driver.properties(0)


def _new_storage(cls: type, *args: Any, device: Any = None, **options: Any) -> Any:
    storage = torch._C.StorageBase.__new__
    if device is None or torch.device(device).type != "cuda":
        return storage(cls, *args, **options, **({} if device is None else {"device": device}))  # type: ignore[arg-type]
    on_host = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage(cls, *args))  # type: ignore[arg-type]
    return on_host.to(device).untyped_storage()


def _resize_storage(original: Original, storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
    if storage.device.type != "cuda":
        return original(storage, size)
    driver.native.simulated_resize(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
    return storage


def _profile_the_host(original: Original, profiler: Any, *args: Any, **options: Any) -> None:
    """The device's kernels run inside their operators, so they are in the CPU's profile."""
    if options.pop("use_cuda", False) or options.get("use_device") == "cuda":
        options.update(use_device=None, use_cpu=True)
    original(profiler, *args, **options)


def _compile_without_triton(original: Original, graph: Any, inputs: Any, *args: Any, **options: Any) -> Any:
    """Dynamo and AOTAutograd trace and partition as on a GPU. The graphs then run operator by operator."""
    from torch._dynamo.backends.debugging import aot_eager

    values = [inputs, [node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes]]
    if torch.utils._pytree.tree_any_only(torch.Tensor, lambda tensor: tensor.is_cuda, values):
        return aot_eager(_on_one_stream(graph), inputs)
    return original(graph, inputs, *args, **options)


def _on_one_stream(graph: Any) -> Any:
    """The compiler would ask Triton for the GPU's speed, in order to place the waits between streams."""
    for node in list(graph.graph.nodes):
        node.meta.get("custom", {}).pop("stream", None)
        if str(node.target).startswith("streams.") and not node.users:
            graph.graph.erase_node(node)
    graph.recompile()
    return graph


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


def _hub_kernel(original: Original, repo_id: str, *_: Any, **__: Any) -> NoReturn:
    raise needs_gpu(f"the Hub kernel {repo_id}")


def _load_deepspeed_extension(original: Original, builder: Any, *args: Any, **kwargs: Any) -> Any:
    """DeepSpeed would look for nvcc. `FusedAdam` is what its configs get for "Adam" and "AdamW"."""
    if builder.name == "fused_adam":
        return SimpleNamespace(multi_tensor_adam=_multi_tensor_adam)
    if any(source.endswith(".cu") for source in builder.sources()):
        raise needs_gpu(f"DeepSpeed's CUDA extension {builder.name}")
    return original(builder, *args, **kwargs)


@torch.no_grad()
def _multi_tensor_adam(_chunk_size: int, _skip: torch.Tensor, lists: list[list[torch.Tensor]], *settings: Any) -> None:
    lr, beta1, beta2, eps, step, decoupled, corrects_bias, decay = settings
    gradients, weights, means, squares = lists
    steps = [torch.full((), float(step if corrects_bias else "inf"), device=weight.device) for weight in weights]
    update = torch._fused_adamw_ if decoupled else torch._fused_adam_
    options = {"lr": float(lr), "beta1": beta1, "beta2": beta2, "weight_decay": decay, "eps": eps}
    update(weights, gradients, means, squares, [], steps, **options, amsgrad=False, maximize=False)
