"""The stages of a step, in the order in which they run. The first that differs is the cause of a difference."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchtitan_lite.compare.steps import Side, WrongStep
from torchtitan_lite.core.records import StartingBuffersRecord
from torchtitan_lite.core.text import module_list, name_list, plural, rank_list, times
from torchtitan_lite.evidence.batches import compare_batches, differs_beyond_rounding
from torchtitan_lite.evidence.observed import passes_per_step
from torchtitan_lite.evidence.one_rank import Taped
from torchtitan_lite.evidence.step_tables import unequal_copies
from torchtitan_lite.evidence.training import AVERAGE_PREFIX, TrainedStep
from torchtitan_lite.results.model import Stage

UNEQUAL_GRADIENTS = "the ranks hand different gradients to their optimizers"
REDUCE_GRADIENTS = (
    "all-reduce every gradient before the update. Under DDP, call the wrapper and not its .module, and keep the "
    "last backward pass out of no_sync()"
)


@dataclass(frozen=True)
class Cause:
    what: str | None
    """None where no more is known than the quantity that differs."""
    fix: str | None = None
    evidence: tuple[str, ...] = ()
    is_input: bool = False
    """The two tests were given different things, so both may be sound."""

    def __str__(self) -> str:
        return "; ".join(filter(None, [self.what, self.fix]))


def _other_input(what: str, fix: str) -> Cause:
    return Cause(what, fix, is_input=True)


def start(step: WrongStep) -> Iterator[Cause]:
    if step.number > 1:
        if step.differs_in("starting_weights"):
            yield Cause(None)
        elif step.inputs_may_differ:
            yield from _unreduced_buffers(step)
        return
    if step.differs_in("starting_weights") or step.inputs_may_differ:
        for name in unequal_copies(step.ours.step.tables, "starting_weights"):
            fix = "build the model from one seed on every rank, or broadcast rank 0's weights"
            yield _other_input(f"the ranks began with different weights, as in {name}", fix)
    if step.differs_in("starting_weights"):
        fix = "use one fixed seed before building the model, and initialize it before it is sharded"
        yield _other_input("it starts from other weights than the reference", fix)
    if step.inputs_may_differ:
        yield from _starting_buffers(step.ours, step.theirs)


def _starting_buffers(ours: Side, theirs: Side) -> Iterator[Cause]:
    expected = defaultdict(list)
    for record in (record for records in theirs.job.ranks.values() for record in records.all(StartingBuffersRecord)):
        for buffer in record.buffers:
            expected[buffer.name, buffer.values].append(buffer)
    for rank, records in ours.job.ranks.items():
        for buffer in (buffer for record in records.all(StartingBuffersRecord) for buffer in record.buffers):
            others = expected[buffer.name, buffer.values]
            if others and all(differs_beyond_rounding(buffer, other) for other in others):
                what = f"on rank {rank} the buffer {buffer.name} starts with other values than in the reference"
                yield _other_input(what, "fill it the same way on every rank, also after to_empty() or loading")


def _unreduced_buffers(step: WrongStep) -> Iterator[Cause]:
    """A script may update a buffer before its optimizer steps, or after. A batch norm in training reads none."""
    for ours, theirs in zip(*(_this_step_and_the_last(side) for side in (step.ours, step.theirs)), strict=True):
        apart_in_reference = unequal_copies(theirs.tables, "buffer_values")
        for name in unequal_copies(ours.tables, "buffer_values"):
            if name not in apart_in_reference and name.rpartition(".")[0] not in step.ours.batch_norms:
                what = f"the buffer {name} differs between the ranks by step {ours.number}"
                yield Cause(what, "reduce what updates it over the ranks")


def _this_step_and_the_last(side: Side) -> list[TrainedStep]:
    return side.evidence.training.steps[side.step.number - 2 : side.step.number]


def settings(step: WrongStep) -> Iterator[Cause]:
    ours, theirs = step.ours, step.theirs
    if step.differs_in("lr"):
        own, other = (", ".join(f"{rate:.7g}" for rate in side.step.rates) for side in (ours, theirs))
        yield Cause(f"the learning rate is {own}, and {other} in the reference", "give both the same schedule")
    # Dropout draws from the generator that may pick the next samples too, so it comes before the samples.
    if step.inputs_may_differ and ours.forwards and theirs.forwards:
        if bool(ours.draws) != bool(theirs.draws):
            where = "this test" if ours.draws else "the reference"
            what = f"the forward pass draws random numbers, as dropout does, only in {where}"
            yield _other_input(what, "check model.train() and the dropout rate")
        rates, expected = (sorted(set(side.dropout.values())) for side in (ours, theirs))
        if rates and expected and rates != expected:
            what = f"dropout has the rate {name_list(list(map(str, rates)))}, and {name_list(list(map(str, expected)))}"
            yield _other_input(f"{what} in the reference", "make the rates equal")
    if step.number > 1 or not step.gradients_differ:
        yield from optimizer_settings(ours, theirs)


def optimizer_settings(ours: Side, theirs: Side) -> Iterator[Cause]:
    """The learning rate has a tolerance of its own, and wrappers rename an optimizer, so those two are left out."""
    differences, reference = defaultdict(list), theirs.settings
    for name, own in ours.settings.items():
        for key, expected in reference.get(name, {}).items():
            value: Any = own.get(key, expected)
            are_floats = isinstance(value, float) and isinstance(expected, float)
            is_equal = math.isclose(value, expected, rel_tol=1e-6) if are_floats else value == expected
            if not is_equal and key != "optimizer" and (key != "lr" or set(ours.step.rates) == set(theirs.step.rates)):
                differences[key, str(value), str(expected)].append(name)
    for (key, value, expected), names in differences.items():
        what = f"the optimizer's {key} is {value} for {name_list(names)}, and {expected} in the reference"
        yield Cause(what, "make the settings equal")


def samples(step: WrongStep) -> Iterator[Cause]:
    batch, expected = step.ours.batch, step.theirs.batch
    difference = compare_batches(batch, expected)
    may_differ = step.inputs_may_differ or (
        step.gradients_differ and step.gradient_factor is None and step.ours.loss_ignores_samples
    )
    if not may_differ or batch is None or expected is None or difference == "same":
        return
    if (same := step.ours.job.batches.same_samples) and same.in_order and not step.theirs.job.batches.same_samples:
        fix = "give each rank its own share, as DistributedSampler does"
        yield _other_input(f"{rank_list(same.ranks)} read the same samples", fix)
    if difference == "size":
        rows, expected_rows = batch.samples[0].rows, expected.samples[0].rows
        when, fix = "a step", "keep ranks times batch size times accumulation steps the same"
        if step.number > 1:
            when, fix = "in this step", "look for a short or padded batch"
        elif rows == expected_rows * batch.ranks / expected.ranks:
            factor = rows / expected_rows
            verb = "halve" if factor == 2 else "divide" if factor > 1 else "multiply"
            fix = f"{verb} the batch size for each rank" + ("" if factor == 2 else f" by {max(factor, 1 / factor):g}")
        what = f"{plural(batch.ranks, 'rank')} saw {rows} samples {when}, and the reference {expected_rows}"
        yield _other_input(what, fix)
    elif difference == "samples":
        if step.ours.is_resume:
            fix = "save and restore the position in the data, and the random state that picks the samples"
        elif step.number > 1:
            fix = "the steps before agree, so check how an epoch ends and how the next is shuffled"
        else:
            fix = "pick each step's global batch with one seed on every rank, and then split it"
        yield _other_input("it read other samples than the reference", fix)


def draws(step: WrongStep) -> Iterator[Cause]:
    ours, theirs = step.ours, step.theirs
    if not step.inputs_may_differ or not ours.draws or not theirs.draws or ours.draws == theirs.draws:
        return
    same_layout = [calls for _, calls in ours.draws] == [calls for _, calls in theirs.draws]
    # Some models draw a number and never use it. Then the steps before would not have agreed.
    if step.number > 1 and not same_layout and not ours.dropout:
        return
    is_dropout = ours.dropout and theirs.dropout
    layers = f"dropout ({module_list(list(ours.dropout))})" if is_dropout else "dropout or noise in the forward pass"
    if ours.is_resume and same_layout:
        fix = "save and restore every rank's random state"
    elif same_layout:
        fix = "use the same seed, and draw nothing in between that the reference does not"
    else:
        fix = "its draws depend on how the batch is split, so set dropout to 0 in both tests, or use replay"
    yield _other_input(f"{layers} drew other random numbers than in the reference", fix)


def forward(step: WrongStep) -> Iterator[Cause]:
    batch, expected = step.ours.batch, step.theirs.batch
    if step.inputs_may_differ and (names := step.ours.batch_norms) and batch and expected:
        rows, expected_rows = (side.samples[0].rows // side.samples[0].calls for side in (batch, expected))
        rows *= batch.ranks if isinstance(step.ours.evidence, Taped) else 1  # There it is synchronized.
        if rows != expected_rows:
            what = f"batch norm ({module_list(names)}) averages over {rows} samples"
            what += f", and over {expected_rows} in the reference"
            yield _other_input(what, "use SyncBatchNorm, compare tests with the same number of ranks, or use replay")
    if step.first_wrong.direction == "forward" and step.gradient_factor is None:
        module = step.first_wrong.module
        what = f"the forward pass first differs in module `{module}`" if module else "the forward pass differs"
        yield Cause(what, "compare what this test and the reference compute there")


def loss(step: WrongStep) -> Iterator[Cause]:
    ours, theirs = step.ours.step, step.theirs.step
    if not step.gradients_differ:
        if step.differs_in("loss"):
            what = "only the reported loss differs, and the gradients agree"
            yield Cause(what, "report the mean over the global batch")
    elif (factor := step.gradient_factor) is not None:
        if ours.loss and theirs.loss and math.isclose(ours.loss / theirs.loss - 1, factor - 1, rel_tol=0.01):
            yield _scaled(step, factor, "the loss and every gradient are", "the loss")
    elif step.loss_error is not None and step.loss_error > step.tolerances.of("loss"):
        losses = f"the loss is {ours.loss:.7g}, and {theirs.loss:.7g} in the reference"
        if compare_batches(step.ours.batch, step.theirs.batch) == "same":
            fix = "check the forward pass, and how the loss is averaged"
            yield Cause("the loss differs, although the samples agree", fix, (losses,))
        elif step.differs_in("loss"):
            fix = "check the data and the forward pass"
            yield Cause("the loss differs, although the weights agree", fix, (losses,))


def backward(step: WrongStep) -> Iterator[Cause]:
    """No rank's gradient is recorded before its reduction, so this stage takes what the next two do not explain."""
    if step.gradients_differ and not any(reduction(step)) and not any(_clipped_by_hand(step)):
        if step.loss_error is not None and step.loss_error <= step.tolerances.of("loss"):
            fix = "check how this gradient is computed, reduced over the ranks and cleared"
            if (splits := step.theirs.evidence.training.splits) and splits.parts:
                fix = "check the backward pass of each collective: a split layer's input needs its gradient all-reduced"
            yield Cause(None, fix, ("the loss agrees, which points at the backward pass or what follows it",))
        elif compare_batches(step.ours.batch, step.theirs.batch) == "same":
            yield Cause(None, "check the forward and the backward pass", ("the samples agree",))
        else:
            yield Cause(None)


def reduction(step: WrongStep) -> Iterator[Cause]:
    if (factor := step.gradient_factor) is not None and not any(_clipped_by_hand(step)):
        yield _scaled(step, factor, "every gradient is", "the gradients")
    elif step.gradients_differ and (local := _local_norms(step.ours)) and not _local_norms(step.theirs):
        fix = "clip after the gradients are reduced, and by their global norm"
        yield Cause("each rank clips by a norm of its own", fix, (local,))
    elif step.gradients_differ and (names := unequal_copies(step.ours.step.tables, "gradients")):
        noun, verb = ("gradients", "were") if names[1:] else ("gradient", "was")
        what = f"the {noun} of {name_list(names)} {verb} not reduced over the ranks"
        yield Cause(what, REDUCE_GRADIENTS, (UNEQUAL_GRADIENTS,))


def _scaled(step: WrongStep, factor: float, subject: str, scaled: str) -> Cause:
    size = f"{factor:.2f} times" if abs(factor - 1) >= 0.01 and abs(factor) >= 0.1 else times(factor)
    what, manifest = f"{subject} {size} the reference's", step.ours.evidence.manifest
    passes, expected = (max(map(passes_per_step, side.job.ranks.values())) for side in (step.ours, step.theirs))
    ratio = passes / expected if manifest.adapter == "script" and passes and expected else 1
    # On fewer ranks a script may accumulate more batches, so two slips can give one factor.
    slips = [
        (divisor ** (1 if is_sum else -1), f"{'not divided' if is_sum else 'divided twice'} by {name}")
        for name, divisor in manifest.divisors.items()
        for is_sum in (True, False)
    ]
    found = [text for value, text in slips if value != 1 and math.isclose(factor, value, rel_tol=0.01)][:1]
    seen: tuple[str, ...] = ()
    for value, slip in [(ratio, "not divided"), (1 / ratio, "divided twice")] if ratio != 1 else ():
        if math.isclose(factor, value, rel_tol=0.01):
            other = [text.removeprefix(f"{slip} by the number ") for text in found]
            found = [f"{slip} by the number of accumulated batches", *other]
            seen = (f"the batches that a rank accumulates in a step: {passes} here, and {expected} in the reference",)
    if not found:
        return Cause(what, f"look for a constant or a count that multiplies or divides {scaled}")
    numbers = "each of those numbers" if found[1:] else "that number"
    return Cause(f"{what}, as if {' or '.join(found)}", f"make sure to divide {scaled} by {numbers} exactly once", seen)


def clipping(step: WrongStep) -> Iterator[Cause]:
    yield from _clipped_by_hand(step)
    if not step.differs_in("clipped_grad_norm"):
        return
    sides = (step.ours, step.theirs)
    own, other = (f"{side.step.clipped_grad_norm:.6g}" for side in sides)
    seen = ("the gradients agree before clipping", f"after it their norm is {own}, and {other} in the reference")
    limit, expected = (next((f"{clip.limit:g}" for clip in side.clips.values()), None) for side in sides)
    if local := _local_norms(step.ours):
        fix = "add up the squared norms over the ranks before clipping"
        yield Cause("each rank clips by a norm of its own", fix, (local, *seen))
    elif limit is None or expected is None:
        what = f"only {'this test' if limit else 'the reference'} calls one of torch's clipping functions"
        yield Cause(what, "clip in both, or in neither", seen)
    elif limit != expected:
        yield Cause(f"it clips to {limit}, and the reference to {expected}", "make the limits equal", seen)
    else:
        yield Cause("the gradients are clipped differently", "clip once, by the global norm of all gradients", seen)


def _clipped_by_hand(step: WrongStep) -> Iterator[Cause]:
    """Such gradients are recorded after their clipping, which leaves the reference's norm the same in many steps."""
    ours, theirs = step.ours.step, step.theirs.step
    limit = theirs.clipped_grad_norm
    same = (math.isclose(other.clipped_grad_norm, limit, rel_tol=1e-5) for other in step.theirs.evidence.training.steps)
    if not step.gradients_differ or step.ours.clips or len(ours.tables.records) < 2 or not limit or sum(same) < 2:
        return
    rows = ours.tables.rows("gradients")
    norms = [np.linalg.norm(rows.values[rows.ranks == rank, 0]) for rank in ours.tables.records]
    if max(norms) <= limit * 1.001 and not math.isclose(ours.grad_norm, limit, rel_tol=1e-5):
        seen = f"the reference's gradients are clipped to a norm of {limit:.6g}, and these have {ours.grad_norm:.6g}"
        yield Cause(
            "it looks as if each rank clips its own part", "clip by the global norm, after the reduction", (seen,)
        )


def _local_norms(side: Side) -> str | None:
    norms = {rank: clip.norm for rank, clip in side.clips.items() if clip.norm is not None}
    low, high = (pick(norms, key=norms.__getitem__, default=0) for pick in (min, max))
    if not norms or math.isclose(norms[low], norms[high], rel_tol=1e-3):
        return None
    return f"rank {low} clipped by a norm of {norms[low]:.5g}, and rank {high} by {norms[high]:.5g}"


def update(step: WrongStep) -> Iterator[Cause]:
    if not step.differs_in("weights", "update", "optimizer_state"):
        return
    ours, theirs = ({own["optimizer"] for own in side.settings.values()} for side in (step.ours, step.theirs))
    if ours and theirs and ours != theirs:
        what = f"the optimizer is {name_list(sorted(ours))}, and {name_list(sorted(theirs))} in the reference"
        yield Cause(what, "use the same optimizer in both")
    elif step.ours.evidence.training.unknown_gradients:
        fix = "check how the optimizer reduces the gradients and gathers the weights"
        yield Cause(None, fix, ("the optimizer communicates with other ranks in its step",))
    elif ours and theirs:
        fix = (
            "save and load the optimizer's state"
            if step.ours.is_resume
            else "check what else changes the weights or that state"
        )
        seen = "the gradients, the learning rate and the settings agree"
        yield Cause("the update differs, which points at the optimizer's state", fix, (seen,))
    else:
        yield Cause(None)


def state(step: WrongStep) -> Iterator[Cause]:
    if not (name := next((one.parameter for one in step.too_large if one.quantity == "buffers"), None)):
        yield Cause(None)
        return
    noun = "the moving average" if AVERAGE_PREFIX.match(name) else f"the buffer {name}"
    if step.ours.is_resume:
        yield Cause(f"{noun} was not restored", "save and load it with the checkpoint", ("the parameters agree",))
    else:
        yield Cause(f"{noun} differs, although the parameters agree", "check how often it is updated, and from what")


STAGES: dict[Stage, Callable[[WrongStep], Iterator[Cause]]] = {
    "start": start,
    "settings": settings,
    "samples": samples,
    "draws": draws,
    "forward": forward,
    "loss": loss,
    "backward": backward,
    "reduction": reduction,
    "clipping": clipping,
    "update": update,
    "state": state,
}


def causes(step: WrongStep) -> list[tuple[Stage, Cause]]:
    """Those of every stage that differs, in order. There is always one."""
    return [(stage, cause) for stage, find in STAGES.items() for cause in find(step)]
