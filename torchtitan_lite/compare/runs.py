"""What changed between two runs, and which of it is a regression."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from torchtitan_lite.compare.causes import explain
from torchtitan_lite.compare.changes import Changes, StepChange, find_changes
from torchtitan_lite.compare.tolerances import DEFAULTS
from torchtitan_lite.core.errors import DamagedEvidence, MissingEvidence
from torchtitan_lite.core.text import name_list, share
from torchtitan_lite.evidence.load import read_evidence
from torchtitan_lite.results.model import FAILURES, FOLDER_VERSION, PROBLEMS, RunResult, TestResult

Effect = Literal["regression", "improvement", "note"]

QUANTITIES = ("loss", "grad_norm", "lr")
_LAST_BITS = 2e-6
_BEGINNING = 0.05
PASSING = ("passed", "flaky")

Metric = Callable[[TestResult], float | None]
COUNTS: dict[str, Metric] = {
    "recompiles": lambda test: test.compile.recompiles if test.compile else None,
    "graph breaks": lambda test: test.compile.graph_breaks if test.compile else None,
    "collectives per step": lambda test: test.collectives_per_step,
}
# name: (metric, unit, smallest relative change to report, smallest absolute change to report)
NOISY: dict[str, tuple[Metric, str, float, float]] = {
    "time": (lambda test: test.seconds, "s", 0.2, 1.0),
    "compile time": (lambda test: test.compile.seconds if test.compile else None, "s", 0.2, 1.0),
    "peak memory": (lambda test: test.peak_memory_mb, "MB", 0.05, 0.5),
}


@dataclass(frozen=True)
class Change:
    test: str
    metric: str
    old: str
    new: str
    effect: Effect
    detail: str = ""
    step: int | None = None
    """The first step that differs."""


@dataclass(frozen=True)
class RunComparison:
    pairs: list[tuple[TestResult, TestResult]]
    """The tests that both runs have."""
    changes: list[Change]
    caveats: list[str]

    def with_effect(self, effect: Effect) -> list[Change]:
        return [change for change in self.changes if change.effect == effect]


def compare_runs(old: RunResult, new: RunResult, folders: tuple[Path, Path] | None = None) -> RunComparison:
    """With the two output folders, the tests' records are compared, and otherwise the figures in their results."""
    earlier, later = ({test.name: test for test in run.tests} for run in (old, new))
    pairs = [(earlier[name], test) for name, test in later.items() if name in earlier]
    changes: list[Change] = []
    for before, after in pairs:
        changes += _status(before, after)
        # A baseline ran on the same kind of device, and passed or lacks evidence just as the new test does.
        is_baseline = before.status in PASSING or before.status == after.status == "inconclusive"
        comparable = is_baseline and (before.device or old.device) == (after.device or new.device)
        is_current = folders and old.folder_version == new.folder_version == FOLDER_VERSION
        training = _training(before, after, *folders) if folders and is_current else None
        metrics = list(_numerics(before, after)) if training is None else training
        is_changed = any(change.effect == "regression" for change in metrics)
        for count in _counts(before, after):  # Doing less is no improvement if the training changed.
            metrics.append(replace(count, effect="note") if is_changed and count.effect == "improvement" else count)
        changes += metrics if comparable else [replace(change, effect="note") for change in metrics]
        changes += _noisy(before, after)
    for name, test in later.items():
        if name not in earlier:
            changes.append(Change(name, "status", "absent", test.status, _effect_of_new(test), test.reason or ""))
    changes += [
        Change(name, "status", test.status, "absent", "note") for name, test in earlier.items() if name not in later
    ]
    return RunComparison(pairs, changes, list(_caveats(old, new)))


def _caveats(old: RunResult, new: RunResult) -> Iterator[str]:
    before, after = old.environment, new.environment
    if old.is_fake_world and new.is_fake_world:
        yield "Both ran in a fake world. Nothing was trained."
    if names := [test.name for test in new.tests if test.status == "inconclusive"]:
        yield f"Inconclusive in the later run, so a regression may be unseen: {name_list(names)}."
    if before.torch != after.torch:
        yield f"The torch version differs: {before.torch or 'unknown'}, then {after.torch or 'unknown'}."
    devices = {test.name: test.device for test in old.tests}
    if old.device != new.device:
        yield f"The device differs: {old.device}, then {new.device}. Only status changes count as regressions."
    elif moved := [
        test.name for test in new.tests if test.device and devices.get(test.name) not in (None, test.device)
    ]:
        yield f"The device differs for {name_list(moved)}, where only status changes count as regressions."
    elif before.device_name != after.device_name:
        yield f"The device differs: {before.device_name or 'unknown'}, then {after.device_name or 'unknown'}."


def _effect_of_new(test: TestResult) -> Effect:
    return "regression" if test.status in PROBLEMS else "note"


def _status(old: TestResult, new: TestResult) -> Iterator[Change]:
    if old.status != new.status:
        effect: Effect = "note" if old.status in FAILURES else _effect_of_new(new)
        if old.status in PASSING and new.status in ("xfailed", "interrupted"):
            effect = "regression"
        elif new.status == "passed" and old.status in (*PROBLEMS, "xfailed"):
            effect = "improvement"
        yield Change(new.name, "status", old.status, new.status, effect, new.reason or "")
    passed = {check.name for check in old.checks if check.passed}
    for check in new.checks:
        if check.passed is None and check.name in passed and new.status in (*PASSING, "inconclusive"):
            yield Change(new.name, f"check {check.name}", "passed", "not checked", "note", check.detail)


def _training(old: TestResult, new: TestResult, old_out: Path, new_out: Path) -> list[Change] | None:
    """None where the records do not show all that the two trained."""
    if not (old.folder and new.folder and old.steps and new.steps):
        return None
    try:
        earlier, later = read_evidence(old_out, old.folder), read_evidence(new_out, new.folder)
        if earlier.why_unknown or later.why_unknown:
            return None
        if earlier.manifest.ngpu != later.manifest.ngpu or len(earlier.jobs) != len(later.jobs):
            return None
        changes = find_changes(later, earlier, _is_regression)
        if (first := changes.first) and not first.mismatches:  # It may have begun below the tolerance.
            changes = find_changes(later, earlier, lambda step, _: step.worst > _BEGINNING * first.worst)
    except (DamagedEvidence, MissingEvidence):
        return None
    if changes.first:
        found = explain(changes.first, changes.renames)
        stage = f"differs at the stage {found.divergence.stage}"
        return [Change(new.name, "training", "baseline", stage, "regression", found.in_full, found.divergence.step)]
    if len(old.steps) != len(new.steps) and new.status in PASSING:
        return [Change(new.name, "steps", str(len(old.steps)), str(len(new.steps)), "regression")]
    if largest := changes.largest():
        detail = f"by up to {share(largest)}; `run --against` uses float64 to tell a small change from rounding"
        return [Change(new.name, "training", "baseline", "differs by as little as rounding", "note", detail)]
    return []


def _is_regression(step: StepChange, before: Changes) -> bool:
    """Without a repeat in float64, only the size of an error tells."""
    if step.mismatches or any(errors.overall > step.rounding(name) for name, errors in step.errors.items()):
        return True
    # From equal weights and gradients, an update or an average in float32 is off only in its last bits.
    quantity = step.first_above(0.0)
    if quantity not in ("starting_weights", "weights", "buffers") or any(before.worst["weights"].values()):
        return False
    errors = step.errors[quantity]
    return errors.overall > _LAST_BITS and all(tensor.dtype in ("float32", "float64") for tensor in errors.tensors)


def _numerics(old: TestResult, new: TestResult) -> Iterator[Change]:
    if len(old.steps) != len(new.steps) and old.status in PASSING and new.status in PASSING:
        yield Change(new.name, "steps", str(len(old.steps)), str(len(new.steps)), "regression")
    tolerances = {quantity: _tolerance(old, quantity) for quantity in QUANTITIES}
    for before, after in zip(old.steps, new.steps, strict=False):
        for quantity, tolerance in list(tolerances.items()):
            old_value, new_value = getattr(before, quantity), getattr(after, quantity)
            error = (
                None
                if old_value is None or new_value is None
                else abs(new_value - old_value) / (abs(old_value) or abs(new_value) or 1.0)
            )
            if old_value == new_value or (error is not None and error <= tolerance):
                continue
            detail = f"first differs at step {after.step}"
            if error is not None:
                detail += f", by {share(error, tolerance)} (tolerance {share(tolerance, error)})"
            yield Change(new.name, quantity, _number(old_value), _number(new_value), "regression", detail, after.step)
            del tolerances[quantity]


def _tolerance(test: TestResult, quantity: str) -> float:
    """That of the test's precision, or the largest that its own checks used."""
    own = (one.tolerance for comparison in test.comparisons for one in comparison.series if one.quantity == quantity)
    return max([DEFAULTS[test.observed.precision if test.observed else "float32"][quantity], *own])


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.8g}"


def _counts(old: TestResult, new: TestResult) -> Iterator[Change]:
    for name, metric in COUNTS.items():
        old_value, new_value = metric(old), metric(new)
        if (
            old_value is not None
            and new_value is not None
            and (new_value > old_value or (new_value < old_value and new.status in PASSING))
        ):
            yield Change(
                new.name,
                name,
                _number(old_value),
                _number(new_value),
                "regression" if new_value > old_value else "improvement",
            )
    if old.status in PASSING and new.status in PASSING and bool(old.compile) != bool(new.compile):
        yield Change(new.name, "compiled", *(("yes", "no") if old.compile else ("no", "yes")), "note")


def _noisy(old: TestResult, new: TestResult) -> Iterator[Change]:
    if old.status not in PASSING or new.status not in PASSING:
        return
    for name, (metric, unit, fraction, amount) in NOISY.items():
        old_value, new_value = metric(old), metric(new)
        if old_value and new_value and abs(new_value - old_value) >= max(fraction * old_value, amount):
            yield Change(
                new.name,
                name,
                f"{old_value:.1f} {unit}",
                f"{new_value:.1f} {unit}",
                "note",
                f"{new_value / old_value - 1:+.0%}",
            )
