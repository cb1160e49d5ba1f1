"""Turns CUDA devices and NCCL, wherever a call names them, into the CPU and gloo."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchtitan_lite.compat import cuda, function_modes
from torchtitan_lite.compat.interception import Target, intercept
from torchtitan_lite.probe.cuda_on_cpu.unsupported import needs_gpu

Original = Callable[..., Any]


def to_cpu(device: Any) -> Any:
    """The CPU for a CUDA device or a device number. Any other value is returned as it is."""
    if isinstance(device, str):
        return "cpu" if device == "cuda" or device.startswith("cuda:") else device
    if isinstance(device, torch.device):
        return torch.device("cpu") if device.type == "cuda" else device
    return torch.device("cpu") if isinstance(device, int) and not isinstance(device, bool) else device


def _to_cpu_type(tensor_type: Any) -> Any:
    return tensor_type.replace("torch.cuda.", "torch.") if isinstance(tensor_type, str) else tensor_type


class CpuMode(TorchFunctionMode):
    """Sees every tensor function. Dynamo traces it, so compiled code gets the same treatment."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = {**kwargs, "device": to_cpu(kwargs["device"])}
        if "pin_memory" in kwargs:
            kwargs = {**kwargs, "pin_memory": False}

        if name == "to" and len(args) > 1:
            args = (args[0], to_cpu(args[1]), *args[2:])
        elif name == "_parse_to" and args:
            args = (to_cpu(args[0]), *args[1:])
        elif name == "type" and len(args) > 1:
            args = (args[0], _to_cpu_type(args[1]), *args[2:])
        elif name == "cuda":
            return args[0].to("cpu", memory_format=kwargs.get("memory_format", torch.preserve_format))
        elif name == "pin_memory":
            return args[0].clone()
        elif name == "device" and len(args) == 1 and isinstance(args[0], int):
            args = ("cuda", args[0])  # Libraries check the type of their device object, so it stays "cuda".

        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        try:
            return function_modes.unwrapped(func)(*args, **kwargs)
        except NotImplementedError as error:
            if cuda.is_operator(func) and "'CPU' backend" in str(error):
                raise needs_gpu(f"the operator {func}, which has no CPU kernel,") from None
            raise


def _to_gloo(backend: Any) -> Any:
    return "gloo" if "nccl" in str(backend).lower() or "cuda:" in str(backend).lower() else backend


def _none(_: Any) -> None:
    return None


_GROUP = {"backend": _to_gloo, "pg_options": _none, "device_id": _none}
_C10D = ("torch.distributed", "torch.distributed.distributed_c10d")

# The calls that a TorchFunctionMode does not see, with a conversion for each argument that can name CUDA.
CONVERSIONS: dict[Target, dict[str, Callable[[Any], Any]]] = {
    **{(module, name): _GROUP for module in _C10D for name in ("init_process_group", "new_group")},
    **{(module, "barrier"): {"device_ids": _none} for module in _C10D},
    **{(module, "get_default_backend_for_device"): {"device": to_cpu} for module in _C10D},
    ("torch.distributed.device_mesh", "DeviceMesh.__init__"): {"device_type": to_cpu},
    ("torch.distributed.fsdp", "FullyShardedDataParallel.__init__"): {"device_id": lambda _: torch.device("cpu")},
    ("torch.nn.parallel", "DistributedDataParallel.__init__"): {"device_ids": _none, "output_device": _none},
    ("torch.amp", "GradScaler.__init__"): {"device": lambda device: to_cpu(device or "cuda")},
    ("torch.amp", "custom_fwd"): {"device_type": to_cpu},
    ("torch.random", "fork_rng"): {"devices": lambda _: []},
    ("torch", "set_default_tensor_type"): {"t": _to_cpu_type},
    # The CPU has no counterpart of some CUDA attention kernels, so the math kernel stays available.
    ("torch.backends.cuda", "enable_math_sdp"): {"enabled": lambda _: True},
    cuda.SELECT_ATTENTION_KERNELS: {"backends": lambda chosen: [*chosen, torch.nn.attention.SDPBackend.MATH]},
    cuda.DEFAULT_DEVICE: {"device": to_cpu},
    cuda.PIPELINE_STAGE: {"device": to_cpu},
}


def _convert(conversions: dict[str, Callable[[Any], Any]], original: Original, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return original(*args, **kwargs)
    try:
        call = inspect.signature(original).bind(*args, **kwargs)
    except TypeError:
        return original(*args, **kwargs)  # For torch's own message.
    call.apply_defaults()
    for name, conversion in conversions.items():
        if name in call.arguments:
            call.arguments[name] = conversion(call.arguments[name])
    return original(*call.args, **call.kwargs)


def _create_autocast(
    original: Original, self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    if to_cpu(device_type) != device_type:
        # CUDA's default is float16, where the CPU's is bfloat16.
        device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
    original(self, device_type, dtype, *args, **kwargs)


def _mirror_autocast(original: Original, *args: Any) -> Any:
    """Code that asks about CUDA's autocast state, as `torch.is_autocast_enabled()` does, gets the CPU's."""
    result = original(*args)
    enabled = torch.is_autocast_enabled("cpu")
    torch.set_autocast_enabled("cuda", enabled)
    torch.set_autocast_dtype("cuda", torch.get_autocast_dtype("cpu") if enabled else torch.float16)
    return result


def _add_param_group(original: Original, optimizer: torch.optim.Optimizer, param_group: Any) -> None:
    original(optimizer, param_group)
    if optimizer.param_groups[-1].get("capturable"):  # It only prepares for CUDA graphs, and torch rejects it on CPU.
        optimizer.param_groups[-1]["capturable"] = False


def _restore_storage(storage: Any, location: str) -> Any:
    return storage if to_cpu(location) != location else None


def install() -> None:
    cuda.hide_built_in_accelerator()
    function_modes.keep_on(CpuMode())
    for target, conversions in CONVERSIONS.items():
        intercept(target, partial(_convert, conversions))
    intercept(("torch", "autocast.__init__"), _create_autocast)
    intercept(("torch", "autocast.__enter__"), _mirror_autocast)
    intercept(("torch", "autocast.__exit__"), _mirror_autocast)
    intercept(("torch.optim", "Optimizer.add_param_group"), _add_param_group)
    intercept(("torch", "UntypedStorage.cuda"), lambda original, storage, *args, **kwargs: storage)
    intercept(("torch", "Tensor.record_stream"), lambda *_: None)
    intercept(cuda.FSDP1_REJECTS_CPU_SYNC, lambda *_: None)
    torch.serialization.register_package(0, lambda storage: None, _restore_storage)
