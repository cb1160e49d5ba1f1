"""The ways in which a script may save early and resume, guessed from its options. Only a trial proves one."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median, mode

from torchtitan_lite.core.records import (
    CheckpointRecord,
    EpochLengthRecord,
    ForwardRecord,
    Option,
    OptionsRecord,
    StepRecord,
    StopRecord,
)
from torchtitan_lite.core.text import words
from torchtitan_lite.evidence.records import JobRecords

_CHECKPOINT = {"checkpoint", "checkpoints", "checkpointing", "ckpt", "snapshot", "chkpt"}
_SAVE = {"save", "saving", *_CHECKPOINT}
_OFTEN = {"every", "interval", "freq", "frequency", "period", "steps", "step", "iters", "iterations", "updates"}
_RESUME = {"resume", "continue", "restart"}
_LOAD = {"load", "restore", *_CHECKPOINT}
# The other words that the name of such an option may have.
_FILLERS = {
    "from",
    "path",
    "dir",
    "folder",
    "file",
    "last",
    "latest",
    "auto",
    "training",
    "train",
    "state",
    "if",
    "run",
}
_SAVES_SOMETHING_ELSE = {"images", "image", "samples", "video", "log", "limit", "keep", "max", "secs", "seconds"}
_SAVES_SOMETHING_ELSE |= {"minutes", "hours", "time", "start", "first", "initial", "gradient", "activation", *_RESUME}
_CPU_SECONDS_FOR_AN_EPOCH = 30
_MOST_STEPS_IN_AN_EPOCH = 500


@dataclass(frozen=True)
class SaveGuess:
    stop: int
    """The step by which the script should have saved."""
    args: tuple[str, ...] = ()


@dataclass(frozen=True)
class ResumeGuess:
    args: tuple[str, ...]
    may_only_fine_tune: bool = False
    """The option's name may mean a new run that starts from saved weights."""


def save_records(job: JobRecords) -> list[CheckpointRecord]:
    return [one for rank in job.values() for one in rank.written(CheckpointRecord) if one.action == "save"]


class Guesses:
    """From the records of a job that trained."""

    def __init__(self, job: JobRecords, steps: int) -> None:
        self._job, self._steps = job, steps
        self._was_stopped = any(rank.written(StopRecord) for rank in job.values())
        self._options = list({o.flag: o for record in job[0].written(OptionsRecord) for o in record.options}.values())

    @property
    def middle(self) -> int:
        """0 if the script's steps leave nothing to resume."""
        return max(self._steps // 2, 2) if self._was_stopped else self._steps // 2

    @property
    def related_flags(self) -> list[str]:
        return [one.flag for one in self._options if _name(one) & (_SAVE | _RESUME | _LOAD)]

    def ways_to_save(self) -> Iterator[SaveGuess]:
        """Where the script saves by itself comes first, since its resume may only be meant for the end of an epoch."""
        saved = {one.steps_done for one in save_records(self._job) if one.steps_done < self._steps + self._was_stopped}
        if saved:
            yield SaveGuess(min(saved, key=lambda step: (abs(step - self.middle), step)))
        counters = [one for one in self._options if _is_counter(one) and not _words(one) & _SAVES_SOMETHING_ELSE]
        in_epochs = [one for one in counters if _words(one) & _SAVE and _name(one) & {"epoch", "epochs"}]
        intervals = [one for one in counters if _words(one) & _SAVE and _name(one) & _OFTEN and one not in in_epochs]
        can_resume = self.has_resume_option
        # `--save-frequency 1` has not saved yet, so it counts epochs.
        in_use = [one for one in intervals if isinstance(one.value, int | float) and not 0 < one.value <= 1]
        in_use = [one for one in in_use if one.value > self.middle]  # type: ignore[operator]
        yield from map(self._every_few_steps, in_use)
        if (can_resume or in_epochs or intervals) and not saved and (epoch := self._epoch_steps()):
            each_epoch = [one for one in (*in_epochs, *in_use) if isinstance(one.value, int) and one.value > 1]
            yield SaveGuess(epoch, tuple(word for one in each_epoch for word in _given(one, 1)))
        yield from (self._every_few_steps(one) for one in intervals if one not in in_use and one.value != 1)
        for one in counters if can_resume and not intervals else ():
            if _name(one) & {"eval", "val", "validation", "recovery"} and _name(one) & _OFTEN and one.value != 1:
                yield self._every_few_steps(one)

    def _every_few_steps(self, interval: Option) -> SaveGuess:
        args = _given(interval, self.middle)
        for one in self._options:
            if _words(one) & _SAVE and "steps" in one.choices and one.value != "steps":
                args += _given(one, "steps")
            elif _words(one) & _SAVE and _name(one) - _SAVE <= {"enable", "dir", "path", "folder"}:
                if one.value is False and "enable" in _name(one):
                    args += _given(one, True)
                elif one.is_unset and "save" in _name(one):
                    args += _given(one, "{output_dir}/checkpoint")
        return SaveGuess(self.middle, args)

    @property
    def has_resume_option(self) -> bool:
        return bool(self._resume_options())

    @property
    def steps_in_an_epoch(self) -> int | None:
        lengths = self._job[0].written(EpochLengthRecord)
        batches = mode([one.batches for one in self._job[0].written(ForwardRecord)][::-1] or [0])
        return math.ceil(lengths[0].batches / batches) if lengths and batches else None

    def _epoch_steps(self) -> int | None:
        """If an epoch ends after the job's steps, and soon enough."""
        epoch, steps = self.steps_in_an_epoch, self._job[0].written(StepRecord)
        if not (self._was_stopped and epoch and steps[1:]):
            return None
        seconds = median(step.cpu_seconds - last.cpu_seconds for last, step in pairwise(steps))
        return epoch if epoch <= _MOST_STEPS_IN_AN_EPOCH and epoch * seconds <= _CPU_SECONDS_FOR_AN_EPOCH else None

    def ways_to_resume(self, stop: int, saves: list[CheckpointRecord]) -> list[ResumeGuess]:
        """`saves` are those of a trial so far, which tell a checkpoint that is one file from one that is a folder."""
        last = max((one.steps_done for one in saves), default=stop)
        paths = {one.path for one in saves if one.steps_done == last}
        is_folder = len(paths) > 1 or any(path and not os.path.splitext(path)[1] for path in paths)
        guesses = [
            ResumeGuess(_given(option, value), not _name(option) & _RESUME and value != "resume")
            for option in self._resume_options()
            for value in _values(option, last, is_folder)
        ]
        return [*guesses, ResumeGuess(())]

    def _resume_options(self) -> list[Option]:
        def rank(option: Option) -> int | None:
            name = _name(option)
            if name & _RESUME and name <= _RESUME | _LOAD | _FILLERS | {"step", "iter"}:
                return None if option.value is True or _words(option) & {"wandb", "logger"} else 0
            if "resume" in option.choices or (name == {"init", "from"} and option.type == "str"):
                return 0
            is_text = option.type not in ("int", "float", "bool", "list")
            return 1 if name & _LOAD and name <= _LOAD | _FILLERS and is_text and option.is_unset else None

        ranked = [(found, option) for option in self._options if (found := rank(option)) is not None]
        return [option for _, option in sorted(ranked, key=lambda pair: pair[0])]


def _values(option: Option, step: int, is_folder: bool) -> Sequence[object]:
    name = _name(option)
    if option.choices:
        return [choice for choice in ("resume", "latest", "last", "auto", "true") if choice in option.choices][:1]
    if name == {"init", "from"}:
        return ["resume"]
    if option.form == "switch" or option.type == "bool":
        return [True]
    if option.type == "int":
        return [step if name & {"step", "iter"} else 1]
    file, folder = "{checkpoint}", "{checkpoint_dir}"
    if is_folder or name & {"dir", "folder"} or {"resume", "from", "checkpoint"} <= name:
        return [folder, f"{folder}/..", *[file] * (not is_folder or "checkpoint" not in name)]
    return [file, folder, f"{folder}/.."]


def _given(option: Option, value: object) -> tuple[str, ...]:
    if option.form == "switch":
        return (option.flag,)
    return (f"{option.flag}={value}",) if option.form == "assignment" else (option.flag, str(value))


def _is_counter(option: Option) -> bool:
    return option.form != "switch" and (option.type in ("int", "float") or (option.is_unset and not option.type))


def _words(option: Option) -> set[str]:
    return words(option.flag)


def _name(option: Option) -> set[str]:
    """The words after the last dot, without those of the option's group."""
    return words(option.flag.rpartition(".")[2])
