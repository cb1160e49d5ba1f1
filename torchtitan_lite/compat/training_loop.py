"""Private torch functions and names that the probe uses to watch a training loop."""

import sys
import traceback
from types import FrameType
from typing import Any

from torchtitan_lite.compat.interception import Target

DUMMY_STEP: Target = ("torch.distributed.checkpoint.state_dict", "_init_optim_state")
RECOMPUTATION: Target = ("torch.utils.checkpoint", "_recomputation_hook.__init__")
PER_OPERATOR_RECOMPUTATION: Target = ("torch.utils.checkpoint", "_CachedTorchDispatchMode.__enter__")
FSDP_GATHER: Target = ("torch.distributed.fsdp._fully_shard._fsdp_param_group", "foreach_all_gather")
STAGE_FORWARD: Target = ("torch.distributed.pipelining.stage", "_PipelineStageBase.forward_one_chunk")
SCHEDULE_CREATED: Target = ("torch.distributed.pipelining.schedules", "_PipelineSchedule.__init__")

# The names under which torch.compile, the checkpoint wrapper and FSDP1 keep the module that they wrap.
WRAPPER_CHILDREN = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def is_persistent(module: Any, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def open_optimizer_steps() -> int:
    """How many calls of `Optimizer.step` are on this thread's stack."""
    stack = traceback.walk_stack(sys._getframe())
    return sum(_is_in(frame, "torch.optim.optimizer", "wrapper") for frame, _ in stack)


def is_module_call(frame: FrameType) -> bool:
    return _is_in(frame, "torch.nn.modules.module", "_call_impl")


def _is_in(frame: FrameType, module: str, function: str) -> bool:
    return frame.f_code.co_name == function and frame.f_globals.get("__name__") == module
