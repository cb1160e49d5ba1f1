"""`replay`: each of a job's first steps equals the same step on a plain twin of the model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torchtitan_lite.analysis.evidence import Evidence
from torchtitan_lite.analysis.layers import Measured
from torchtitan_lite.analysis.replay import NOISE_MARGIN, ReplayedStep, replayed_steps
from torchtitan_lite.checks.base import CheckResult, check, failed, not_checked, passed
from torchtitan_lite.compare.steps import which_parameters
from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.results.model import Comparison, Divergence, ErrorSeries, ParameterError

NAME = "replay"

_TWIN = "a plain twin"
_WORST_SHOWN = 10


@check(applies=lambda test: test.manifest.replay_steps > 0, required=True)
def replay(evidence: Evidence) -> Iterator[CheckResult]:
    if evidence.training.steps:
        try:
            evidence = replace(evidence.repeated("replay"), manifest=evidence.manifest)
        except MissingEvidence as missing:
            missing.args = (f"the job that replays it {missing}",)
            raise
    steps = list(replayed_steps(evidence))
    compared = [step for step in steps if not step.not_checked]
    source = _tolerance_source(evidence, compared)
    for step in compared:
        if failure := _failure(step):
            yield replace(failure, comparison=_comparison(evidence, compared, step, source))
            return
    if not steps:
        yield not_checked(NAME, "the test took no step")
    elif skipped := [step for step in steps if step.not_checked]:
        agreeing = f"; {_steps(compared)} agreed with {_TWIN}" if compared else ""
        yield not_checked(NAME, f"at step {skipped[0].number}, {skipped[0].not_checked}{agreeing}")
    else:
        yield replace(passed(NAME, _summary(steps, source)), comparison=_comparison(evidence, steps, None, source))


def _worst(errors: Mapping[str, Measured]) -> tuple[str, Measured]:
    return max(errors.items(), key=lambda item: item[1].excess, default=("", Measured(0.0, 0.0)))


def _failure(step: ReplayedStep) -> CheckResult | None:
    (parameter, gradient), (buffer, value) = _worst(step.gradients), _worst(step.buffers)
    # Shards that are clipped by different factors spoil the gradients too, so clipping comes first.
    if step.clipping and step.clipping[0].is_wrong and not step.is_carried:
        found = Divergence(step=step.number, quantity="clipped_grad_norm")
        return _failed("clipping missed the global norm", found, *step.clipping)
    if gradient.is_wrong:
        notes = [which_parameters([n for n, m in step.gradients.items() if m.is_wrong], list(step.gradients))]
        if step.is_carried:
            notes.append("the gradients of the last update were still there; call zero_grad() after each step")
        elif step.is_unreduced:
            notes.append("the ranks' copies of a gradient differ, so some of it was not reduced")
        notes += filter(None, [step.first_wrong.note, _factor_note(step)])
        found = Divergence(step=step.number, quantity="gradient", parameter=parameter, module=step.first_wrong.module)
        return _failed(f"the gradient of {parameter} differs from that of {_TWIN}", found, gradient, "; ".join(notes))
    if value.is_wrong:
        found = Divergence(
            step=step.number, quantity="buffers", parameter=buffer, module=buffer.rpartition(".")[0] or None
        )
        pattern = "one forward pass gives another value; recomputation may have updated the buffer again"
        return _failed(f"the buffer {buffer} differs from that of {_TWIN}", found, value, pattern)
    return None


def _failed(what: str, divergence: Divergence, measured: Measured, pattern: str) -> CheckResult:
    divergence.error = measured.error if math.isfinite(measured.error) else None
    divergence.tolerance, divergence.pattern = measured.tolerance, pattern
    amount = "" if divergence.error is None else f" by {measured.error:.1e}"
    detail = f"at step {divergence.step}, {what}{amount} (tolerance {measured.tolerance:.1e}): {pattern}"
    return failed(NAME, detail, divergence)


def _summary(steps: Sequence[ReplayedStep], source: str) -> str:
    closest = max((_worst(step.gradients)[1] for step in steps), key=lambda m: (m.excess, m.tolerance))
    errors = f"error {closest.error:.1e} at a tolerance of {closest.tolerance:.1e} ({source})"
    notes = [f"{_steps(steps)} agreed with {_TWIN}, with the closest gradient's {errors}"]
    notes += [note for step in steps if (note := _factor_note(step))][:1]
    notes += ["clipping used the global norm"] * any(step.clipping for step in steps)
    notes += ["buffers were updated once"] * any(step.buffers for step in steps)
    if left_out := list(dict.fromkeys(name for step in steps for name in step.left_out)):
        more = f" and {len(left_out) - 1} more" if len(left_out) > 1 else ""
        notes.append(f"not compared, since no replayed backward pass gave it a finite gradient: {left_out[0]}{more}")
    return "; ".join(notes)


def _factor_note(step: ReplayedStep) -> str | None:
    if step.factor == 1:
        return None
    is_sum = step.ranks > 1 and math.isclose(step.factor, step.ranks, rel_tol=0.01)
    meaning = "their sum over the ranks" if is_sum else "a constant factor"
    return f"the gradients are {step.factor:.4g} times the twins' mean, {meaning}, which only `matches` can judge"


def _steps(steps: Sequence[ReplayedStep]) -> str:
    numbers = [step.number for step in steps]
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"steps {numbers[0]} to {numbers[-1]}"
    if len(numbers) > _WORST_SHOWN:
        return f"{len(numbers)} steps"
    return f"step{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"


def _tolerance_source(evidence: Evidence, steps: Sequence[ReplayedStep]) -> str:
    if evidence.manifest.tolerance.gradient is not None:
        return "set by the suite"
    if all(step.is_exact for step in steps):
        return "the rounding of the gradients' sum, since the twin's activations were equal bit for bit"
    return f"measured: {NOISE_MARGIN:g} times the effect of perturbing the twin's weights in their last bits"


def _comparison(
    evidence: Evidence, steps: Sequence[ReplayedStep], first_bad: ReplayedStep | None, source: str
) -> Comparison:
    worst = {step.number: _worst(step.gradients)[1] for step in steps}
    largest = max(measured.tolerance for measured in worst.values())
    by_step = [worst.get(step.number) for step in evidence.training.steps]
    series = ErrorSeries(
        quantity="gradient",
        tolerance=largest,
        tolerance_source=source,
        errors=[measured.error if measured else None for measured in by_step],
        tolerances=[measured.tolerance if measured else largest for measured in by_step],
    )
    shown = first_bad or max(steps, key=lambda step: worst[step.number].excess)
    ranked = sorted(shown.gradients.items(), key=lambda item: -item[1].excess)[:_WORST_SHOWN]
    return Comparison(
        check=NAME,
        reference=_TWIN,
        series=[series],
        worst_parameters=[
            ParameterError(parameter=name, quantity="gradient", step=shown.number, error=error, tolerance=tolerance)
            for name, (error, tolerance) in ranked
            if error
        ],
        layers=first_bad.first_wrong.errors if first_bad else [],
    )
