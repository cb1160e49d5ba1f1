"""Lints about the samples and the random numbers that ranks read."""

from collections import defaultdict
from collections.abc import Iterator

from torchtitan_lite.checks.base import CheckResult, found, lint
from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.core.records import EpochRecord, LoaderDrawRecord
from torchtitan_lite.core.text import rank_list
from torchtitan_lite.evidence.batches import JobBatches
from torchtitan_lite.evidence.load import NO_CALLS, Evidence, JobEvidence

# An input that is new in this many steps, and always equal on the ranks, is taken to be random.
_MIN_RANDOM_STEPS = 3


@lint()
def same_data(evidence: Evidence) -> Iterator[CheckResult]:
    for job in evidence.trained_jobs:
        if not job.batches.reading_groups and len(job.ranks) > 1:
            raise MissingEvidence(NO_CALLS)
        if same := job.batches.same_samples:
            step = job.step_in_test(same.step)
            when = "in every step" if same.in_order else f"by step {step}, each in its own order"
            detail = f"data-parallel {rank_list(same.ranks)} read the same samples {when}"
            fix = "give each rank its own share, as DistributedSampler does"
            yield found(detail, fix, step)


@lint()
def repeated_data(evidence: Evidence) -> Iterator[CheckResult]:
    for job in evidence.trained_jobs:
        job.require_calls()
        for records in job.ranks.values():
            first_steps: dict[int, int] = {}
            for epoch in records.all(EpochRecord):
                first = first_steps.setdefault(epoch.order, epoch.step)
                if first < epoch.step <= len(job.steps):
                    step = job.step_in_test(epoch.step)
                    detail = f"step {step} repeats step {job.step_in_test(first)}"
                    detail += f": {epoch.sampler} gave two epochs the same order"
                    fix = (
                        "call sampler.set_epoch(epoch) before each"
                        if epoch.is_distributed
                        else "seed its generator only once"
                    )
                    yield found(detail, fix, step)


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
                what = "in the forward pass, such as dropout masks,"
            elif step == 1 and _share_a_random_input(batches, ranks):
                what = "for an input of the model, such as noise,"
            else:
                continue
            detail = f"{rank_list(ranks)} draw the same random numbers {what} for different samples"
            fix = "once the model is built, add the data-parallel rank to the seed"
            yield found(detail, fix, job.step_in_test(step))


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
                    yield found(detail, fix, job.step_in_test(draw.step))


def _reader(rank: int, draw: LoaderDrawRecord) -> str:
    return f"rank {rank}" if draw.worker is None else f"rank {rank}'s loader worker {draw.worker}"
