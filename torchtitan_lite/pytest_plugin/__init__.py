"""The pytest plugin. pytest imports it in every project, so the rest of the package is imported only on use."""

from __future__ import annotations

from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from torchtitan_lite.results.model import TestResult

CURRENT_ITEM = pytest.StashKey[pytest.Item]()
NOT_CHECKED = "not checked"
"""The report section that lists the checks that were not made. Unlike a stash, a section reaches xdist's controller."""


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("titan-test", "distributed training tests").addoption
    add("--titan-out", type=Path, metavar="DIR", help="the folder for logs and reports (default: a temporary one)")
    add("--titan-ngpu", type=int, metavar="N", help="the most ranks a test may have, as for `titan-test run`")
    add("--titan-device", choices=["auto", "cpu", "cuda", "simulated"], default="auto", help="see `titan-test run`")
    add(
        "--titan-launcher",
        type=_launcher,
        metavar="NAME",
        help="as for `titan-test run`",
    )
    parser.addini("titan_suites", "globs of the suite files to collect, matched against a path's end", type="args")


def _launcher(name: str) -> str:
    from torchtitan_lite.launch.launchers import LAUNCHERS

    if name not in LAUNCHERS:
        raise ArgumentTypeError(f"invalid choice: {name!r} (choose from {', '.join(LAUNCHERS)})")
    return name


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "titan: a test of a titan-test suite")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    item.config.stash[CURRENT_ITEM] = item


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    if exitstatus and session.config.getoption("titan_out") and not session.config.getoption("collectonly"):
        from torchtitan_lite.pytest_plugin.session import session_runner

        session_runner(session.config).exit_status = int(exitstatus)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = (one for group in terminalreporter.stats.values() for one in group if getattr(one, "when", "") == "call")
    texts = (text for report in reports for _, text in report.get_sections(f"Captured {NOT_CHECKED} call"))
    lines = [line for text in texts for line in text.splitlines()]
    if lines:
        terminalreporter.section(f"titan-test: {len(lines)} not checked")
    for line in lines:
        terminalreporter.line(line)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix not in (".toml", ".py"):
        return None
    is_listed = any(map(file_path.match, parent.config.getini("titan_suites")))
    if not is_listed and not (file_path.suffix == ".toml" and parent.session.isinitpath(file_path)):
        return None
    from torchtitan_lite.pytest_plugin.session import SuiteFile

    return SuiteFile.from_parent(parent, path=file_path)


@pytest.fixture(scope="session")
def titan_run(pytestconfig: pytest.Config) -> Callable[..., TestResult]:
    """`titan_run(definition, *references)` runs an OverrideDefinitions on real ranks and returns its TestResult."""
    from torchtitan_lite.pytest_plugin.session import session_runner

    return session_runner(pytestconfig).run_definition
