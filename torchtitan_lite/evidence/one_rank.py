"""A script's one-rank reference: the jobs that may train the same as its ranks, and their evidence.

The ranks run again and write a tape. Each feed is a guess at the arguments with which one rank, fed from that tape,
gets the same global batch. The comparison proves a guess, or moves on to the next.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Literal

from torchtitan_lite.core.controls import Repeat
from torchtitan_lite.core.records import Option, OptionsRecord
from torchtitan_lite.core.text import words
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.evidence.observed import passes_per_step

Purpose = Literal["one_rank", "microbatches", "accumulated"]
"""The ranks' batches joined; the microbatches joined too; or each rank's batch as a microbatch of its own."""

FLOAT64 = "float64"
_MOST_BATCH_OPTIONS = 2
_BATCH = {"batch", "batchsize", "bs", "bsz", "mbs", "envs"}
_NOT_FOR_TRAINING = {"eval", "val", "valid", "validation", "test", "sample", "log", "max", "limit"}
_GLOBAL = {"global", "total"}
_ACCUMULATION = {"accum", "accumulation", "accumulate", "acc", "gas"}
_RANKS = {"devices", "gpus", "ngpu", "ngpus", "nproc", "nprocs", "processes", "world"}
_LAYOUT = {"tp", "pp", "cp", "ep", "sp", "dp", "parallel"}


@dataclass(frozen=True)
class Feed:
    args: tuple[str, ...]
    """They follow the test's `reference_args`."""
    joins: bool = False
    """The script's own options do not give it the global batch, so the tape joins the ranks' batches."""


def feeds(test: Evidence, purpose: Purpose) -> dict[str, Feed]:
    """By name, the likeliest first. They follow from the test's own records alone."""
    script = _Script(test)
    found = {"one_rank": script.joined, "microbatches": script.in_one_pass, "accumulated": script.in_turn}[purpose]()
    named = {f"{purpose}{number if number > 1 else ''}": one for number, one in enumerate(dict.fromkeys(found), 1)}
    return dict(sorted(named.items(), key=lambda item: test.manifest.first_feeds.get(item[0]) != item[1].joins))


def feed_named(test: Evidence, name: str) -> Feed:
    return feeds(test, name.rstrip("0123456789"))[name]  # type: ignore[arg-type]


class _Script:
    def __init__(self, test: Evidence) -> None:
        job, self._given = test.jobs[0], test.manifest.reference_args or []
        self._ranks, self._passes = len(job.ranks), max(map(passes_per_step, job.ranks.values()))
        batch = job.batches.batch(1)
        self._readers = batch.ranks if batch else len(job.batches.grid.data_parallel[0])
        self._rows = batch.samples[0].rows // batch.samples[0].calls if batch else 0
        parsed = {option.flag: option for record in job.ranks[0].written(OptionsRecord) for option in record.options}
        by_hand = {arg.partition("=")[0] for arg in self._given}
        self._counts = {
            flag: (option, option.value)
            for flag, option in parsed.items()
            if type(option.value) is int and option.value > 0 and option.form != "switch" and flag not in by_hand
        }

    def _named(self, names: set[str], but: set[str] = _NOT_FOR_TRAINING) -> list[tuple[Option, int]]:
        return [found for flag, found in self._counts.items() if words(flag) & names and not words(flag) & but]

    @property
    def _layout(self) -> tuple[str, ...]:
        """Options that ask for several ranks. With `reference_args`, the user has seen to them."""
        ranks = [option for option, value in self._named(_RANKS) if value == self._ranks > 1]
        degrees = [option for option, value in self._named(_LAYOUT) if value > 1 and self._ranks % value == 0]
        return () if self._given else _arguments((option, 1) for option in ranks + degrees)

    @property
    def _batch_sizes(self) -> list[tuple[Option, int]]:
        found = self._named(_BATCH, _NOT_FOR_TRAINING | _GLOBAL | _ACCUMULATION)
        return sorted(found, key=lambda one: (one[1] != self._rows, self._rows % one[1] != 0))[:_MOST_BATCH_OPTIONS]

    @property
    def _accumulations(self) -> list[tuple[Option, int]]:
        return [one for one in self._named(_ACCUMULATION) if one[1] in (self._passes, self._passes * self._readers)][:1]

    def _feed(self, *settings: tuple[Option, int]) -> Feed:
        return Feed(self._layout + _arguments(settings))

    def joined(self) -> Iterator[Feed]:
        sizes = self._batch_sizes if self._readers > 1 else []
        is_global = sizes and sizes[0][1] in (self._rows * self._readers, self._rows * self._readers * self._passes)
        if self._given or is_global:
            yield self._feed()
        yield from (self._feed((option, size * self._readers)) for option, size in sizes)
        yield self._feed()
        # Ranks that split positions read other inputs, and yet share their samples.
        replicas = self._ranks // math.prod(value for _, value in self._named(_LAYOUT - {"dp"}))
        yield from (self._feed((option, size * replicas)) for option, size in sizes[:1] if replicas > 1)
        if self._layout:
            yield Feed(())
        if self._readers > 1:
            yield Feed(self._layout, joins=True)

    def in_one_pass(self) -> Iterator[Feed]:
        if self._passes < 2:
            return
        once = [(option, 1) for option, _ in self._accumulations]
        if once or self._named(_GLOBAL):
            for option, size in self._batch_sizes[:1]:
                yield self._feed(*once, (option, size * self._readers * self._passes))
        if once:
            yield self._feed(*once)

    def in_turn(self) -> Iterator[Feed]:
        yield from (self._feed((option, passes * self._readers)) for option, passes in self._accumulations)


def _arguments(settings: Iterable[tuple[Option, int]]) -> tuple[str, ...]:
    forms = (
        [f"{option.flag}={value}"] if option.form == "assignment" else [option.flag, str(value)]
        for option, value in settings
    )
    return tuple(arg for form in forms for arg in form)


@dataclass(frozen=True, kw_only=True)
class Taped(Evidence):
    """The job that wrote the tape, or one that was fed from it. It is judged under its test's manifest."""

    test: Evidence
    feed: str
    """Empty for the job that wrote the tape."""

    @staticmethod
    def of(test: Evidence, feed: str = "", in_float64: bool = False) -> "Taped":
        """Raises `MissingEvidence` with a reason that follows "its repeat"."""
        precision = [FLOAT64] if in_float64 else []
        found = test.repeated("taped", *precision)
        if feed:
            found = test.repeated("taped", *precision, feed)
        values = {field.name: getattr(found, field.name) for field in fields(Evidence)}
        # Many scripts use mixed precision only where they shard.
        changes = {
            "repeat_of": found.manifest.repeat_of,
            "hidden_precisions": [test.training.precision] * (not precision),
        }
        return Taped(**{**values, "manifest": test.manifest.model_copy(update=changes)}, test=test, feed=feed)

    def repeated(self, kind: Repeat, *variant: str) -> Evidence:
        assert kind == FLOAT64
        return Taped.of(self.test, self.feed, in_float64=True)
