"""Loads the suites, and selects and validates the tests of one run. Nothing here imports torch or numpy."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import filter as filter_by_glob
from pathlib import Path

from torchtitan_lite.adapters import adapter_for
from torchtitan_lite.core.arguments import split_args
from torchtitan_lite.core.errors import UsageError, did_you_mean
from torchtitan_lite.core.manifest import Expect
from torchtitan_lite.suite.build import Source
from torchtitan_lite.suite.config_dir import default_config_dir
from torchtitan_lite.suite.definitions import OverrideDefinitions
from torchtitan_lite.suite.loading import load_suites, matches_chain
from torchtitan_lite.suite.model import DEFAULT_NGPU, Selection, TestDefinition
from torchtitan_lite.suite.names import EVERY_TEST
from torchtitan_lite.suite.python_suite import from_definition
from torchtitan_lite.suite.shards import assign_shards, selection_digest
from torchtitan_lite.suite.validation import validated

_MOST_PROBLEMS = 100


@dataclass(frozen=True)
class Criteria:
    """The selection flags. Names and tags may be globs, and lists with commas."""

    ngpu: int = DEFAULT_NGPU
    min_ngpu: int = 1
    tests: Sequence[str] = ()
    exclude: Sequence[str] = ()
    tags: Sequence[str] = ()
    overrides: Sequence[str] = ()
    fake_world: int | None = None
    shard: tuple[int, int] | None = None
    """The index, from 1, and the count."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    """Recorded times, which balance the shards."""


def load_tests(suites: Sequence[Path] = (), config_dir: Path | None = None) -> list[TestDefinition]:
    """With no suite named, the tests of the config folder's suites."""
    return load_suites(suites, config_dir, _validate)


def load_definition(definition: OverrideDefinitions) -> list[TestDefinition]:
    """Paths are relative to the file in which the definition was written."""
    return from_definition(definition, Source(definition._written_at[0].absolute(), default_config_dir(), _validate))


def _validate(test: TestDefinition) -> str | None:
    return adapter_for(test).validate(test)


def select(tests: Sequence[TestDefinition], criteria: Criteria, only: Collection[str] | None = None) -> Selection:
    """`only` narrows the result by exact names. It, or a shard, may leave nothing."""
    candidates = Candidates(tests, criteria)
    if criteria.shard is None:
        return candidates.unsharded(only)
    index, count = criteria.shard
    return candidates.shards(count, only)[index - 1]


class Candidates:
    """The chosen tests and their references, validated, before they are split into shards."""

    def __init__(self, tests: Sequence[TestDefinition], criteria: Criteria) -> None:
        self._criteria = criteria
        self._chosen = [test.name for test in _filtered(tests, criteria)]
        if criteria.fake_world:
            tests = [_in_fake_world(test, criteria.fake_world) for test in tests]
        by_name = {test.name: test for test in tests}
        self._all_names = frozenset(by_name)
        needed = set(self._chosen)
        for name in self._chosen:
            needed.update(target.name for target in matches_chain(by_name[name], by_name))
        self._tests: dict[str, TestDefinition] = {}
        self._missing: dict[str, str | None] = {}
        self._validate(test for test in tests if test.name in needed)

    def unsharded(self, only: Collection[str] | None = None) -> Selection:
        return self._selection(self._chosen, only)

    def shards(self, count: int, only: Collection[str] | None = None) -> list[Selection]:
        from torchtitan_lite.results.model import Shard

        tests = [self._tests[name] for name in self._chosen]
        shards = assign_shards(tests, count, self._criteria.seconds)
        digest = selection_digest(tests, shards)
        parts: dict[int, list[str]] = {index: [] for index in range(1, count + 1)}
        for name in self._chosen:
            parts[shards[name]].append(name)
        wanted = None if only is None else set(only)
        return [
            replace(self._selection(names, wanted), shard=Shard(index=index, count=count, selection=digest))
            for index, names in parts.items()
        ]

    def ranks_needed(self, selection: Selection) -> list[int]:
        """For each test that can run within `--ngpu`, given the right packages: its ranks, or its references'."""
        chains = ([self._tests[test.name], *matches_chain(test, self._tests)] for test in selection.tests)
        needs = (
            max(one.ngpu for test in chain for one in (test, *test.setup_tests))
            for chain in chains
            if not any(test.skip for test in chain)
        )
        return [ranks for ranks in needs if ranks <= self._criteria.ngpu]

    def _validate(self, tests: Iterable[TestDefinition]) -> None:
        added = split_args(self._criteria.overrides)
        problems: dict[str, str] = {}
        for test in tests:
            try:
                *setups, overridden = (
                    replace(one, runs=tuple(run + added for run in one.runs)) for one in (*test.setup_tests, test)
                )
                overridden = replace(overridden, setup_tests=tuple(setups))
                self._tests[test.name], self._missing[test.name] = validated(overridden, _validate)
            except UsageError as error:
                # One bad --override or job config would otherwise be reported for every test.
                for line in str(error).removeprefix(f"{test.origin}: ").splitlines():
                    problems.setdefault(re.sub(r"^job \d+: ", "", line), f"{test.origin}: {line}")
                if len(problems) >= _MOST_PROBLEMS:
                    break
        if problems:
            raise UsageError("\n".join(problems.values()))

    def _selection(self, names: Sequence[str], only: Collection[str] | None) -> Selection:
        kept = set(names) if only is None else set(names).intersection(only)
        tests = tuple(self._with_skip_reason(self._tests[name]) for name in names if name in kept)
        targets = (target for test in tests if not test.skip for target in matches_chain(test, self._tests))
        references = {target.name: target for target in targets if target.name not in kept}
        return Selection(tests, references, left_out=self._all_names - kept)

    def _with_skip_reason(self, test: TestDefinition) -> TestDefinition:
        if reason := self._why_skipped(test):
            return replace(test, skip=reason, cannot_run_here=not test.skip)
        for target in matches_chain(test, self._tests):
            if reason := self._why_skipped(target):
                return replace(
                    test, skip=f"its reference {target.name!r} cannot run: {reason}", cannot_run_here=not target.skip
                )
        return test

    def _why_skipped(self, test: TestDefinition) -> str | None:
        if not test.skip and test.ngpu > self._criteria.ngpu:
            return f"needs {test.ngpu} ranks, and --ngpu is {self._criteria.ngpu}"
        for setup in () if test.skip else test.setup_tests:
            if setup.skip or setup.ngpu > self._criteria.ngpu:
                return f"its setup {setup.name!r} cannot run: {setup.skip or self._why_skipped(setup)}"
        return test.skip or self._missing[test.name]


def _in_fake_world(test: TestDefinition, ranks: int) -> TestDefinition:
    """One process that simulates the ranks. References, resumes, budgets, hooks and checks need real training."""
    kept: tuple[str, ...] = (
        "description",
        "tags",
        "env",
        "timeout",
        "stall_timeout",
        "cuda_on_cpu",
        "preload",
        "slurm",
        "matrix",
    )
    kept += ("setup", "setup_tests")
    return TestDefinition(
        test.name,
        test.program,
        test.cwd,
        adapter_for(test).fake_world_jobs(test, ranks),
        ngpu=1,
        fake_world=ranks,
        skip=test.skip or (test.xfail and f"--fake-world cannot confirm its xfail: {test.xfail}"),
        expect=Expect(steps=0 if test.expect.steps == 0 else None),
        suite_file=test.suite_file,
        suite_line=test.suite_line,
        **{key: getattr(test, key) for key in kept},
    )


def _filtered(tests: Sequence[TestDefinition], criteria: Criteria) -> list[TestDefinition]:
    if criteria.min_ngpu > criteria.ngpu:
        raise UsageError(f"--min-ngpu {criteria.min_ngpu} is above --ngpu {criteria.ngpu}, so no test could run")
    kept = {test.name for test in tests if test.ngpu >= criteria.min_ngpu}
    if criteria.tests:
        kept &= _matching(tests, "--test", criteria.tests, _names)
    if criteria.tags:
        kept &= _matching(tests, "--tag", criteria.tags, lambda test: test.tags)
    if criteria.exclude:
        kept -= _matching(tests, "--exclude", criteria.exclude, _names)
    if not kept:
        given = {"--test": criteria.tests, "--tag": criteria.tags, "--exclude": criteria.exclude}
        flags = [f"{flag} {','.join(values)}" for flag, values in given.items() if values]
        flags += [f"--min-ngpu {criteria.min_ngpu}"] if criteria.min_ngpu > 1 else []
        raise UsageError(f"no test is left by {' '.join(flags)}")
    return [test for test in tests if test.name in kept]


def _names(test: TestDefinition) -> Iterable[str]:
    return filter(None, (test.name, test.matrix, EVERY_TEST))


def _matching(
    tests: Sequence[TestDefinition],
    flag: str,
    values: Sequence[str],
    labels_of: Callable[[TestDefinition], Iterable[str]],
) -> set[str]:
    """A pattern that matches nothing is an error: a typo must not pass for a green run."""
    by_label: dict[str, list[str]] = {}
    for test in tests:
        for label in labels_of(test):
            by_label.setdefault(label, []).append(test.name)
    patterns = [pattern.strip() for value in values for pattern in value.split(",") if pattern.strip()]
    if not patterns:
        raise UsageError(f"{flag} is empty")
    # As a glob's match, `all` would turn `a*` into every test.
    globbed = [label for label in by_label if label != EVERY_TEST or flag == "--tag"]
    names: set[str] = set()
    for pattern in patterns:
        labels = [pattern] if pattern in by_label else filter_by_glob(globbed, pattern)
        if not labels:
            kind = "tag" if flag == "--tag" else "test"
            hint = did_you_mean(pattern, globbed) or f"; `titan-test list` shows the {kind}s"
            raise UsageError(f"{flag}: unknown {kind} {pattern!r}{hint}")
        names.update(name for label in labels for name in by_label[label])
    return names
