"""The instrument that records which devices a rank really trains on."""

from typing import Any

from torchtitan_lite.core.records import DeviceRecord
from torchtitan_lite.probe.context import ProbeContext


def install(context: ProbeContext) -> None:
    types: set[str] = set()

    def note_losses(roots: list[Any]) -> None:
        """With CPU offload, only the loss is on the GPU."""
        if not context.steps_done:
            types.update(root.device.type for root in roots if hasattr(root, "device"))

    def note_parameters(optimizer: Any) -> None:
        if not context.steps_done:
            types.update(parameter.device.type for group in optimizer.param_groups for parameter in group["params"])

    def record(step: int) -> None:
        if step == 1:
            context.write(DeviceRecord(sorted(types)))

    context.backward_listeners.append(note_losses)
    context.before_update_listeners.append(note_parameters)
    context.step_listeners.append(record)
