import gc
import os
from textwrap import dedent

import pytest

from torchtitan_lite.cli.main import main
from torchtitan_lite.runner.machine import find_gpus
from torchtitan_lite.runner.selection import load_tests

# Otherwise every command and every rank compiles the modules that it imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# The tests' red runs must not reach the summary of the workflow that runs them.
for name in ("GITHUB_STEP_SUMMARY", "GITHUB_ACTIONS"):
    os.environ.pop(name, None)

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_HAS_OWN_CACHE = _CACHE_VARIABLE in os.environ


def pytest_collection_finish():
    gc.freeze()  # The tests' imports leave many objects, which every full collection would walk.


def pytest_runtest_setup(item):
    # Importing torch's compiler sets it, and a command would take that for the user's choice of a cache.
    if not _HAS_OWN_CACHE:
        os.environ.pop(_CACHE_VARIABLE, None)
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
