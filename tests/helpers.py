"""Runs the command, and suites on real ranks."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.servers import titan_test_in_process
from torchtitan_lite.report import findings
from torchtitan_lite.results.model import RunResult
from torchtitan_lite.results.storage import load_results

ROOT = Path(__file__).parent.parent
DEBUG_MODEL = ROOT / "train_configs" / "debug_model.toml"
COMMAND = [sys.executable, "-m", "torchtitan_lite"]
ONE_SERVER = {"PYTHONHASHSEED": "0"}
"""With a fixed seed a command starts one warm server instead of up to four. For tests that start many commands."""
_OWN_TRACEBACK = re.compile(r'File ".*/torchtitan_lite/cli/main\.py", line')


def titan_test(*words, cwd=None, env=None, timeout=2400):
    """The real command, as a user would start it."""
    process = subprocess.run(
        [*COMMAND, *map(str, words)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
    )
    # A crash exits with 1, as a failed test does.
    assert not _OWN_TRACEBACK.search(process.stderr), process.stdout + process.stderr
    return process


@dataclass
class SuiteRun:
    """`run["name"]` is that test's result."""

    process: subprocess.CompletedProcess
    out: Path
    result: RunResult

    def __getitem__(self, name):
        [test] = [test for test in self.result.tests if test.name == name]
        return test

    def check(self, test, name):
        [check] = [check for check in self[test].checks if check.name == name]
        return check


def run_suite(folder, text, *flags, **options):
    """Writes `folder/suite.toml` and runs it on the CPU into `folder/out`."""
    (folder / "suite.toml").write_text(text, encoding="utf-8")
    return run_tests(folder / "out", "--suite", folder / "suite.toml", *flags, cwd=folder, **options)


def run_tests(out, *flags, cwd=None, env=None, own_process=False):
    """With `env` or `own_process` the real command runs and starts its own servers, which takes seconds."""
    words = "run", out, "--device", "cpu", *flags
    process = titan_test(*words, cwd=cwd, env=env) if env or own_process else titan_test_in_process(*words, cwd=cwd)
    assert process.returncode in (0, 1, 3) and "Traceback" not in process.stderr, process.stdout + process.stderr
    return SuiteRun(process, out, load_results(out))


def said(test):
    """Every field of the finding that is the cause of a test's status, one a line."""
    cause = findings.problems_of(test)[0]
    return "\n".join([test.reason, *findings.as_lines(findings.fields(cause))])


def pointed_at(finding):
    """The code on a finding's line."""
    return Path(finding.place.path).read_text().splitlines()[finding.place.line - 1]


def badly_worded(run):
    """The texts of a run's findings that chain clauses with semicolons or name a page of the docs, and long reasons."""
    found = [finding for test in run.result.tests for finding in test.findings]
    texts = [text for one in found for text in (one.what, *one.evidence, one.fix or "")]
    reasons = [test.reason for test in run.result.tests if test.status == "failed" and not test.diagnosis]
    long = [reason for reason in reasons if len(reason) > 170 or ";" in reason]
    return [text for text in texts if text.count(";") > 1 or "docs/" in text] + long
