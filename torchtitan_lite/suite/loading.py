"""Suite files to one list of tests whose names and `matches` are sound."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchtitan_lite.core.errors import UsageError, did_you_mean
from torchtitan_lite.suite.build import Source, check_count
from torchtitan_lite.suite.config_dir import default_config_dir, suites_in
from torchtitan_lite.suite.model import MAX_MATCHES_CHAIN, TestDefinition
from torchtitan_lite.suite.names import check_unique
from torchtitan_lite.suite.python_suite import load_python_suite
from torchtitan_lite.suite.setups import with_setups
from torchtitan_lite.suite.toml_suite import load_toml_suite
from torchtitan_lite.suite.validation import ValidateForTrainer

_LOADERS = {".toml": load_toml_suite, ".py": load_python_suite}


def load_suites(suites: Sequence[Path], config_dir: Path | None, validate: ValidateForTrainer) -> list[TestDefinition]:
    """With no suite named, those of the config folder."""
    folder = Path(os.path.abspath(config_dir)) if config_dir else default_config_dir()
    if config_dir and not os.path.isdir(folder):
        raise UsageError(f"--config_dir {config_dir}: no such folder")
    tests: list[TestDefinition] = []
    for file in dict.fromkeys(Path(os.path.abspath(file)) for file in suites or suites_in(folder)):
        tests += load_suite(Source(file, folder, validate))
        check_count(len(tests), file)
    check_together(tests)
    return with_setups(tests)


def load_suite(source: Source) -> list[TestDefinition]:
    if (load := _LOADERS.get(source.file.suffix.lower())) is None:
        hint = "; for a folder of suites, use --config_dir" if os.path.isdir(source.file) else ""
        raise UsageError(f"{source.file}: a suite is a .toml or a .py file{hint}")
    return load(source)


def check_together(tests: Sequence[TestDefinition]) -> None:
    check_unique(tests)
    by_name = {test.name: test for test in tests}
    for test in tests:
        matches_chain(test, by_name)


def matches_chain(test: TestDefinition, by_name: Mapping[str, TestDefinition]) -> list[TestDefinition]:
    """The test that this one matches, the one that that one matches, and so on."""
    chain = {test.name: test}
    last = test
    while last.matches is not None:
        if last.matches not in by_name:
            raise UsageError(
                f"{last.origin}: 'matches' names the unknown test {last.matches!r}{did_you_mean(last.matches, by_name)}"
            )
        if last.matches in chain:
            raise UsageError(f"{test.origin}: 'matches' forms a cycle: {' -> '.join([*chain, last.matches])}")
        if len(chain) > MAX_MATCHES_CHAIN:
            raise UsageError(f"{test.origin}: 'matches' leads through more than the limit of {MAX_MATCHES_CHAIN} tests")
        last = by_name[last.matches]
        chain[last.name] = last
    return list(chain.values())[1:]
