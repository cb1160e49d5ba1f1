"""`matches` and `microbatches` for a script with `reference = true`: it trains the same, however its batch is split."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from torchtitan_lite.checks.base import REGISTRY, CheckResult, NotApplicable, check, failed, found, lint, not_checked
from torchtitan_lite.checks.matches import decide, in_float64, with_comparison
from torchtitan_lite.compare.comparer import Compared, compare
from torchtitan_lite.compare.schedules import compare_schedules, unsharded_epoch
from torchtitan_lite.compare.splits import Meaning, explain, other_inputs
from torchtitan_lite.compare.steps import Side
from torchtitan_lite.compare.tolerances import tolerances_for
from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.core.manifest import ReferenceLink
from torchtitan_lite.core.text import sentences, share
from torchtitan_lite.evidence.load import Evidence, NotRepeated
from torchtitan_lite.evidence.one_rank import Feed, Purpose, Taped, feeds
from torchtitan_lite.results.model import Finding, Place

Name = Literal["matches", "microbatches"]

_LABELS: dict[Purpose, str] = {
    "one_rank": "one rank",
    "microbatches": "one rank without accumulation",
    "accumulated": "one rank that accumulates the ranks' batches",
}
_REFERENCE_ARGS = "let the script train on one rank too, if need be with reference_args (--reference-args)"


def _is_taped(test: Evidence) -> bool:
    return test.manifest.reference_args is not None and bool(test.training.steps) and not test.manifest.fake_world


@check("matches", applies=lambda test: _is_taped(test) and len(test.jobs[0].ranks) > 1, required=True)
def matches_one_rank(test: Evidence) -> Iterator[CheckResult]:
    outcome = _Outcome.of(test, "matches", "one_rank")
    results = list(outcome.results())
    if outcome.meaning and outcome.meaning.kind == "local" and feeds(test, "accumulated"):
        # One rank can compute a local loss too, if it takes the ranks' batches in turn.
        try:
            in_turn = _Outcome.of(test, "matches", "accumulated")
            if in_turn.result.passed:  # A fault there may be one of accumulation, which the test does not use.
                results = list(in_turn.results())
            waits_for = in_turn.result.waits_for
        except MissingEvidence as missing:
            waits_for = missing.folders if isinstance(missing, NotRepeated) else ()
        results[0] = replace(results[0], waits_for=(*outcome.result.waits_for, *waits_for))
    yield from _with_schedule(outcome, results[0])
    yield from results[1:]


@check(applies=lambda test: _is_taped(test) and bool(feeds(test, "microbatches")))
def microbatches(test: Evidence) -> Iterator[CheckResult]:
    """Its schedule is not compared, since a script may count microbatches on purpose."""
    outcome = _Outcome.of(test, "microbatches", "microbatches")
    yield next(outcome.results())


@lint(in_every_test=False)
def split_dependent(test: Evidence) -> Iterator[CheckResult]:
    has_ranks = len(test.jobs[0].ranks) > 1
    if not _is_taped(test) or not (has_ranks or feeds(test, "microbatches")):
        raise NotApplicable
    outcome = (
        _Outcome.of(test, "matches", "one_rank") if has_ranks else _Outcome.of(test, "microbatches", "microbatches")
    )
    if outcome.meaning and outcome.meaning.kind == "local" and outcome.decisive.divergence:
        yield found(
            str(outcome.meaning.cause),
            "compute it over the global batch, unless that is meant, as for in-batch negatives or a balancing term",
            outcome.decisive.divergence.step,
            evidence=["so the model trains differently on another number of ranks or microbatches"],
            place=_place(outcome.meaning),
        )


def _place(meaning: Meaning) -> Place | None:
    return Place.parse(meaning.place, "computes the loss") if meaning.place else None


@dataclass(frozen=True)
class _Pair:
    ranks: Taped
    fed: Taped
    feed: Feed
    link: ReferenceLink
    other_inputs: str | None
    """How the inputs of the first step differ."""


def _best_pair(test: Evidence, name: Name, purpose: Purpose) -> tuple[_Pair, tuple[str, ...]]:
    """The first feed that gives one rank the same inputs, or else the nearest. With it, the folders yet to run."""
    try:
        ranks = Taped.of(test)
    except MissingEvidence as missing:
        raise NotRepeated(f"its repeat without dropout {missing}", *getattr(missing, "folders", ())) from None
    pairs, problems = [], []
    folders: list[str] = []
    for variant, feed in feeds(test, purpose).items():
        try:
            fed = Taped.of(test, variant)
        except MissingEvidence as missing:
            problems.append(f"its job on one rank {missing}")
            folders += missing.folders if isinstance(missing, NotRepeated) else ()
            if isinstance(missing, NotRepeated) and missing.is_pending:
                break
            continue
        if len(fed.jobs[0].ranks) > 1:
            raise MissingEvidence("the script chooses its own number of workers", "make it one with reference_args")
        link = ReferenceLink(check=name, label=_LABELS[purpose], folder=fed.folder.relative_to(fed.out).as_posix())
        why = other_inputs(*(Side(side, side.training.steps[0]) for side in (ranks, fed)))
        pairs.append(pair := _Pair(ranks, fed, feed, link, why))
        if not why or 1 in compare(ranks, fed, tolerances_for(ranks, fed), link.label).agreeing_steps:
            return replace(pair, other_inputs=None), ()
    if not pairs:
        raise NotRepeated(problems[0], *folders, fix=_REFERENCE_ARGS)
    return min(pairs, key=_size_gap), tuple(folders)


def compared_jobs(test: Evidence) -> tuple[Evidence, Evidence]:
    """The ranks' job without dropout, and the one-rank job that had the same inputs."""
    pair, waits_for = _best_pair(test, "matches", "one_rank")
    if pair.other_inputs:
        raise NotRepeated(pair.other_inputs, *waits_for)
    return pair.ranks, pair.fed


def _size_gap(pair: _Pair) -> int:
    ours, theirs = (side.jobs[0].batches.batch(1) for side in (pair.ranks, pair.fed))
    return abs(ours.samples[0].rows - theirs.samples[0].rows) if ours and theirs else 0


@dataclass(frozen=True)
class _Outcome:
    pair: _Pair
    own: Compared
    decisive: Compared
    result: CheckResult
    meaning: Meaning | None
    """What a difference means. None where there is none."""

    @staticmethod
    def of(test: Evidence, name: Name, purpose: Purpose) -> "_Outcome":
        if purpose not in test.shared:
            test.shared[purpose] = _Outcome._compared(test, name, purpose)
        return test.shared[purpose]

    @staticmethod
    def _compared(test: Evidence, name: Name, purpose: Purpose) -> "_Outcome":
        pair, waits_for = _best_pair(test, name, purpose)
        if pair.ranks.jobs[0].batches.same_samples and not test.jobs[0].batches.same_samples:
            raise MissingEvidence(
                "the ranks' inputs differ only by random draws, which the comparison would make equal"
            )
        if not any(step.grad_norm for step in pair.ranks.training.steps) and not test.training.unknown_gradients:
            raise MissingEvidence("every gradient is zero without dropout")
        # A loss scaler skips other batches on another layout. In float64 it skips none.
        if pair.other_inputs and test.training.precision != "float16":
            raise NotRepeated(
                f"it cannot be compared with {pair.link.label}: {pair.other_inputs}", *waits_for, fix=_REFERENCE_ARGS
            )
        own, decisive, result = decide(pair.ranks, pair.fed, pair.link)
        meaning, is_exact = None, decisive.tolerances.precision == "float64"
        if decisive.divergence and not result.passed and (step := decisive.wrong_step):
            if not is_exact and step.gradient_factor is None:
                try:
                    wide = in_float64(own, pair.ranks, pair.fed)
                    if wide.wrong_step and wide.wrong_step.number <= step.number:
                        step, is_exact = wide.wrong_step, True
                except MissingEvidence as missing:
                    waits_for += missing.folders if isinstance(missing, NotRepeated) else ()
            meaning = explain(step, pair.feed.joins, is_exact)
            if meaning.kind == "local" and _ranks_differ(test):
                meaning = Meaning("unknown", "its ranks compute with different weights")
        elif decisive.divergence and not result.passed:
            meaning = Meaning("unknown", decisive.divergence.pattern)
        return _Outcome(pair, own, decisive, replace(result, waits_for=result.waits_for + waits_for), meaning)

    def results(self) -> Iterator[CheckResult]:
        """That of the comparison, then that of the loss."""
        result, meaning, link = self.result, self.meaning, self.pair.link
        if meaning and meaning.kind != "fault":
            why = not_checked(link.check, f"it cannot be compared with {link.label}: {meaning.cause}", fix=meaning.fix)
            why = replace(why, steps=self.decisive.agreeing_steps, is_allowed=meaning.kind == "local")
            divergence = self.decisive.divergence if meaning.kind == "suspect" else None
            yield replace(why, divergence=divergence, waits_for=result.waits_for)
            return
        first = self.decisive.divergence
        if meaning and meaning.cause and first and (result.passed is False or meaning.is_proved):
            size = f" by about {share(first.error)}" if first.error else ""
            seen = f"at step {first.step} the gradients differ from the reference ({link.label}){size}"
            finding = Finding(what=meaning.cause, fix=meaning.fix, place=_place(meaning), module=None)
            divergence = first.model_copy(update={"pattern": meaning.cause, "stage": meaning.stage})
            wrong = failed(link.check, finding.adding(meaning.evidence, seen, _how(self.pair)), divergence)
            result = replace(wrong, waits_for=result.waits_for)
        elif result.passed is False:
            finding = result.as_finding.adding(_how(self.pair))
            if link.check == "microbatches":  # The test has two references, and its findings may stand side by side.
                finding.what = finding.what.replace("times the reference's", "times as large as without accumulation")
            wrong = failed(link.check, finding, result.divergence)
            result = replace(wrong, waits_for=result.waits_for)
        elif result.passed:
            result = replace(result, detail=sentences(result.detail, _how(self.pair)))
        for one in with_comparison(result, self.own, self.decisive, link):
            if one.comparison:
                one.comparison.own_steps = [step.as_result() for step in self.pair.ranks.training.steps]
            yield one


def _ranks_differ(test: Evidence) -> bool:
    """Such ranks give each sample another loss than one rank does, just as a local loss would."""
    checks = (one for one in REGISTRY if one.name in ("master_weights", "lint:unshared_state") and one.applies(test))
    return any(result.passed is False and result.decides for one in checks for result in one.run(test))


def _how(pair: _Pair) -> str:
    if pair.feed.joins:
        return (
            "the reference is the script on one rank, given the ranks' batches joined, so its schedule was not compared"
        )
    args = [*(pair.ranks.manifest.reference_args or ()), *pair.feed.args]
    given = shlex.join(args) or "the same arguments"
    return f"the reference is the script on one rank, which got the same samples and ran with {given}"


def _with_schedule(outcome: _Outcome, result: CheckResult) -> Iterator[CheckResult]:
    """The rates are comparable whenever the script's own options give one rank the same global batch."""
    pair, first = outcome.pair, outcome.decisive.divergence
    if pair.feed.joins or (pair.other_inputs and not result.passed):
        yield result
        return
    ranks, fed = outcome.decisive.evidence, outcome.decisive.reference
    # Once the samples are out of step, as after an epoch that ends elsewhere, so may be the schedule.
    steps = first.step - 1 if first and first.stage == "samples" else len(ranks.training.steps)
    schedules = compare_schedules(ranks, fed, steps, outcome.own.tolerances.of("lr"))
    rate = schedules.divergence
    if rate and schedules.finding and (not result.divergence or rate.step < result.divergence.step):
        wrong = failed("matches", schedules.finding, rate, site="update")
        result = replace(wrong, comparison=result.comparison, waits_for=result.waits_for)
    yield result
    for text in filter(None, [schedules.convention, unsharded_epoch(ranks, fed)]):
        yield replace(failed("", text), kind="warning")
