"""Fills the memory that `torch.empty` and `to_empty()` hand out with NaN, to find weights that nothing overwrote."""

from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_lite.compat.tensors import local_tensor
from torchtitan_lite.core.records import UninitializedRecord
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext
from torchtitan_lite.probe.names import named_buffers, named_parameters
from torchtitan_lite.probe.samples import tensors_in


class UninitializedRecorder(Instrument):
    """A cache may start empty, and a layer may initialize itself from its first batch, so the output must show it."""

    subject, writes = "uninitialized weights", (UninitializedRecord,)
    setting = "controls.perturbation"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._depth = 0
        self._seen: set[int] = set()
        torch.use_deterministic_algorithms(True, warn_only=True)  # It is what turns the filling on.

    def on_module_call(self, original: Original, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._depth or self.context.steps_done or id(module) in self._seen:
            return original(module, *args, **kwargs)
        self._seen.add(id(module))
        held: dict[str, Tensor] = {}
        with self.guard():
            held = {name: t for name, t in [*named_parameters(module), *named_buffers(module)] if _has_nan(t)}
            if any(_has_nan(tensor) for _, tensor in tensors_in([*args, kwargs])):
                held = {}
        self._depth += 1
        try:
            output = original(module, *args, **kwargs)
        finally:
            self._depth -= 1
        with self.guard():
            names = [name for name, tensor in held.items() if _has_nan(tensor)]
            if names and any(_has_nan(tensor) for _, tensor in tensors_in(output)):
                self.context.write(UninitializedRecord(names))
        return output


def _has_nan(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or type(values := local_tensor(tensor).data) is not Tensor:
        return False
    is_readable = values.layout == torch.strided and not values.is_meta and not values.is_nested
    return (
        is_readable and values.is_floating_point() and bool(values.untyped_storage().nbytes() and values.isnan().any())
    )
