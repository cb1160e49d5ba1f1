"""Lints about the samples and the random numbers that ranks read."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from torchtitan_lite.checks.base import CheckResult, found, lint, passed
from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.core.records import EpochRecord, LoaderDrawRecord, ModesRecord, SeedRecord, WorkerRowsRecord
from torchtitan_lite.core.text import rank_list
from torchtitan_lite.evidence.batches import JobBatches, find_overlap
from torchtitan_lite.evidence.layout import found_splits
from torchtitan_lite.evidence.load import NO_CALLS, Evidence, JobEvidence
from torchtitan_lite.evidence.records import RankRecords

# An input that is new in this many steps, and always equal on the ranks, is taken to be random.
_MIN_RANDOM_STEPS = 3


@lint(fails=True)
def same_data(evidence: Evidence) -> Iterator[CheckResult]:
    for job in evidence.trained_jobs:
        if not job.batches.reading_groups and len(job.ranks) > 1:
            raise MissingEvidence(NO_CALLS)
        if same := job.batches.same_samples:
            step = job.step_in_test(same.step)
            when = "in every step" if same.in_order else f"by step {step}, each in its own order"
            detail = f"data-parallel {rank_list(same.ranks)} read the same samples {when}"
            fix = "give each rank its own share, as DistributedSampler does"
            is_sound = _are_independent(evidence, job) or _look_like_copies(evidence)
            yield found(detail, fix, step, only_warns=is_sound, site="batch", ranks=same.ranks)
    if all(len(group) == 1 for job in evidence.trained_jobs for group in job.batches.reading_groups):
        yield passed("", "no two ranks are data-parallel")


def _look_like_copies(evidence: Evidence) -> bool:
    """Shards that start equal make tensor-parallel ranks, which share their samples, look data-parallel."""
    splits = found_splits(evidence)
    return bool(splits and splits.equal_shards)


def _are_independent(evidence: Evidence, job: JobEvidence) -> bool:
    return evidence.manifest.replicas is False and not job.batches.grid.wrapper_reductions


@lint()
def repeated_data(evidence: Evidence) -> Iterator[CheckResult]:
    for job in evidence.trained_jobs:
        job.require_calls()
        for records in job.ranks.values():
            first_steps: dict[tuple[int, int], int] = {}
            for epoch in records.all(EpochRecord):
                first = first_steps.setdefault((epoch.dataset, epoch.order), epoch.step)
                if not epoch.is_sequential and first < epoch.step <= len(job.steps):
                    step = job.step_in_test(epoch.step)
                    detail = f"step {step} repeats step {job.step_in_test(first)}"
                    detail += f": {epoch.sampler} gave two epochs the same order"
                    fix = (
                        "call sampler.set_epoch(epoch) before each epoch"
                        if epoch.is_distributed
                        else "seed its generator only once"
                    )
                    yield found(detail, fix, step, site="batch")
        for rank in (rank for group in job.batches.reading_groups for rank in group):
            is_in_order = any(epoch.is_sequential for epoch in job.ranks[rank].all(EpochRecord))
            if not is_in_order and (period := job.batches.period(rank)):
                step = job.step_in_test(period + 1)
                detail = (
                    f"step {step} repeats step {job.step_in_test(1)}: every epoch has the same batches in one order"
                )
                yield found(detail, "shuffle each epoch with a seed of its own", step, site="batch")


@lint(fails=True)
def duplicate_samples(evidence: Evidence) -> Iterator[CheckResult]:
    for job in evidence.trained_jobs:
        for rank, records in job.ranks.items():
            for _, batches in groupby(records.all(WorkerRowsRecord), lambda batch: batch.loader):
                if overlap := find_overlap([(n, one.worker, one.rows) for n, one in enumerate(batches)]):
                    who = f"rank {rank}'s loader workers {overlap.readers[0]} and {overlap.readers[1]}"
                    fix = "split the iterable dataset by get_worker_info()"
                    yield found(
                        f"{who} read the same {overlap.samples} samples in one epoch",
                        fix,
                        job.step_in_test(1),
                        site="batch",
                        ranks=[rank],
                    )
        for group in job.batches.reading_groups if not job.batches.same_samples else ():
            readers = [ranks[0] for ranks in job.batches.with_equal_inputs(group)]
            rows = [(step, rank, one.rows) for rank in readers for step, one in job.batches.forwards[rank].items()]
            if overlap := find_overlap(sorted(rows)):
                detail = f"data-parallel {rank_list(overlap.readers)} read the same {overlap.samples} samples"
                # Ranks that each shuffle all of the data still sample it evenly.
                fix, step = "give each rank its own share", job.step_in_test(overlap.time)
                yield found(
                    f"{detail} in one epoch",
                    fix,
                    step,
                    only_warns=not overlap.in_order or _are_independent(evidence, job),
                    site="batch",
                    ranks=overlap.readers,
                )


@lint()
def same_seed(evidence: Evidence) -> Iterator[CheckResult]:
    for job in evidence.trained_jobs:
        yield from _same_loader_draws(job)
        job.require_calls()
        for group in job.batches.reading_groups:
            yield from _same_model_draws(job, group)


def _same_model_draws(job: JobEvidence, group: list[int]) -> Iterator[CheckResult]:
    batches = job.batches
    for step in batches.forwards[group[0]]:
        by_state = defaultdict(list)
        for rank in group:
            if record := batches.forwards[rank].get(step):
                by_state[record.random_state].append(rank)
        for ranks in by_state.values():
            records = [batches.forwards[rank][step] for rank in ranks]
            if len({tuple(held.row_hash for held in record.inputs) for record in records}) == 1:
                continue
            if all(record.draws for record in records):
                if _is_a_frameworks_dropout(job.ranks[ranks[0]]):
                    continue
                what = "in the forward pass, such as dropout masks,"
            elif step == 1 and _share_a_random_input(batches, ranks):
                what = "for an input of the model, such as noise,"
            else:
                continue
            detail = f"{rank_list(ranks)} draw the same random numbers {what} for different samples"
            fix = "once the model is built, add the data-parallel rank to the seed"
            yield found(detail, fix, job.step_in_test(step), site="forward", ranks=ranks)


def _is_a_frameworks_dropout(records: RankRecords) -> bool:
    """`Trainer` and Lightning give all ranks one seed. Equal masks harm little, and the script did not choose them."""
    seeds = records.all(SeedRecord)
    return bool(seeds) and seeds[-1].by_library and any(modes.dropout for modes in records.all(ModesRecord))


def _share_a_random_input(batches: JobBatches, ranks: list[int]) -> bool:
    records = batches.forwards[ranks[0]].values()
    if len(records) < _MIN_RANDOM_STEPS or len({record.random_state for record in records}) < len(records):
        return False
    for name in batches.sample_names(ranks[0]):
        hashes = batches.hashes(ranks[0], name)
        # A mask or a range of positions changes only with its size.
        sizes = {held.values for record in records for held in record.inputs if held.name == name}
        is_random = len(set(hashes)) == len(records) and len(sizes) <= 2
        if is_random and all(batches.hashes(rank, name) == hashes for rank in ranks[1:]):
            return True
    return False


def _same_loader_draws(job: JobEvidence) -> Iterator[CheckResult]:
    for group in job.batches.grid.data_parallel:
        seen: dict[tuple[str, int], tuple[int, LoaderDrawRecord]] = {}
        for rank in group:
            for draw in job.ranks[rank].all(LoaderDrawRecord):
                other_rank, other = seen.setdefault((draw.generator, draw.state), (rank, draw))
                if other.indices != draw.indices and (other_rank, other.worker) != (rank, draw.worker):
                    who = f"{_reader(other_rank, other)} and {_reader(rank, draw)}"
                    detail = f"the datasets of {who} draw the same numbers from {draw.generator} for different samples"
                    fix = (
                        "seed it for each worker in worker_init_fn"
                        if rank == other_rank
                        else "add the rank to the seed"
                    )
                    yield found(detail, fix, job.step_in_test(draw.step), site="batch")


def _reader(rank: int, draw: LoaderDrawRecord) -> str:
    return f"rank {rank}" if draw.worker is None else f"rank {rank}'s loader worker {draw.worker}"
