import os
from textwrap import dedent

import pytest

from torchtitan_lite.cli.main import main
from torchtitan_lite.runner.machine import find_gpus
from torchtitan_lite.runner.selection import load_tests

# With a fixed seed, a run needs one warm server instead of up to four. tests/launch/test_forks.py covers the default.
os.environ.setdefault("PYTHONHASHSEED", "0")

# The tests' red runs must not reach the summary of the workflow that runs them.
for name in ("GITHUB_STEP_SUMMARY", "GITHUB_ACTIONS"):
    os.environ.pop(name, None)


def pytest_runtest_setup(item):
    if (marker := item.get_closest_marker("gpu")) and len(find_gpus()) < (needed := marker.kwargs.get("count", 1)):
        pytest.skip(f"needs {needed} CUDA device(s)")


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file into the working directory, which starts with an empty train.py."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()

    def write(text, name="suite.toml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    return write


@pytest.fixture
def load(write):
    """Loads entries under a [suite] table that names the built-in trainer, or the given program."""

    def load(entries, program='config = "debug_model.toml"'):
        return load_tests([write(f"[suite]\n{program}\n{dedent(entries).lstrip()}")])

    return load


@pytest.fixture
def command(capsys):
    """Runs titan-test in this process; gives the exit code and what it printed on the stream that goes with it."""

    def command(*words):
        code = main([str(word) for word in words])
        printed = capsys.readouterr()
        return code, printed.err if code == 2 else printed.out

    return command
