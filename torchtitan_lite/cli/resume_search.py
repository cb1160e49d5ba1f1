"""`try` looks for a way to resume the script. A guess counts only if the saved state comes back."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtitan_lite.cli.resume_guesses import Guesses, ResumeGuess, SaveGuess, save_records
from torchtitan_lite.core.errors import DamagedEvidence
from torchtitan_lite.core.folders import LOGS, JobFolders
from torchtitan_lite.core.records import CheckpointRecord, ResumeRecord, StopRecord
from torchtitan_lite.core.text import name_list, one_line, plural, see
from torchtitan_lite.evidence.records import JobRecords, read_job_records
from torchtitan_lite.results.model import FAILURES, Finding, TestResult
from torchtitan_lite.suite.toml_suite import override_strings

_MOST_TRIALS = 6
_STEPS_AFTER_THE_RESTART = 3
_ERROR = re.compile(r"\b\w+Error: .*")
_ABOUT_THE_RESUME = ("restored", "resume", "replicas", "lint:random_state")

Trial = Callable[[dict[str, Any], str], TestResult | None]
"""Runs a resume test with these keys, and says what it tries. None once the user has interrupted."""


@dataclass(frozen=True)
class FoundResume:
    keys: dict[str, Any]
    """Of the test that the last trial ran."""
    how: str
    save: SaveGuess
    resume: ResumeGuess


def find_resume(
    test: TestResult, out: Path, given: Sequence[str] | None, trial: Trial, earlier: FoundResume | None = None
) -> FoundResume | Finding:
    """Or else why no resume was tested. `test` is the one that trained the script, and `given` is `--resume-args`.

    `earlier` was found before the script was edited, and is the first guess.
    """
    if not (job := _records(test, out, 1)):
        return Finding(what="its records are missing")
    guesses, steps = Guesses(job, len(test.steps)), len(test.steps)
    if not guesses.middle:
        what = f"it ended after {plural(steps, 'step')}, which leaves nothing to resume"
        return Finding(what=what, fix="give it arguments with which it takes more steps")
    ways_to_save = list(dict.fromkeys(guesses.ways_to_save()))
    if given is not None and not ways_to_save:  # It may save in a way that the probe does not see.
        ways_to_save = [SaveGuess(guesses.middle)]
    problems: list[tuple[str, str]] = []
    has_saved = False
    ignored: set[tuple[ResumeGuess, frozenset[str]]] = set()
    for save in sorted(ways_to_save, key=lambda way: not earlier or way != earlier.save):
        saves = [one for one in save_records(job) if not save.args and one.steps_done <= save.stop]
        tried: set[ResumeGuess] = set()
        while len(problems) < _MOST_TRIALS:
            ways = guesses.ways_to_resume(save.stop, saves) if given is None else [ResumeGuess(tuple(given))]
            if earlier and save == earlier.save:
                ways = [earlier.resume, *ways]
            untried = (way for way in ways if way not in tried and (way, _kinds_of_file(saves)) not in ignored)
            if (resume := next(untried, None)) is None:
                break
            tried.add(resume)
            keys, how = _keys(save, resume, steps, is_guess=given is None), _describe(save, resume)
            if (result := trial(keys, how)) is None:
                return Finding(what="the run was interrupted")
            first, second = _records(result, out, 1), _records(result, out, 2)
            saves = save_records(first)
            unusable = _why_unusable(result, first)
            problem = unusable or _why_not_resumed(result, second, resume)
            is_as_given = given is not None and not (save.args and unusable) and (saves or save is ways_to_save[-1])
            if not problem or is_as_given:
                return FoundResume(keys, how, save, resume)
            if not unusable and result.diagnosis and _loads_a_save(second, saves, resume):
                logs = f"{result.folder or result.name}/{LOGS}"
                return Finding(
                    what=f"it opened its checkpoint, and failed before its first step: {problem}",
                    evidence=[f"it was {how} {see(logs)}"],
                    fix="if that is how it resumes, fix the error; otherwise give its flags with --resume-args",
                )
            if saves and not unusable and not _loads(second):  # The same files at another step would not help.
                ignored.add((resume, _kinds_of_file(saves)))
            has_saved = has_saved or bool(saves)
            problems.append((how, problem) if saves else (_saving(save), _why_no_save(result, first)))
            if not saves or unusable:
                break
    return _why_none(guesses, problems, steps, has_saved)


def _keys(save: SaveGuess, resume: ResumeGuess, steps: int, is_guess: bool) -> dict[str, Any]:
    keys = {
        "overrides": override_strings(save.args),
        "resume_at": [save.stop],
        "resume_args": override_strings(resume.args),
        "max_steps": save.stop + _STEPS_AFTER_THE_RESTART if steps < save.stop + 2 else None,
        "allow_unchecked": ["resume", *["restored"] * is_guess],
    }
    return {key: value for key, value in keys.items() if value}


def _saving(save: SaveGuess) -> str:
    return f"stopped after step {save.stop}" + (f" with {_shown(save.args)}" if save.args else "")


def _describe(save: SaveGuess, resume: ResumeGuess) -> str:
    return f"{_saving(save)}, and started again " + (f"with {_shown(resume.args)}" if resume.args else "as it is")


def _shown(args: Sequence[str]) -> str:
    return f"`{' '.join(override_strings(args))}`"


def _records(test: TestResult, out: Path, job: int) -> JobRecords:
    try:
        return read_job_records(JobFolders(out / (test.folder or test.name), job))
    except DamagedEvidence:
        return {}


def _why_unusable(result: TestResult, first: JobRecords) -> str | None:
    """What went wrong before the restart, or without one."""
    if len(result.jobs) < 2 or any(check.detail.startswith("its reference") for check in result.checks):
        return one_line(str(result.reason), 200)
    if not any(rank.written(StopRecord) for rank in first.values()):
        return "the script ended before that"
    return None


def _why_no_save(result: TestResult, first: JobRecords) -> str:
    return (_why_unusable(result, first) if len(result.jobs) < 2 else None) or "it saved nothing"


def _kinds_of_file(saves: list[CheckpointRecord]) -> frozenset[str]:
    """Each file's name with that of its folder, and without the numbers of steps."""
    return frozenset(re.sub(r"\d+", "", "/".join((one.path or "").split("/")[-2:])) for one in saves)


def _loads(job: JobRecords) -> list[CheckpointRecord]:
    return [one for rank in job.values() for one in rank.written(CheckpointRecord) if one.action == "load"]


def _loads_a_save(job: JobRecords, saves: list[CheckpointRecord], guess: ResumeGuess) -> bool:
    """A script may move its file after the save, but then it was given the file's path."""
    saved, loaded = {one.path for one in saves if one.path}, {one.path for one in _loads(job)}
    is_one_file = len(saved) <= 1 and any("{checkpoint}" in arg for arg in guess.args)
    return bool(saved & loaded) or (is_one_file and bool(loaded))


def _why_not_resumed(result: TestResult, job: JobRecords, guess: ResumeGuess) -> str | None:
    starts = [start for rank in job.values() for start in rank.written(ResumeRecord)]
    has_optimizer = any(start.has_saved_optimizer for start in starts)
    if not has_optimizer and not any(start.restored_step for start in starts):
        if result.diagnosis:
            errors = (
                _ERROR.findall(result.diagnosis.first_error or "") if " exited " in result.diagnosis.summary else []
            )
            return one_line(errors[-1] if errors else result.diagnosis.summary, 300)
        return "the weights did not come back" + ("" if _loads(job) else ", and it loaded nothing")
    failures = [check for check in result.checks if check.passed is False]
    starts_over = any("data position" in check.detail or "schedule" in check.detail for check in failures)
    if guess.may_only_fine_tune and not has_optimizer and starts_over:
        return "only the weights came back, as for fine-tuning"
    is_other_fault = result.status in FAILURES and not result.diagnosis
    if result.status == "inconclusive" or (
        is_other_fault and all(one.name not in _ABOUT_THE_RESUME for one in failures)
    ):
        return one_line(str(result.reason), 200)
    return None


def _why_none(guesses: Guesses, problems: list[tuple[str, str]], steps: int, has_saved: bool) -> Finding:
    flags = guesses.related_flags
    first_with = {problem: how for how, problem in reversed(problems)}
    seen = [f"{how}: {problem}" for how, problem in problems if first_with[problem] == how]
    seen += [
        f"of its options, {name_list(flags, 12)} may concern checkpoints"
        if flags
        else "no option for checkpoints was seen"
    ]
    if not has_saved:
        what = f"it saved nothing to resume from in {plural(steps, 'step')}"
        return Finding(what=what, evidence=seen, fix=_how_to_save(guesses, steps))
    if guesses.has_resume_option:
        fix = "give the flags that resume it, as in --resume-args='--resume {checkpoint}'"
    else:
        fix = "if it resumes by itself, check that it looks where it saves; otherwise give its flags with --resume-args"
    return Finding(what="it saves, but no way to resume it was found", evidence=seen, fix=fix)


def _how_to_save(guesses: Guesses, steps: int) -> str:
    if (epoch := guesses.steps_in_an_epoch) and epoch >= steps:
        more = f"add --steps {epoch + _STEPS_AFTER_THE_RESTART} to reach its second epoch, or give it less data"
        return f"if it saves after each epoch (about {plural(epoch, 'step')}), {more}"
    return "if it can save, give it arguments with which it saves before its last step, such as a second epoch"
