"""Imports the modules that a job needs, once, in the server that forks ranks.

This initialises neither CUDA nor a process group.
"""

from contextlib import suppress
from importlib import import_module

# Only speed depends on these, so one that a torch version lacks is skipped.
_LATE_MODULES = (
    "torch._dynamo",
    "torch._inductor.config",
    "torch.distributed._tools.fsdp2_mem_tracker",
    "torch.distributed.tensor.experimental._context_parallel._attention",
    "torch.testing._internal.distributed.fake_pg",
    "torchtitan_lite.probe.api",
)

import_module("torchtitan_lite.trainer.train")
for _name in _LATE_MODULES:
    with suppress(ImportError):
        import_module(_name)
