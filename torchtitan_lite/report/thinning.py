"""Cuts a test's result down to what a page can draw."""

from collections.abc import Sequence

from torchtitan_lite.results.model import Comparison, Step, TestResult

MOST_STEPS = 400
MOST_OPERATORS = 100


def thinned(test: TestResult) -> TestResult:
    changes: dict[str, object] = {}
    if len(test.steps) > MOST_STEPS:
        kept = _telling_steps(test)
        changes["steps"] = [test.steps[index] for index in kept]
        numbers = {test.steps[index].step for index in kept}
        changes["comparisons"] = [_at_steps(comparison, kept, numbers) for comparison in test.comparisons]
    if test.profile:
        ops = sorted(test.profile.ops, key=lambda op: (op.self_device_us, op.self_cpu_us), reverse=True)
        changes["profile"] = test.profile.model_copy(update={"ops": ops[:MOST_OPERATORS]})
    return test.model_copy(update=changes)


def spread_out(steps: Sequence[Step]) -> list[int]:
    """The indices of evenly spaced steps, with the first and the last."""
    return sorted({*range(0, len(steps), len(steps) // MOST_STEPS + 1), len(steps) - 1}) if steps else []


def _telling_steps(test: TestResult) -> list[int]:
    """Evenly spaced steps, and for each quantity the first that is out of tolerance and the worst."""
    kept = set(spread_out(test.steps))
    if test.divergence:
        kept.update(index for index, step in enumerate(test.steps) if abs(step.step - test.divergence.step) <= 1)
    for comparison in test.comparisons:
        for series in comparison.series:
            errors = [error or 0.0 for error in series.errors[: len(test.steps)]] or [0.0]
            kept.add(errors.index(max(errors)))
            kept.add(next((index for index, error in enumerate(errors) if error > series.tolerance), 0))
    return sorted(kept)


def _at_steps(comparison: Comparison, kept: list[int], numbers: set[int]) -> Comparison:
    series = [
        one.model_copy(update={"errors": [one.errors[index] for index in kept if index < len(one.errors)]})
        for one in comparison.series
    ]
    steps = [step for step in comparison.steps if step.step in numbers]
    return comparison.model_copy(update={"steps": steps, "series": series})
