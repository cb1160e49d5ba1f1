"""Lints about how the model is trained."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, pairwise
from statistics import median

import numpy as np

from torchtitan_lite.checks.base import CheckResult, failed, found, lint
from torchtitan_lite.compare.differences import weight_errors
from torchtitan_lite.compare.metrics import metric_pairs
from torchtitan_lite.core.errors import MissingEvidence
from torchtitan_lite.core.records import (
    ForwardRecord,
    IdleOptimizerRecord,
    MemoryUseRecord,
    ModesRecord,
    ProfileRecord,
    SpareParametersRecord,
)
from torchtitan_lite.core.text import module_list, name_list, size, words
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.evidence.records import RankRecords
from torchtitan_lite.evidence.settings import settings_by_step

# Behind layers that start at zero, a parameter rightly has a zero gradient for a few steps.
_MIN_STEPS_WITHOUT_LEARNING = 4
# A gradient below this share of the global norm is itself rounding, as an attention key's bias has.
_ROUNDING_SHARE = 1e-5

_WARM_UP_STEPS = 2
_MEMORY_WINDOWS = 5
_MIN_GROWTH_BYTES = 16e6

_FLOAT32_METRICS = 2e-4
_COARSER_METRICS = 0.05
# A metric with one of these words in its name measures the machine, and differs between any two jobs.
_MACHINE_WORDS = frozenset(
    {
        "time",
        "runtime",
        "walltime",
        "elapsed",
        "duration",
        "latency",
        "eta",
        "s",
        "ms",
        "sec",
        "secs",
        "second",
        "seconds",
    }
    | {"throughput", "flops", "gflops", "tflops", "mfu", "tps", "wps", "memory", "mem", "mb", "gb", "mib", "gib"}
)


@lint(reports_all=True)
def not_learning(evidence: Evidence) -> Iterator[CheckResult]:
    for names, singular, plural, fix in _not_learning(evidence):
        if names:
            detail = f"{name_list(names)} {plural if names[1:] else singular}"
            yield found(detail, fix, None, site="optimizer")


def _not_learning(evidence: Evidence) -> Iterator[tuple[list[str], str, str, str]]:
    ranks = (records for job in evidence.jobs for records in job.ranks.values())
    spare = {name for records in ranks for record in records.all(SpareParametersRecord) for name in record.names}
    yield (
        [name for name in evidence.training.never_stepped if name not in spare],
        "requires gradients, but no optimizer updates it",
        "require gradients, but no optimizer updates them",
        "create the optimizer after the model is complete, or turn requires_grad off",
    )
    last = [records.all(IdleOptimizerRecord)[-1:] for job in evidence.jobs[-1:] for records in job.ranks.values()]
    yield (
        sorted({name for records in last for record in records for name in record.parameters}),
        "gets gradients, but its optimizer never steps",
        "get gradients, but their optimizer never steps",
        "call step() on every optimizer",
    )
    unread = evidence.training.unknown_gradients
    trainable: Counter[str] = Counter()
    pushed: Counter[str] = Counter()
    with_gradient, moved = set(), set()
    for job in evidence.trained_jobs:
        weights = {}
        for step, settings in zip(job.steps, settings_by_step(job.ranks), strict=False):
            weights.update(step.starting_weights)
            floor = _ROUNDING_SHARE * step.grad_norm
            for name in settings.keys() & step.weights.keys() - unread:
                norm = step.gradients[name][0] if name in step.gradients else 0.0
                trainable[name] += 1
                pushed[name] += bool(norm > floor and settings[name].get("lr"))
                if norm != 0:
                    with_gradient.add(name)
                if not np.array_equal(step.weights[name], weights.get(name, ())):
                    moved.add(name)
            weights.update(step.weights)
    routed = {_any_expert(name) for name in with_gradient}
    idle = {name for name, n in trainable.items() if n >= _MIN_STEPS_WITHOUT_LEARNING} - with_gradient - spare
    yield (
        sorted(name for name in idle if _any_expert(name) not in routed),
        "gets no gradient in any step",
        "get no gradient in any step",
        "look for an unused layer, detach() or no_grad() on the way to the loss, or turn requires_grad off",
    )
    stuck = sorted(name for name, n in pushed.items() if n >= _MIN_STEPS_WITHOUT_LEARNING and name not in moved)
    yield (
        stuck,
        "gets gradients and never changes, so its updates round away",
        "get gradients and never change, so their updates round away",
        "keep the weights in float32 and use autocast, or raise the learning rate",
    )


def _any_expert(name: str) -> str:
    """The name without its expert's number. An expert gets no gradient until the router sends it a token."""
    return re.sub(r"(?i)(experts?[._]?)\d+", r"\1", name)


@lint(fails=True)
def eval_mode(evidence: Evidence) -> Iterator[CheckResult]:
    for job in evidence.trained_jobs:
        job.require_calls()
        for records in job.ranks.values():
            for modes in records.all(ModesRecord):
                if modes.left_in_eval:
                    step = job.step_in_test(modes.step)
                    yield found(
                        f"from step {step} the model trains in eval mode",
                        "call model.train() after validation",
                        step,
                        site="forward",
                        module=modes.left_in_eval[0],
                        evidence=[f"dropout or batch norm was left in eval mode in {module_list(modes.left_in_eval)}"],
                    )


@lint(in_every_test=False)
def memory_growth(evidence: Evidence) -> Iterator[CheckResult]:
    series = [
        (job, rank, _memory_use(evidence, records)[_WARM_UP_STEPS:])
        for job in evidence.trained_jobs
        for rank, records in job.ranks.items()
        if not records.all(ProfileRecord)
    ]
    series = [(job, rank, used) for job, rank, used in series if len(used) >= _MEMORY_WINDOWS]
    if not series:
        raise MissingEvidence(f"it needs a job of {_WARM_UP_STEPS + _MEMORY_WINDOWS} steps without the profiler")
    for job, rank, used in series:
        # A window's lowest value ignores passing peaks. An allocator that warms up rises in jumps, or ever slower.
        width = len(used) // _MEMORY_WINDOWS
        floors = [min(window) for window in np.reshape(used[-width * _MEMORY_WINDOWS :], (-1, width)).tolist()]
        rises = [later - earlier for earlier, later in pairwise(floors)]
        if median(rises) * len(rises) >= _MIN_GROWTH_BYTES and min(rises) >= median(rises) / 2:
            first, last = job.step_in_test(_WARM_UP_STEPS + 1), job.steps[-1].number
            detail = f"rank {rank}'s memory grows by {size(median(rises) / width)} a step from step {first} to {last}"
            fix = "look for a tensor that is kept with its graph, and store .item() or .detach() instead"
            yield found(detail, fix, first, ranks=[rank])


def _memory_use(evidence: Evidence, records: RankRecords) -> list[int]:
    """In half precision on the CPU, oneDNN caches kernels for each new shape, so a step with one counts as no rise."""
    used = [record.used_bytes for record in records.all(MemoryUseRecord)]
    if evidence.device == "cuda" or evidence.training.precision not in ("bfloat16", "float16"):
        return used
    first_steps: dict[tuple[int, ...], int] = {}
    for record in records.all(ForwardRecord):
        first_steps.setdefault(tuple(held.values for held in record.inputs), record.step)
    new = set(first_steps.values())
    return [0, *accumulate(0 if step in new else b - a for step, (a, b) in enumerate(pairwise(used), 2))]


@lint(fails=True)
def negative_rate(evidence: Evidence) -> Iterator[CheckResult]:
    steps = evidence.training.steps
    # A schedule that ends at 0 may round to just below it.
    floor = -1e-6 * max((abs(rate) for step in steps for rate in step.rates), default=0.0)
    for step in (step for step in steps if min(step.rates, default=0.0) < floor):
        detail = (
            f"the learning rate is negative at step {step.number} ({min(step.rates):.3g}), so the loss is maximized"
        )
        yield found(detail, "make the schedule as long as the training, or stop it at 0", step.number, site="update")


@lint(reports_all=True, in_every_test=False)
def metric_differs(evidence: Evidence) -> Iterator[CheckResult]:
    named = evidence.manifest.tolerance.metrics
    references = [(one.link.label, one.evidence.training) for one in evidence.references.values() if one.evidence]
    if not references:
        raise MissingEvidence("the test has no reference")
    label, reference = references[0]
    is_float32 = evidence.training.precision == reference.precision == "float32"
    usual = _FLOAT32_METRICS if is_float32 else _COARSER_METRICS
    for name, pairs in metric_pairs(evidence.training, reference).items():
        tolerance = named.get(name, usual)
        pair = next((pair for pair in pairs if pair.error > tolerance), None)
        if pair is None or (name not in named and not _MACHINE_WORDS.isdisjoint(words(name))):
            continue
        # Once the weights differ, so does every metric, and `matches` says why.
        ours, theirs = (side.steps[pair.step - 1].weights for side in (evidence.training, reference))
        if name in named or max(weight_errors(ours, theirs, reference.shapes).values(), default=0.0) <= usual:
            yield failed("", pair.finding(label, tolerance))
