"""Profiles a few steps of any trainer. The first step is left out, since it is mostly set-up."""

from functools import partialmethod
from typing import Any

from torch.profiler import ProfilerActivity, profile, record_function

from torchtitan_lite.compat import compiler
from torchtitan_lite.compat.autograd import in_backward
from torchtitan_lite.core.files import compress
from torchtitan_lite.core.records import ProfileRecord
from torchtitan_lite.probe.context import Instrument, Original
from torchtitan_lite.probe.step import BackwardPass, Step

PROFILED_STEPS = 3


class Profiler(Instrument):
    subject, writes = "profiler", (ProfileRecord,)
    setting = "profile"

    _profile: Any = None
    _deferred_step: Step | None = None

    def _mark_stage(self, letter: str, original: Original, stage: Any, *args: Any, **kwargs: Any) -> Any:
        """torch marks the work of only some schedules, and its marks include the wait for the input."""
        with record_function(f"PP:{stage.stage_index}{letter}"):
            return original(stage, *args, **kwargs)

    on_stage_forward = partialmethod(_mark_stage, "F")
    on_stage_backward = partialmethod(_mark_stage, "B")
    on_stage_weight_chunk = partialmethod(_mark_stage, "W")

    def on_profiler_start(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Two profilers cannot run at once, so the probe's stops when the script starts its own."""
        self.finish()
        return original(*args, **kwargs)

    def after_backward(self, backward: BackwardPass, returned: bool) -> None:
        if step := self._deferred_step:
            self._deferred_step = None
            self.step_ended(step)

    def step_ended(self, step: Step) -> None:
        if in_backward():  # torch discards a profiler that starts during a backward pass.
            self._deferred_step = step
        elif step.number == 1:
            self.context.write(ProfileRecord())
            if not compiler.profiler_is_on():
                on_gpu = [ProfilerActivity.CUDA] if self.context.device == "cuda" else []
                started = profile(activities=[ProfilerActivity.CPU, *on_gpu])
                started.start()
                self._profile = started
        elif step.number == 1 + PROFILED_STEPS:
            self._save(step.number)

    def finish(self) -> None:
        self._save(self.context.steps_done)

    def _save(self, last_step: int) -> None:
        running, self._profile = self._profile, None
        if running is None:
            return
        running.add_metadata_json("profiledSteps", str(last_step - 1))
        running.stop()
        if last_step == 1:
            return
        folder = self.context.folders.profile_trace
        folder.mkdir(parents=True, exist_ok=True)
        plain = folder / f"rank{self.context.rank}_steps2-{last_step}.json"
        running.export_chrome_trace(str(plain))
        # torch's own compression, at level 9, takes several times as long and saves only 10% more.
        compress(plain)
