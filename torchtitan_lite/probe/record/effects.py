"""Records what a job really does, so that checks can find a feature that is switched on and has no effect."""

import threading
from collections import Counter
from collections.abc import Iterable
from functools import partialmethod
from typing import Any

import torch

from torchtitan_lite.compat.autograd import autograd_nodes, device_of, in_backward, node_outputs
from torchtitan_lite.core.records import DeviceRecord, EffectsRecord, GraphRecord, OptimizerRecord, SaveRecord
from torchtitan_lite.probe.context import Instrument, Original, ProbeContext
from torchtitan_lite.probe.hardware import allowed_tf32
from torchtitan_lite.probe.step import BackwardPass, Step, Update

_MAX_SHAPES = 64


class EffectRecorder(Instrument):
    """Counts events in every step, and reads the autograd graphs and the devices of the first."""

    subject, writes = "effects", (EffectsRecord, GraphRecord, DeviceRecord, OptimizerRecord, SaveRecord)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._counts: Counter[str] = Counter()
        self._nodes: Counter[str] = Counter()
        self._dtypes: set[str] = set()
        self._shapes: set[tuple[int, ...]] = set()
        self._stages: set[int] = set()
        self._schedules: set[str] = set()
        self._devices: set[str] = set()
        self._optimizer_classes: set[type] = set()

    def on_recomputation(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._count("recomputations")
        return original(*args, **kwargs)

    def on_operator_recomputation(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._count("per_operator_recomputations")
        return original(*args, **kwargs)

    def on_fsdp_gather(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and in_backward():
            self._count("gathers_in_backward")
        return original(*args, **kwargs)

    def on_stage_forward(self, original: Original, stage: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(stage, *args, **kwargs)
        self._stages.add(stage.stage_index)
        with self.guard():
            self._read_pass(output if isinstance(output, tuple | list) else [output])
        return output

    def on_new_schedule(self, original: Original, schedule: Any, *args: Any, **kwargs: Any) -> None:
        self._schedules.add(type(schedule).__name__)
        original(schedule, *args, **kwargs)

    def _on_save(self, in_background: bool, original: Original, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is threading.main_thread():
            self.context.write(SaveRecord(self.context.steps_done, in_background))
        return original(*args, **kwargs)

    on_distributed_save, on_async_save = partialmethod(_on_save, False), partialmethod(_on_save, True)

    def before_backward(self, backward: BackwardPass) -> None:
        roots = [root for root, _ in backward.roots]
        if not self._stages:  # A pipeline's graphs were already read in each stage's forward pass.
            self._read_pass(roots)
        if not self.context.steps_done:  # With CPU offload, only the loss is on the GPU.
            self._devices.update(device_of(root).type for root in roots)

    def warm_up_discarded(self) -> None:
        if not self._stages:
            self._counts.clear()
            self._nodes.clear()
            self._shapes.clear()

    def before_update(self, update: Update) -> None:
        if not self.context.steps_done:
            self._devices.update(parameter.device.type for parameter in update.parameters)
        if (kind := type(update.optimizer)) not in self._optimizer_classes:
            self._optimizer_classes.add(kind)
            groups = update.optimizer.param_groups
            fused, foreach = (all(group.get(option) for group in groups) for option in ("fused", "foreach"))
            self.context.write(OptimizerRecord(kind.__name__, fused, foreach))

    def step_ended(self, step: Step) -> None:
        if step.number == 1:
            graph = GraphRecord(
                nodes=self._nodes,
                dtypes=sorted(self._dtypes),
                shapes=sorted(self._shapes),
                stages=sorted(self._stages),
                schedules=sorted(self._schedules),
                tf32=allowed_tf32(torch.device("cuda" if "cuda" in self._devices else "cpu")),
            )
            self.context.write(graph)
            self.context.write(DeviceRecord(sorted(self._devices)))
        self.context.write(EffectsRecord(step.number, self._counts))
        self._counts.clear()

    def _count(self, name: str) -> None:
        if not torch.compiler.is_compiling() and not self.context.is_muted:
            self._counts[name] += 1

    def _read_pass(self, roots: Iterable[Any]) -> None:
        self._counts["passes"] += 1
        for node in () if self.context.steps_done else autograd_nodes(roots):
            self._nodes[type(node).__name__] += 1
            for shape, dtype in node_outputs(node):
                self._dtypes.add(str(dtype).removeprefix("torch."))
                if len(shape) == 3 and len(self._shapes) < _MAX_SHAPES:
                    self._shapes.add(shape)
