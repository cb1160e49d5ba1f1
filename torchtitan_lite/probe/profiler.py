"""Profiles a few steps of any trainer. The first step is left out, since it is mostly set-up."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torchtitan_lite.compat import compiler
from torchtitan_lite.compat.interception import intercept
from torchtitan_lite.compat.training_loop import STAGE_FORWARD
from torchtitan_lite.core.files import compress
from torchtitan_lite.core.records import ProfileRecord
from torchtitan_lite.probe.context import ProbeContext

PROFILED_STEPS = 3


def install(context: ProbeContext) -> None:
    if not context.settings.profile:
        return
    profiler = _Profiler(context)
    context.step_listeners.append(profiler.after_step)
    context.exit_listeners.append(profiler.save)
    intercept(("torch.autograd", "backward"), profiler.after_backward)
    intercept(compiler.PROFILER_STARTS, profiler.stop_for_script_profiler)
    # torch marks the work of only some schedules, and its marks include the wait for the input.
    for target, letter in ((STAGE_FORWARD, "F"), (compiler.STAGE_BACKWARD, "B"), (compiler.STAGE_WEIGHT_BACKWARD, "W")):
        intercept(target, partial(_mark_stage, letter))


def _mark_stage(letter: str, original: Callable[..., Any], stage: Any, *args: Any, **kwargs: Any) -> Any:
    from torch.profiler import record_function

    with record_function(f"PP:{stage.stage_index}{letter}"):
        return original(stage, *args, **kwargs)


class _Profiler:
    def __init__(self, context: ProbeContext) -> None:
        self._context = context
        self._profile: Any = None
        self._deferred_step: int | None = None

    def after_backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._deferred_step is not None:
            step, self._deferred_step = self._deferred_step, None
            self.after_step(step)
        return result

    def after_step(self, step: int) -> None:
        from torchtitan_lite.compat.tensors import in_backward

        if in_backward():  # torch discards a profiler that starts during a backward pass.
            self._deferred_step = step
        elif step == 1:
            self._context.write(ProfileRecord())
            if not compiler.profiler_is_on():
                self._start()
        elif step == 1 + PROFILED_STEPS:
            self.save()

    def stop_for_script_profiler(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Two profilers cannot run at once, so the probe's stops when the script starts its own."""
        self.save()
        return original(*args, **kwargs)

    def _start(self) -> None:
        from torch.profiler import ProfilerActivity, profile

        on_gpu = [ProfilerActivity.CUDA] if self._context.device == "cuda" else []
        started = profile(activities=[ProfilerActivity.CPU, *on_gpu])
        started.start()
        self._profile = started

    def save(self) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        step = self._context.steps_done
        profile.add_metadata_json("profiledSteps", str(step - 1))
        profile.stop()
        if step == 1:
            return
        folder = self._context.folders.profile_trace
        folder.mkdir(parents=True, exist_ok=True)
        plain = folder / f"rank{self._context.rank}_steps2-{step}.json"
        profile.export_chrome_trace(str(plain))
        # torch's own compression, at level 9, takes several times as long and saves only 10% more.
        compress(plain)
