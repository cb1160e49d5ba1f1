"""Makes this process rank 0 of a fake process group, and stops it after one step."""

import os
from typing import Any

from torchtitan_lite.probe.context import Instrument, Original, ProbeSettings
from torchtitan_lite.probe.step import Step


def set_world_size(settings: ProbeSettings) -> None:
    """A script may read it before it imports torch."""
    if size := settings.controls.fake_world:
        os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(size)))


class FakeWorld(Instrument):
    subject = "fake world"
    setting = "controls.fake_world"

    def on_init_process_group(self, original: Original, *args: Any, **kwargs: Any) -> None:
        from torchtitan_lite.compat.trainer import fake_store

        original("fake", rank=0, world_size=self.context.settings.controls.fake_world, store=fake_store())

    def on_new_group(self, original: Original, ranks: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(ranks)  # A real backend would wait for ranks that do not exist.

    def on_new_ddp(self, original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        model.require_backward_grad_sync = False  # As under `no_sync`: DDP rejects a fake all-reduce's empty result.

    def step_ended(self, step: Step) -> None:
        raise SystemExit(0)
