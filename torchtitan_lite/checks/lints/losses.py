"""Lints about what the loss is given."""

from collections.abc import Iterator
from contextlib import suppress

from torchtitan_lite.checks.base import CheckResult, found, lint
from torchtitan_lite.checks.lints.leaks import influences, is_perturbed, perturbed_job
from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.core.records import LossInputsRecord
from torchtitan_lite.evidence.load import Evidence

_FUNCTIONS = {
    "LogSoftmax": "cross_entropy or log_softmax",
    "Softmax": "another softmax",
    "NllLoss": "nll_loss",
    "NllLoss2D": "nll_loss",
    "BinaryCrossEntropyWithLogits": "binary_cross_entropy_with_logits",
}
_SHIFTS = {-1: "the token before it", 0: "its own input token", 2: "the token after the next", 3: "three tokens ahead"}


def _losses(evidence: Evidence) -> list[LossInputsRecord]:
    """The job that is perturbed also shows the losses that a compiled graph or a frozen embedding hides."""
    jobs = list(evidence.trained_jobs)
    with suppress(MissingEvidence):
        jobs += [perturbed_job(evidence)] if is_perturbed(evidence) else []
    return [record for job in jobs for records in job.ranks.values() for record in records.all(LossInputsRecord)]


@lint(fails=True)
def wrong_targets(evidence: Evidence) -> Iterator[CheckResult]:
    shifts = {shift for record in _losses(evidence) for shift in record.shifts}
    # Beside the next token, a model may predict later ones too.
    if not shifts or 1 in shifts:
        return
    shift = min(shifts)
    what = f"the target of each output is {_SHIFTS[shift]}, and not the next token"
    if shift > 1:
        fix = "the labels are shifted twice, so give them unshifted to a model that shifts them itself"
        yield found(what, fix, 1, site="backward", only_warns=len(shifts) > 1)
    else:
        fix = "shift the labels one position to the left"
        yield found(what, fix, 1, site="backward", only_warns=shift == 0 and not _is_causal(evidence))


def _is_causal(evidence: Evidence) -> bool:
    """An autoencoder rightly predicts its own input, but it reads in both directions."""
    with suppress(MissingEvidence):
        records = [one for one in influences(evidence) if one.shift == 0] if is_perturbed(evidence) else []
        reads_later = any(leak.rule == "future_leak" for record in records for leak in record.leaks)
        return not reads_later and any(one.reads_earlier_tokens and "future_leak" in one.rules for one in records)
    return False


@lint(fails=True)
def double_softmax(evidence: Evidence) -> Iterator[CheckResult]:
    pairs = {pair for record in _losses(evidence) for pair in record.given_probabilities}
    for producer, consumer in sorted(pairs, key=lambda pair: (pair[1] == "Softmax", pair)):
        expected = "the result of log_softmax" if consumer.startswith("NllLoss") else "logits"
        what = f"the probabilities from a {producer.lower()} go into {_FUNCTIONS[consumer]}"
        # With nll_loss they give the expected error, which is a loss in its own right.
        yield found(
            what, f"give it {expected}", 1, site="backward", only_warns=consumer == "Softmax" or expected != "logits"
        )


@lint(fails=True)
def broadcast_loss(evidence: Evidence) -> Iterator[CheckResult]:
    for one in (one for record in _losses(evidence) for one in record.broadcasts):
        what = f"the loss broadcasts outputs of shape {list(one.outputs)} to {list(one.pairs)}"
        what += ", so each meets every sample's target"
        yield found(
            what,
            "give the outputs and the targets one shape",
            1,
            site="backward",
            only_warns=not one.operator.endswith("Loss"),
        )
