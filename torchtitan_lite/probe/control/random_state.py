"""Carries the random state over each restart, in the repeat of a resume whose script saves none."""

import pickle
from dataclasses import replace
from typing import Any

from torchtitan_lite.probe.context import Instrument, Original, ProbeContext
from torchtitan_lite.probe.generators import get_state, global_generators, own_generators, set_state
from torchtitan_lite.probe.step import ModelCall, Step


class CarryRandomState(Instrument):
    """The state at the save is set after each load, as the script would set it.

    The script may draw or seed between its load and its first model call, so the state at that call is carried too.
    """

    subject = "the carried random state"
    setting = "controls.restored_steps"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        starts, job = [0, *context.settings.controls.restored_steps], context.folders.run
        self._steps_to_save = starts[job] - starts[job - 1] if job < len(starts) else None
        self._at_save: dict[str, Any] | None = None
        self._carried: tuple[dict[str, Any], dict[str, Any]] | None = None
        self._called_in_step = 0

    def step_ended(self, step: Step) -> None:
        if step.number == self._steps_to_save:
            self._at_save = _states()

    def on_save(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        with self.guard():
            if self.context.steps_done == self._steps_to_save:
                self._at_save = _states()
        return original(*args, **kwargs)

    on_safetensors_save = on_distributed_save = on_async_save = on_save

    def on_load(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        with self.guard():
            if not self._called_in_step and self.context.is_recording:
                _set_states(self._from_previous_job()[0])
        return result

    def before_call(self, call: ModelCall) -> None:
        if not call.has_gradients or self._called_in_step == self.context.step.number:
            return
        if not self._called_in_step:
            _set_states(self._from_previous_job()[1])
        self._called_in_step = self.context.step.number
        if self.context.steps_done == self._steps_to_save:
            at_save = self._from_previous_job()[0] if self._at_save is None else self._at_save
            (self.context.folders.records / self._file_name).write_bytes(pickle.dumps((at_save, _states())))

    @property
    def _file_name(self) -> str:
        return f"generators{self.context.rank}"

    def _from_previous_job(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if self._carried is None:
            file = replace(self.context.folders, run=self.context.folders.run - 1).records / self._file_name
            self._carried = pickle.loads(file.read_bytes()) if file.exists() else ({}, {})
            file.unlink(missing_ok=True)
        return self._carried


def _states() -> dict[str, Any]:
    return {name: get_state(generator) for name, generator in (global_generators() | own_generators()).items()}


def _set_states(states: dict[str, Any]) -> None:
    for name, generator in (global_generators() | own_generators()).items():
        if name in states:
            set_state(generator, states[name])
