"""`--changed` runs a test again when anything that it depends on has changed, and only then."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import run_tests
from tests.runner.tiny_suite import entry, statuses
from torchtitan_lite.results.storage import load_results

EDITS = {
    "module": "helper.py",
    "preloaded": "read_at_import.txt",
    "installed": "site-packages/library.py",
    "optional": "plugin.py",
    "config": "config.toml",
    "absent": "local.toml",
    "data": "data.pt",
    "folder": "shards/new.txt",
    "argument": "native/weights.bin",
    "generated": "generated.txt",
    "checked": "limit.txt",
    "tampered": "out/tampered/records/run1/outcome.json",
}
SPELLED_OUT = ("argument", "checked", "preloaded")
ALWAYS_RUN = {"edited-meanwhile", "program", "failing"}
SUITE = '[suite]\nscript = "depends.py"\nngpu = 1\n' + "".join(
    [
        *(entry(name, name) for name in [*EDITS, "edited-meanwhile", "program"] if name not in SPELLED_OUT),
        entry("preloaded", "preloaded", 'preload = ["early"]'),
        entry("argument", "argument --model=native"),
        entry("checked", "checked", 'checks = ["extras.py:within_limit"]'),
        entry("failing", "failing", "expect = { steps = 3 }"),
        entry("follows", "follows", 'matches = "config"'),
        entry("reference", "reference"),
        entry("compared", "compared", 'matches = "reference"'),
    ]
)
CHECK = "def within_limit(result):\n    return open(__file__.replace('extras.py', 'limit.txt')).read() is not None\n"


class Project:
    def __init__(self, folder):
        self.folder = folder

    def run(self, *flags, env=None):
        """The run, and the tests whose jobs started."""
        (self.folder / "started.txt").write_text("")
        run = run_tests(self.folder / "out", "--suite", "suite.toml", *flags, cwd=self.folder, env=env)
        return run, set((self.folder / "started.txt").read_text().split())


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Each test leaves it with all its passes standing, but for the last."""
    folder = tmp_path_factory.mktemp("project")
    shutil.copy(Path(__file__).parent / "programs" / "depends.py", folder)
    for name in ("helper.py", "site-packages/library.py", "config.toml", "shards/old.txt", "native/weights.bin"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("a = 1\n")
    for name, text in {"suite.toml": SUITE, "extras.py": CHECK, "limit.txt": "1", "counter.txt": ""}.items():
        (folder / name).write_text(text)
    (folder / "read_at_import.txt").touch()
    (folder / "early.py").write_text(f"open('{folder}/read_at_import.txt').close()\n")
    torch.save(torch.ones(2), folder / "data.pt")
    project = Project(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)  # The warm server must find early.py.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        project.first, _ = project.run()
        assert not any("preload" in warning for warning in project.first["preloaded"].warnings)
        yield project


def test_with_nothing_changed_no_job_starts_and_nothing_slow_is_imported(project):
    (project.folder / "unrelated.py").touch()
    (project.folder / "config.toml").write_text("a = 1\n")
    program = (
        "import sys; sys.modules.update(torch=None, numpy=None, submitit=None);"
        "from torchtitan_lite.cli.main import main; sys.exit(main())"
    )
    flags = ["--suite", "suite.toml", "--device", "cpu", "--changed", "--exclude", ",".join(ALWAYS_RUN)]
    (project.folder / "started.txt").write_text("")
    process = subprocess.run(
        [sys.executable, "-c", program, "run", "out", *flags], cwd=project.folder, capture_output=True, text=True
    )
    assert process.returncode == 0 and "runs again" not in process.stdout, process.stdout + process.stderr
    assert (project.folder / "started.txt").read_text() == ""
    tests = load_results(project.folder / "out").tests
    assert all(test.cached and test.checks == project.first[test.name].checks for test in tests)
    assert not any(test.cached for test in project.first.result.tests)


def test_each_edit_is_noticed(project):
    torch.save(torch.zeros(2), project.folder / "data.pt")
    for name in set(EDITS.values()) - {"data.pt"}:
        (project.folder / name).write_text("a = 2\n")
    run, started = project.run("--changed")
    assert started == {*EDITS, *ALWAYS_RUN, "follows"}
    assert {test.name for test in run.result.tests if test.cached} == {"reference", "compared"}
    assert statuses(run.result) == statuses(project.first.result)
    assert f"module runs again: {project.folder}/helper.py changed" in run.process.stdout


def test_editing_one_test_runs_one_job_even_if_its_reference_is_not_selected(project):
    edited = SUITE.replace('overrides = ["compared"]', 'overrides = ["compared --new"]')
    (project.folder / "suite.toml").write_text("# Every entry moves down.\n" + edited)
    run, started = project.run("--changed", "--test", "compared,module")
    assert started == {"compared"} and run.check("compared", "matches").passed
    assert run["module"].cached and run["module"].suite_line == project.first["module"].suite_line + 1


def test_a_variable_is_noticed_and_so_is_a_reference_that_ran_without_its_test(project):
    run, started = project.run("--changed", "--test", "reference", env={"MY_LR": "0.2"})
    assert started == {"reference"} and "the variable MY_LR changed" in run.process.stdout
    run, started = project.run("--changed", "--test", "compared")
    assert started == {"reference", "compared"} and run["compared"].status == "passed"
