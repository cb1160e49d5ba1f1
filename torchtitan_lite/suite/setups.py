"""Resolves the key `setup`, which names a test whose files another starts from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torchtitan_lite.core.errors import UsageError, did_you_mean
from torchtitan_lite.suite.model import MAX_RUNS, TestDefinition


def with_setups(tests: Sequence[TestDefinition]) -> list[TestDefinition]:
    by_name = {test.name: test for test in tests}
    return [replace(test, setup_tests=_setups(test, by_name)) if test.setup else test for test in tests]


def _setups(test: TestDefinition, by_name: Mapping[str, TestDefinition]) -> tuple[TestDefinition, ...]:
    chain, last = {test.name: test}, test
    while (name := last.setup) is not None:
        if name not in by_name:
            raise UsageError(f"{last.origin}: 'setup' names the unknown test {name!r}{did_you_mean(name, by_name)}")
        if name in chain:
            raise UsageError(f"{test.origin}: 'setup' forms a cycle: {' -> '.join([*chain, name])}")
        if len(chain) > MAX_RUNS:
            raise UsageError(f"{test.origin}: 'setup' leads through more than the limit of {MAX_RUNS} tests")
        if last.program.config or by_name[name].program.config:
            raise UsageError(f"{last.origin}: 'setup' is for scripts; give the built-in trainer its jobs in 'runs'")
        if by_name[name].cwd != last.cwd:
            raise UsageError(f"{last.origin}: its setup {name!r} must have the same 'cwd', since the two share files")
        last = chain[name] = by_name[name]
    return tuple(reversed(chain.values()))[:-1]
