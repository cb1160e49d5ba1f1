"""`replay`: each of a job's first steps equals the same step on a plain twin of the model."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from torchtitan_lite.checks.base import CheckResult, check, failed, not_checked, passed
from torchtitan_lite.compare.layers import Measured
from torchtitan_lite.compare.replay import NOISE_MARGIN, ReplayedStep, replayed_steps
from torchtitan_lite.compare.stages import REDUCE_GRADIENTS, UNEQUAL_GRADIENTS
from torchtitan_lite.compare.steps import which_parameters
from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.core.records import Reason
from torchtitan_lite.core.text import name_list, sentences, share, times
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.results.model import Comparison, Divergence, ErrorSeries, Finding, ParameterError

NAME = "replay"

_TWIN = "an unwrapped copy of the model"
_NEEDS_A_REFERENCE = "which only a comparison with a reference can judge"
_WORST_SHOWN = 10
_BUT = "the step differs from that of an unwrapped copy of the model, but "
_BUT_GRADIENT = _BUT + "for the gradient of {}, "
REASONS = {
    "backward_in_forward": "the model runs a backward pass inside its forward pass",
    "backward_raised": "the backward pass raised",
    "data_parallel": "nn.DataParallel runs copies of the model in threads",
    "communicating_backward": "the autograd function `{}` calls a collective, so its backward pass cannot be checked",
    "custom_backward": "the autograd function `{}` has a backward pass that autograd cannot confirm",
    "deepspeed": "DeepSpeed keeps the gradients in buffers of its own",
    "fake_group": "the collectives of a fake process group move no data",
    "foreign_module": "the forward pass calls a {} that is not part of the model",
    "fsdp1": "FSDP1 keeps the weights in flat buffers, from which no copy is built",
    "fsdp1_with_tensor_parallel": "FSDP1 on top of tensor parallel hides the parameters' shapes",
    "global_parameter": "the forward pass reaches a parameter through a global, which the unwrapped copy cannot copy",
    "inner_tensor": "the loss uses a tensor from inside {} that is neither a module's output nor an attribute, "
    "as a gradient penalty does",
    "lazy_module": "a lazy module creates its weights in this step",
    "left_out": "no replayed backward pass gave {} a finite gradient (parameters left out: {})",
    "memory": "the unwrapped copy needs about {:.2g} GB, and this rank has {:.2g} GB free",
    "meta_weights": "some of the model's weights are on the meta device",
    "missing_tensor": "the unwrapped copy did not produce a tensor that the loss uses: {}",
    "no_call": "no call of a module with the optimizer's parameters was seen, as when a whole step is compiled",
    "no_record": "{} recorded no replay",
    "other_collectives": "the ranks' unwrapped copies called different collectives",
    "other_shape": "the unwrapped copy's output has shape {}, not {}",
    "peer_stopped": "rank {} did not replay the step",
    "peers_late": "the other ranks' unwrapped copies did not join a collective within {} s",
    "point_to_point": "the model sends or receives tensors inside its forward pass",
    "reduced_in_optimizer": "the ranks' gradients of {} still differ when the optimizer gets them, so replay saw no "
    "reduction",
    "reentrant_model": "reentrant checkpointing calls the model inside the backward pass",
    "rounding": "rounding alone may change the gradients by {:.0%}",
    "sharded_in_loss": "the loss uses a parameter that FSDP1 or ZeRO has sharded",
    "shards_changed": "sharded weights changed between two backward passes of the step",
    "too_many_calls": "more than {} calls of the model wait for a backward pass",
    "too_many_objects": "the model refers to too many Python objects to be copied",
    "torchscript": "a TorchScript module cannot be copied",
    "twin_raised": "the unwrapped copy raised {} in {}",
    "twins_differ": "two unwrapped copies differ from each other, so the model reads state that a copy cannot get back",
    "weights_changed": "the weights changed between the forward pass and the backward pass",
    "wrong_backward": "the hand-written backward pass of {} is {:.2%} away from the derivative of its forward pass",
    "autograd_grad": _BUT + "the script also takes gradients with torch.autograd.grad",
    "communication_hook": _BUT + "DDP's communication hook {} may compress the gradients",
    "cudnn_draws": _BUT + "cuDNN draws a recurrent layer's dropout masks from a state of its own",
    "compiled_draws": _BUT + "compiled code draws other random numbers than the unwrapped copy, as for dropout masks",
    "depends_on_split": _BUT + "the model's own code depends on how its weights are split",
    "edited_shards": _BUT + "the script changed the sharded gradients after the backward pass",
    "factor_by_optimizer": _BUT + "each optimizer's gradients are the unwrapped copy's times a factor of their own",
    "forward_changes_weights": _BUT + "the forward pass changes the weights",
    "local_heads": _BUT + "the attribute {} may count only this rank's heads, and the unwrapped copy has all of them",
    "module_hook": _BUT + "the script's hook {} may change the model, and the unwrapped copy runs without hooks",
    "moved_attribute": _BUT + "the attribute {} of a class or a global changed, and a copy cannot get it back",
    "rank_weights": _BUT + "the ranks' gradients may be weighted on purpose: by {}",
    "summed_and_averaged": _BUT
    + "some gradients are summed over ranks and others averaged, as a split by hand may need",
    "tensor_parallel_draws": _BUT
    + "tensor parallel draws other random numbers than the unwrapped copy, as for dropout masks",
    "uneven_steps": _BUT + "the ranks took different numbers of steps, so theirs cannot be paired",
    "changed_between_passes": _BUT_GRADIENT + "it was clipped or edited between two backward passes",
    "cleared_between_passes": _BUT_GRADIENT + "it was cleared between two backward passes",
    "gradient_hook": _BUT_GRADIENT + "the script's hook {} may change it, and the unwrapped copy runs without hooks",
    "master_gradient": _BUT_GRADIENT + "the script may have edited it on its way to the master weights",
    "scaled_once": _BUT_GRADIENT + "one step cannot show whether {} clips it or scales it by a constant",
    "unseen_backward": _BUT_GRADIENT + "it had a gradient from a backward pass that was not replayed",
}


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
    failures = {step.number: failure for step in compared if (failure := _failure(step))}
    agreed = [step for step in compared if step.number not in failures]
    source = _tolerance_source(evidence, compared)
    if first_bad := next((step for step in compared if step.number in failures), None):
        result = replace(failures[first_bad.number], comparison=_comparison(evidence, compared, first_bad, source))
    elif skipped := [(step.number, step.not_checked) for step in steps if step.not_checked]:
        number, reason = skipped[0]
        agreeing = [f"{_steps(compared)} agreed with {_TWIN}"] if compared else []
        why = f"at step {number}, {_explain(reason)}"
        result = not_checked(NAME, why, evidence=agreeing)
    elif steps:
        result = replace(passed(NAME, _summary(steps, source)), comparison=_comparison(evidence, steps, None, source))
    else:
        result = not_checked(NAME, "the test took no step")
    yield replace(
        result,
        detail=sentences(result.detail, *_edit_notes(steps), *_function_notes(agreed)),
        steps=tuple(step.number for step in agreed),
        edits={step.number: what for step in agreed if step.ranks > 1 and (what := _left_to_matches(step))},
        disputes_reference=any(step.not_checked and step.not_checked.code == "wrong_backward" for step in steps),
        gradient_factor=next((step.factor for step in agreed if step.factor != 1), None),
    )
    yield from (replace(failed(NAME, note), kind="warning") for note in _edit_notes(steps))


def _left_to_matches(step: ReplayedStep) -> str | None:
    edits = (f"the edit at {os.path.basename(line)}" for line, _ in step.edits)
    return next(edits, None) or next((f"the backward pass of {name}" for name in step.outside_functions), None)


def _function_notes(steps: Iterable[ReplayedStep]) -> Iterator[str]:
    if names := list(dict.fromkeys(name for step in steps for name in step.outside_functions)):
        yield f"the hand-written backward pass of {name_list(names)} is outside the model, and was not replayed"


def _edit_notes(steps: Iterable[ReplayedStep]) -> Iterator[str]:
    by_line: dict[str, dict[str, None]] = defaultdict(dict)
    for line, name in (edit for step in steps for edit in step.edits):
        by_line[line][name] = None
    for line, names in by_line.items():
        listed = name_list(list(names), 4)
        yield f"{os.path.normpath(line)} edits the gradient of {listed} after the reduction, {_NEEDS_A_REFERENCE}"


def _explain(reason: Reason) -> str:
    return REASONS[reason.code].format(*reason.arguments)


def _worst(errors: Mapping[str, Measured]) -> tuple[str, Measured]:
    return max(errors.items(), key=lambda item: item[1].excess, default=("", Measured(0.0, 0.0)))


def _failure(step: ReplayedStep) -> CheckResult | None:
    (parameter, gradient), (buffer, value) = _worst(step.gradients), _worst(step.buffers)
    # Shards that are clipped by different factors spoil the gradients too, so clipping comes first.
    if step.clipping and step.clipping[0].is_wrong and not step.has_stale_gradient:
        found = Divergence(step=step.number, quantity="clipped_grad_norm")
        fix = "clip after the gradients are reduced, by their norm over all ranks and shards"
        finding = Finding(what="clipping did not use the global norm", stage="clipping", fix=fix)
        return _failed(finding.adding(*step.clipping[1]), found, step.clipping[0])
    if gradient.is_wrong:
        found = Divergence(step=step.number, quantity="gradient", parameter=parameter, module=step.first_wrong.module)
        finding = _wrong_gradient(step, parameter).adding(
            f"at step {step.number} the gradient of {parameter} {_differs(gradient)}",
            which_parameters([name for name, one in step.gradients.items() if one.is_wrong], list(step.gradients)),
            None if step.has_stale_gradient or step.is_unreduced else step.first_wrong.note,
            _factor_note(step),
        )
        return _failed(finding, found, gradient)
    if value.is_wrong:
        found = Divergence(
            step=step.number, quantity="buffers", parameter=buffer, module=buffer.rpartition(".")[0] or None
        )
        what = f"the buffer {buffer} does not have the value that one forward pass gives it"
        fix = "recomputation may update it a second time, so keep its module out of activation checkpointing"
        finding = Finding(what=what, stage="forward", fix=fix).adding(f"it {_differs(value)}")
        return _failed(finding, found, value)
    return None


def _wrong_gradient(step: ReplayedStep, parameter: str) -> Finding:
    if step.has_stale_gradient:
        what = "the last update's gradients were not cleared by zero_grad()"
        return Finding(what=what, stage="backward", module=None, fix="call zero_grad() after each step")
    if step.is_unreduced:
        every = len(step.gradients) > 1 and all(one.is_wrong for one in step.gradients.values())
        what = f"{'the gradients were' if every else f'the gradient of {parameter} was'} not reduced over the ranks"
        return Finding(what=what, stage="reduction", evidence=[UNEQUAL_GRADIENTS], fix=REDUCE_GRADIENTS)
    what = f"the gradient of {parameter} is not the one that its loss gives"
    if step.first_wrong.direction == "forward":
        return Finding(what=what, stage="forward", fix="check how the model is sharded, cast or compiled there")
    return Finding(what=what, stage="backward", fix="check what reduces, recomputes, scales or clears this gradient")


def _differs(measured: Measured) -> str:
    error, tolerance = measured
    amount = f" by {share(error, tolerance)} (tolerance {share(tolerance, error)})" if math.isfinite(error) else ""
    return f"differs from that of {_TWIN}{amount}"


def _failed(finding: Finding, divergence: Divergence, measured: Measured) -> CheckResult:
    divergence.error = measured.error if math.isfinite(measured.error) else None
    divergence.tolerance, divergence.pattern = measured.tolerance, finding.what
    return failed(NAME, finding, divergence)


def _summary(steps: Sequence[ReplayedStep], source: str) -> str:
    closest = max((_worst(step.gradients)[1] for step in steps), key=lambda m: (m.excess, m.tolerance))
    errors = f"error {share(closest.error)} at a tolerance of {share(closest.tolerance)} ({source})"
    notes = [f"{_steps(steps)} agreed with {_TWIN}, with the closest gradient's {errors}"]
    notes += [note for step in steps if (note := _factor_note(step))][:1]
    notes += ["clipping used the global norm"] * any(step.clipping for step in steps)
    notes += ["buffers were updated once"] * any(step.buffers for step in steps)
    return sentences(*notes)


def _factor_note(step: ReplayedStep) -> str | None:
    if step.factor == 1:
        return None
    is_sum = step.ranks > 1 and math.isclose(step.factor, step.ranks, rel_tol=0.01)
    meaning = "their sum over the ranks" if is_sum else "a constant factor"
    return f"the gradients are {times(step.factor)} the unwrapped copies' mean, {meaning}, {_NEEDS_A_REFERENCE}"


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
        return "the rounding of the gradients' sum, since the unwrapped copy's activations were equal bit for bit"
    return f"measured: {NOISE_MARGIN:g} times the effect of perturbing the unwrapped copy's weights in their last bits"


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
