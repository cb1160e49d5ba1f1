"""The instrument for a script's dry run: this process is rank 0 of a fake process group, and stops after one step."""

import os
from collections.abc import Callable
from typing import Any

from torchtitan_lite.compat.interception import intercept
from torchtitan_lite.probe.context import ProbeContext

# Each of these has its own name for the two functions.
_MODULES = ("torch.distributed", "torch.distributed.distributed_c10d", "torch.distributed.device_mesh")


def install(context: ProbeContext) -> None:
    if not (size := context.settings.controls.fake_world):
        return
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(size)))

    def init_process_group(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        from torchtitan_lite.compat.trainer import fake_store

        original("fake", rank=0, world_size=size, store=fake_store())

    def new_group(original: Callable[..., Any], ranks: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(ranks)  # A real backend would wait for ranks that do not exist.

    def create_ddp(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        model.require_backward_grad_sync = False  # As under `no_sync`: DDP rejects a fake all-reduce's empty result.

    def stop(step: int) -> None:
        raise SystemExit(0)

    for module in _MODULES:
        intercept((module, "init_process_group"), init_process_group)
        intercept((module, "new_group"), new_group)
    intercept(("torch.nn.parallel.distributed", "DistributedDataParallel.__init__"), create_ddp)
    context.step_listeners.append(stop)
