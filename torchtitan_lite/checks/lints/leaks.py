"""Lints from the perturbation experiment: inputs that influence outputs which must not depend on them."""

from collections.abc import Iterator

from torchtitan_lite.checks.base import CheckResult, NotApplicable, found, lint
from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.core.records import InfluenceRecord, LeakRule, UninitializedRecord
from torchtitan_lite.core.text import name_list, see
from torchtitan_lite.evidence.load import Evidence, JobEvidence

_HOW_FOUND = "a separate job took the gradient of single outputs, and it is not zero for inputs that they must not see"


def is_perturbed(evidence: Evidence) -> bool:
    """The experiment costs one more job, so a script gets it together with replay."""
    manifest = evidence.manifest
    return manifest.replay_steps > 0 and manifest.adapter == "script" and "perturbation" in manifest.repeats


def perturbed_job(evidence: Evidence) -> JobEvidence:
    try:
        return evidence.repeated("perturbation").jobs[0]
    except MissingEvidence as missing:
        missing.args = (f"the job that looks for leaks {missing}",)
        raise


def influences(evidence: Evidence) -> list[InfluenceRecord]:
    job = perturbed_job(evidence)
    records = job.ranks[0].all(InfluenceRecord) if 0 in job.ranks else []
    if len(records) < 2:
        why = "has fewer than two backward passes" if job.outcome.finished else "did not finish"
        raise MissingEvidence(f"the job that looks for leaks {why} {see(evidence.manifest.repeats['perturbation'])}")
    if any(record.is_control and record.has_gradient for record in records):
        raise MissingEvidence("the model adds gradients of its own in the backward pass")
    return records


def _leak(evidence: Evidence, rule: LeakRule, what: str, fix: str, can_be_sound: bool = False) -> Iterator[CheckResult]:
    # The same experiment shows whether a model that predicts its own input is causal.
    records = [one for one in influences(evidence) if rule != "future_leak" or one.shift == 1]
    if not any(rule in record.rules for record in records):
        raise NotApplicable
    if leaks := [leak for record in records for leak in record.leaks if leak.rule == rule]:
        named = [record for record in records if rule in record.modules]
        record = next((one for one in named if one.is_trace), named[0] if named else None)
        module = record.modules[rule] if record else None
        where = f", {'first ' if record.is_trace else ''}in module `{module}`" if record else ""
        is_sound = can_be_sound or not any(leak.is_declared for leak in leaks)
        yield found(what + where, fix, 1, is_sound, module=module, stage="forward", evidence=[_HOW_FOUND])


@lint(fails=True, experiment=is_perturbed)
def future_leak(evidence: Evidence) -> Iterator[CheckResult]:
    what = "an output that predicts the next token depends on later tokens"
    yield from _leak(evidence, "future_leak", what, "check the causal mask, and anything else that mixes positions")


@lint(fails=True, experiment=is_perturbed)
def document_leak(evidence: Evidence) -> Iterator[CheckResult]:
    what = "the outputs of a packed document depend on another document's tokens"
    yield from _leak(evidence, "document_leak", what, "mask attention at the documents' boundaries")


@lint(fails=True, experiment=is_perturbed)
def padding_leak(evidence: Evidence) -> Iterator[CheckResult]:
    what = "outputs that reach the loss depend on the padding"
    yield from _leak(evidence, "padding_leak", what, "apply the padding mask in attention and in pooling")
    if any(record.padding_reaches_loss for record in influences(evidence)):
        fix = "leave them out, as ignore_index or a mask does"
        yield found("the outputs at padded positions count in the loss", fix, 1, only_warns=True, site="backward")


@lint(fails=True, experiment=is_perturbed)
def sample_leak(evidence: Evidence) -> Iterator[CheckResult]:
    what = "one sample's outputs depend on other samples of the batch"
    yield from _leak(evidence, "sample_leak", what, "look for a wrong view, transpose or softmax axis")


@lint(fails=True, experiment=is_perturbed)
def uninitialized_weights(evidence: Evidence) -> Iterator[CheckResult]:
    job = perturbed_job(evidence)
    for record in (record for records in job.ranks.values() for record in records.all(UninitializedRecord)):
        verb = "were" if record.names[1:] else "was"
        detail = f"{name_list(record.names)} {verb} never loaded or initialized, so the model reads leftover memory"
        yield found(detail, "after to_empty() or torch.empty(), fill every parameter and buffer", 1, site="forward")
    if not job.steps:
        raise MissingEvidence(
            f"the job that looks for leaks took no step {see(evidence.manifest.repeats['perturbation'])}"
        )
