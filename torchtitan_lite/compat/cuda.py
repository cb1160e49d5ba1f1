"""Private torch APIs that `cuda_on_cpu` needs."""

from collections.abc import Iterable
from typing import Any

import torch

from torchtitan_lite.compat.interception import Target

DEFAULT_DEVICE: Target = ("torch.utils._device", "DeviceContext.__init__")
PIPELINE_STAGE: Target = ("torch.distributed.pipelining.stage", "_PipelineStageBase.__init__")
SELECT_ATTENTION_KERNELS: Target = ("torch.nn.attention", "_sdpa_kernel")
DDP_REJECTS_SYNC_BATCH_NORM: Target = ("torch.nn.parallel", "DistributedDataParallel._passing_sync_batchnorm_handle")
FSDP1_REJECTS_CPU_SYNC: Target = ("torch.distributed.fsdp._init_utils", "_check_module_states_for_sync_module_states")
START_DRIVER: Target = ("torch.cuda", "_lazy_init")
MEMORY_HISTORY = ["_record_memory_history", "_dump_snapshot"]


def hide_built_in_accelerator() -> None:
    """A CUDA build names CUDA as its accelerator even with no GPU, and FSDP and c10d take that as their default."""
    vars(torch._C).update(_get_accelerator=lambda check=False: torch.device("cpu"))
    vars(torch._C).update(_accelerator_getAccelerator=lambda: None)


def trace_as_python(prefixes: Iterable[str]) -> None:
    """Make dynamo trace into whatever replaces the functions under these names, and drop its own rules for them."""
    from torch._dynamo import trace_rules
    from torch._dynamo.variables.user_defined import UserDefinedClassVariable

    rules: Any
    for rules in trace_rules.torch_name_rule_map:
        for name in [name for name in rules if name.startswith(tuple(prefixes)) and "._" not in name]:
            del rules[name]
    trace_rules.get_torch_obj_rule_map.cache_clear()
    UserDefinedClassVariable._in_graph_classes()  # Cached, so it keeps torch's own Stream and Event.


def is_operator(function: object) -> bool:
    return isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
