"""Splits a selection into shards of about equal cost, the same way on every machine."""

import hashlib
import heapq
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchtitan_lite.core.arguments import group_options
from torchtitan_lite.suite.model import DEFAULT_NGPU, TestDefinition

# In units of one rank training a small model for ten steps.
_START = 0.5
_COMPILE = 5.0
_USUAL_STEPS = 10
_MOST_STEPS = 100_000
_SLOWER = {"tensor_parallel_degree": 2.0, "context_parallel_degree": 1.5}


def estimated_cost(test: TestDefinition) -> float:
    """Above 0. Only the ratios between tests mean anything."""
    runs = sum(_run_cost((*test.program.args, *args)) for args in test.runs)
    if test.resume_at:
        runs = 2 * runs + _START * len(test.resume_at)
    return test.ngpu * runs


def _run_cost(args: Sequence[str]) -> float:
    options = {}
    for first, *values in group_options(args):
        option, equals, attached = first.partition("=")
        name = option.rpartition(".")[2].lstrip("-").replace("-", "_")
        options[name] = (attached if equals else "".join(values[:1]) or "true").lower()
    steps = options.get("steps", "")
    training = min(float(steps), _MOST_STEPS) / _USUAL_STEPS if steps.isdecimal() else 1.0
    for name, factor in _SLOWER.items():
        if options.get(name, "1") != "1":
            training *= factor
    compiles = options.get("compile", "false") not in ("false", "0", "no", "off")
    return _START + training + _COMPILE * compiles


def recorded_seconds(results: Path) -> dict[str, float]:
    """The times of the tests that ran to their end."""
    from torchtitan_lite.results.storage import load_results

    tests = load_results(results).tests
    return {
        test.name: test.seconds
        for test in tests
        if test.status not in ("skipped", "interrupted") and 0 < test.seconds < float("inf")
    }


def assign_shards(tests: Sequence[TestDefinition], count: int, seconds: Mapping[str, float]) -> dict[str, int]:
    """Each test's shard, from 1: the costliest first, each onto the lightest shard.

    Shards run on machines of different sizes, so neither `--ngpu` nor what is installed may play a part. Tests
    that the default `--ngpu` skips are dealt out last, which keeps the split even both with and without them.
    """
    runnable = [test for test in tests if not test.skip]
    costs = _costs(runnable, seconds)
    shards = dict.fromkeys((test.name for test in tests), 1)
    loads = [(0.0, index) for index in range(1, count + 1)]
    for test in sorted(runnable, key=lambda test: (_dealt_last(test, seconds), -costs[test.name], test.name)):
        load, index = loads[0]
        heapq.heapreplace(loads, (load + costs[test.name], index))
        shards[test.name] = index
    return shards


def _dealt_last(test: TestDefinition, seconds: Mapping[str, float]) -> bool:
    return test.ngpu > DEFAULT_NGPU and test.name not in seconds


def _costs(tests: Sequence[TestDefinition], seconds: Mapping[str, float]) -> dict[str, float]:
    """A test with no recorded time gets its estimate, at the rate that the others show."""
    estimates = {test.name: estimated_cost(test) for test in tests}
    rates = [seconds[name] / estimate for name, estimate in estimates.items() if name in seconds]
    rate = statistics.median(rates) if rates else 1.0
    return {name: seconds.get(name, estimate * rate) for name, estimate in estimates.items()}


def selection_digest(tests: Sequence[TestDefinition], shards: Mapping[str, int]) -> str:
    """Leaves out folders and `env`, which differ between the machines of one run."""
    digest = hashlib.sha256()
    for test in sorted(tests, key=lambda test: test.name):
        program = test.program
        file = program.config or program.script
        identity = [test.name, shards[test.name], test.ngpu, file.name if file else program.module, program.args]
        claims = [
            test.matches,
            test.resume_at,
            test.reference,
            test.xfail,
            test.expect.model_dump(),
            test.tolerance.model_dump(),
        ]
        digest.update(json.dumps([identity, test.runs, claims]).encode())
    return digest.hexdigest()[:16]
