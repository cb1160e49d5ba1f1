"""Private torch names that the probe uses to watch a training loop."""

import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

# The names under which torch.compile, the checkpoint wrapper and FSDP1 keep the module that they wrap.
WRAPPER_CHILDREN = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})

# By module and name, since the probe must not import these packages. `replicate` makes the second and third.
_DATA_PARALLEL_CLASSES = {
    ("torch.nn.parallel.distributed", "DistributedDataParallel"): "ddp",
    ("torch.distributed._composable.replicate", "DDP"): "ddp",
    ("torch.distributed._composable.replicate_with_fsdp", "ReplicateModule"): "ddp",
    ("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel"): "fsdp1",
    ("torch.distributed.fsdp._fully_shard._fully_shard", "FSDPModule"): "fsdp2",
    ("deepspeed.runtime.engine", "DeepSpeedEngine"): "deepspeed",
}


def data_parallel_wrapper(kind: type) -> str | None:
    for (module, name), wrapper in _DATA_PARALLEL_CLASSES.items():
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return wrapper
    return None


def saved_buffer_names(module: Any) -> list[str]:
    """The module's own persistent buffers, also those that are None so far."""
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def own_parameter(module: Any, name: str) -> Any:
    return vars(module).get("_parameters", {}).get(name)


def runs_custom_code(optimizer: Any) -> bool:
    """Whether its step does more than one of torch's own optimizers."""
    return not type(optimizer).__module__.startswith("torch.optim.") or bool(optimizer._optimizer_step_pre_hooks)


def open_optimizer_steps() -> int:
    """How many calls of `Optimizer.step` are on this thread's stack."""
    stack = traceback.walk_stack(sys._getframe())
    return sum(_is_in(frame, "torch.optim.optimizer", "wrapper") for frame, _ in stack)


def is_module_call(frame: FrameType) -> bool:
    return _is_in(frame, "torch.nn.modules.module", "_call_impl")


def _is_in(frame: FrameType, module: str, function: str) -> bool:
    return frame.f_code.co_name == function and frame.f_globals.get("__name__") == module


def replace_collate(iterator: Any, wrap: Callable[[Callable[[Any], Any]], T]) -> T:
    """For a loader's iterator whose base class has just been initialised, before its workers start."""
    iterator._collate_fn = wrapped = wrap(iterator._collate_fn)
    return wrapped


def collates_samples(iterator: Any) -> bool:
    """False if the dataset makes whole batches."""
    return bool(iterator._auto_collation)
