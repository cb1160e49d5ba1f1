"""Records what a job really does, so that checks can find a feature that is switched on and has no effect."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from torchtitan_lite.compat import training_loop
from torchtitan_lite.compat.interception import Target, intercept
from torchtitan_lite.compat.tensors import autograd_nodes, in_backward, node_outputs
from torchtitan_lite.core.records import EffectsRecord, GraphRecord, SaveRecord
from torchtitan_lite.probe.context import ProbeContext

_COUNTED: list[tuple[Target, str]] = [
    (training_loop.RECOMPUTATION, "recomputations"),
    (training_loop.PER_OPERATOR_RECOMPUTATION, "per_operator_recomputations"),
]
_MAX_SHAPES = 64


class EffectWatcher:
    """Counts events in every step, and reads the autograd graphs of the first."""

    def __init__(self, context: ProbeContext) -> None:
        self._context = context
        self._counts: Counter[str] = Counter()
        self._nodes: Counter[str] = Counter()
        self._dtypes: set[str] = set()
        self._shapes: set[tuple[int, ...]] = set()
        self._stages: set[int] = set()
        self._schedules: set[str] = set()

    def install(self) -> None:
        for target, name in _COUNTED:
            intercept(target, self._counter(name))
        intercept(training_loop.FSDP_GATHER, self._gather)
        intercept(training_loop.STAGE_FORWARD, self._stage_forward)
        intercept(training_loop.SCHEDULE_CREATED, self._schedule_created)
        intercept(("torch.distributed.checkpoint", "save"), partial(self._save, False))
        intercept(("torch.distributed.checkpoint", "async_save"), partial(self._save, True))
        self._context.backward_listeners.append(self._backward_started)
        self._context.step_listeners.append(self._write)

    def _backward_started(self, roots: Iterable[Any]) -> None:
        # A pipeline's graphs were already read in each stage's forward pass.
        if not self._stages:
            self._counts["passes"] += 1
            self._read_graph(roots)

    def _counter(self, name: str) -> Callable[..., Any]:
        def count(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and not self._context.is_muted:
                self._counts[name] += 1
            return original(*args, **kwargs)

        return count

    def _gather(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and in_backward():
            self._counts["gathers_in_backward"] += 1
        return original(*args, **kwargs)

    def _stage_forward(self, original: Callable[..., Any], stage: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(stage, *args, **kwargs)
        self._stages.add(stage.stage_index)
        self._counts["passes"] += 1
        self._read_graph(output if isinstance(output, tuple | list) else [output])
        return output

    def _schedule_created(self, original: Callable[..., Any], schedule: Any, *args: Any, **kwargs: Any) -> None:
        self._schedules.add(type(schedule).__name__)
        original(schedule, *args, **kwargs)

    def _save(self, in_background: bool, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is threading.main_thread():
            self._context.write(SaveRecord(self._context.steps_done, in_background))
        return original(*args, **kwargs)

    def _read_graph(self, roots: Iterable[Any]) -> None:
        if self._context.steps_done:
            return
        for node in autograd_nodes(roots):
            self._nodes[type(node).__name__] += 1
            for shape, dtype in node_outputs(node):
                self._dtypes.add(str(dtype).removeprefix("torch."))
                if len(shape) == 3 and len(self._shapes) < _MAX_SHAPES:
                    self._shapes.add(shape)

    def _write(self, step: int) -> None:
        if step == 1:
            graph = GraphRecord(
                nodes=self._nodes,
                dtypes=sorted(self._dtypes),
                shapes=sorted(self._shapes),
                stages=sorted(self._stages),
                schedules=sorted(self._schedules),
                tf32=_allowed_tf32() if self._context.device == "cuda" else [],
            )
            self._context.write(graph)
        self._context.write(EffectsRecord(step, self._counts))
        self._counts.clear()


def _allowed_tf32() -> list[str]:
    """The kinds of operator that may use TF32. cuDNN's operators do by default."""
    backends: Any = torch.backends
    settings = {"matmul": backends.cuda.matmul, "conv": backends.cudnn.conv, "rnn": backends.cudnn.rnn}
    return [kind for kind, setting in settings.items() if setting.fp32_precision == "tf32"]
