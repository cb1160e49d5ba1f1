"""Checks, lints and warnings: functions from a test's evidence to results. Importing a module registers its own."""

from collections.abc import Iterator
from importlib import import_module

from torchtitan_lite.checks.base import REGISTRY, CheckResult
from torchtitan_lite.checks.checked_gradients import checked_gradients
from torchtitan_lite.checks.dry_run import dry_run
from torchtitan_lite.evidence.load import Evidence

# Reports show the results in this order.
_MODULES = ["learning", "trained", "device", "restored", "replay", "recording", "matches", "one_rank"]
_MODULES += ["resume", "metrics", "replicas", "master_weights", "unchanged"]
_MODULES += ["expectations", "budgets", "lints.data", "lints.training", "lints.weights", "lints.shards"]
_MODULES += ["lints.gradients", "lints.leaks", "lints.losses"]
for _name in _MODULES:
    import_module(f"{__name__}.{_name}")


def run_checks(evidence: Evidence) -> Iterator[CheckResult]:
    """A job that did not finish gets only the warnings. A test that the runner derived only has to train."""
    manifest, results = evidence.manifest, []
    for check in REGISTRY:
        is_wanted = evidence.finished and not manifest.fake_world and not manifest.repeat_of
        if check.kind == "warning" or (is_wanted and (check.name == "trained" or not manifest.is_derived)):
            results += check.run(evidence) if check.applies(evidence) else []
    yield from results
    if evidence.finished and manifest.fake_world:
        yield from dry_run(evidence)
    elif evidence.finished and manifest.expect.checked_gradients and not manifest.is_derived:
        yield from checked_gradients(evidence, results)
