"""`--changed` runs a test again when anything that it depends on has changed, and only then.

Each test of the suite has its own project, `projects/<name>`, and its own folder outside, `outside/<name>`.
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.helpers import run_tests
from tests.runner.tiny_suite import entry, statuses
from torchtitan_lite.results.storage import load_results
from torchtitan_lite.runner.inputs import MOST_FILES, Disk, Input

EDITED_TEXTS = {
    "module": "outside/module/helper.py",
    "preloaded": "outside/preloaded/read_at_import.txt",
    "installed": "outside/installed/site-packages/library.py",
    "config": "outside/config/config.toml",
    "argument": "outside/argument/weights.bin",
    "generated": "outside/generated/generated.txt",
    "checked": "outside/checked/limit.txt",
    "native": "projects/native/assets/table.bin",
    "behind-a-link": "outside/behind-a-link/table.bin",
}
NEW_TEXTS = {
    "optional": "outside/optional/helper.py",
    "absent": "outside/absent/config.toml",
    "folder": "outside/folder/new.txt",
    "tested-for": "projects/tested-for/flag",
    "in-repository": "projects/in-repository/flag",
    "in-large-folder": "projects/in-large-folder/data/flag",
    "tampered": "out/tampered/records/run1/outcome.json",
}
TORCHSCRIPT = ["jit-load"] if hasattr(torch.jit, "script") else []  # torch 2.16 has none.
CHANGED = [*EDITED_TEXTS, *NEW_TEXTS, "data", "safe-open", *TORCHSCRIPT, "sqlite", "link-and-parent", "deleted", "old"]
ALWAYS_RUN = ["edited-meanwhile", "edit-undone", "locks-its-data", "program", "failing"]
NAMES = [*CHANGED, *ALWAYS_RUN, "follows", "reference", "compared"]
KEYS = {
    "preloaded": 'preload = ["early"]',
    "checked": 'checks = ["code/extras.py:within_limit"]',
    "edit-undone": 'checks = ["code/extras.py:edit_and_undo"]',
    "generated": 'writes = ["outside/generated"]',
    "edited-meanwhile": 'writes = ["outside/edited-meanwhile"]',
    "locks-its-data": 'writes = ["outside/locks-its-data"]',
    "failing": "expect = { steps = 3 }",
    "follows": 'matches = "config"',
    "compared": 'matches = "reference"',
}
CHECKS = """
def within_limit(result):
    return open("outside/checked/limit.txt").read() is not None

def edit_and_undo(result):
    for text in ("a = 2\\n", "a = 1\\n"):
        with open("projects/edit-undone/table.bin", "w") as file:
            file.write(text)
"""


class Projects:
    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text="a = 1\n"):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def write_binary_inputs(self, value):
        outside = self.folder / "outside"
        torch.save(torch.full([2], value), outside / "data/data.pt")
        save_file({"w": torch.full([2], value)}, outside / "safe-open/weights")
        if TORCHSCRIPT:
            torch.jit.save(torch.jit.trace(torch.nn.Linear(value, 1), torch.ones(value)), outside / "jit-load/model.pt")
        with closing(sqlite3.connect(outside / "sqlite/data.db")) as database:
            database.executescript(f"create table if not exists samples (x); insert into samples values ({value})")
        (outside / "link-and-parent/current").unlink(missing_ok=True)
        (outside / "link-and-parent/current").symlink_to(f"{value}/inner")

    def starts(self):
        return {(path.parts[-3], path.stat().st_ctime_ns) for path in self.folder.glob("out/**/records/manifest.json")}

    def run(self, *flags, env=None):
        """The run, and the tests whose jobs started."""
        before = self.starts()
        run = run_tests(self.folder / "out", "--suite", "suite.toml", *flags, cwd=self.folder, env=env)
        return run, {name for name, _ in self.starts() - before}


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    """Each test leaves it with all its passes standing, but for the last."""
    projects = Projects(folder := tmp_path_factory.mktemp("changed"))
    suite = '[suite]\nscript = "code/depends.py"\nngpu = 1\n'
    for name in NAMES:
        cwd = "projects/in-repository/sub" if name == "in-repository" else f"projects/{name}"
        (folder / cwd).mkdir(parents=True)
        (folder / "outside" / name).mkdir(parents=True)
        more = f" --model={folder}/outside/argument" if name == "argument" else ""
        more += f" --data={folder}/outside/{name}" if name == "locks-its-data" else ""
        suite += entry(name, f"{name} {folder}/outs{more}", f'cwd = "{cwd}"', KEYS.get(name, ""))
    for name in [
        *EDITED_TEXTS.values(),
        *(f"outside/link-and-parent/{value}/{name}" for value in (1, 2) for name in ("config.toml", "inner/x")),
        "outside/edited-meanwhile/counter.txt",
        "projects/edit-undone/table.bin",
        "projects/deleted/assets/table.bin",
        "projects/in-repository/.git/HEAD",
        "projects/in-repository/.venv/pyvenv.cfg",
    ]:
        projects.write(name)
    projects.write("suite.toml", suite)
    projects.write("code/extras.py", CHECKS)
    projects.write("code/early.py", f"open('{folder}/{EDITED_TEXTS['preloaded']}').close()\n")
    shutil.copy(Path(__file__).parent / "programs" / "depends.py", folder / "code")
    (folder / "projects/behind-a-link/assets").symlink_to(folder / "outside/behind-a-link")
    (folder / "projects/native/loop").symlink_to(".")
    (folder / "projects/in-large-folder/data").mkdir()
    for number in range(MOST_FILES + 1):
        os.mknod(folder / f"projects/in-large-folder/data/{number}")
    projects.write_binary_inputs(1)
    (folder / "out").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder / "code"), prepend=os.pathsep)  # The warm server must find early.py.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        projects.first, _ = projects.run()
        assert statuses(projects.first.result) == dict.fromkeys(NAMES, "passed") | {"failing": "failed"}
        assert not any("preload" in warning for warning in projects.first["preloaded"].warnings)
        yield projects


def test_with_nothing_changed_no_job_starts_and_nothing_slow_is_imported(projects):
    for name in [
        EDITED_TEXTS["config"],  # The same content again.
        EDITED_TEXTS["native"],
        "outside/config/unrelated.txt",
        "projects/in-repository/.git/index",
        "projects/in-repository/.venv/bin/tool",
        "projects/in-repository/another_output_folder/.titan-test.json",
    ]:
        projects.write(name)
    program = (
        "import sys; sys.modules.update(torch=None, numpy=None, submitit=None);"
        "from torchtitan_lite.cli.main import main; sys.exit(main())"
    )
    flags = ["--suite", "suite.toml", "--device", "cpu", "--changed", "--exclude", ",".join(ALWAYS_RUN)]
    before, log = projects.starts(), projects.folder / "projects/reference/run.log"
    with log.open("w") as output:
        process = subprocess.run(
            [sys.executable, "-c", program, "run", "out", *flags],
            cwd=projects.folder,
            env={**os.environ, "TERM": "another", "SSH_TTY": "/dev/pts/99"},
            stdout=output,
            stderr=output,
        )
    printed = log.read_text()
    log.unlink()
    assert process.returncode == 0 and "runs again" not in printed, printed
    assert projects.starts() == before
    tests = load_results(projects.folder / "out").tests
    assert all(test.cached and test.checks == projects.first[test.name].checks for test in tests)
    assert not any(test.cached for test in projects.first.result.tests)


@pytest.fixture(scope="module")
def after_edits(projects):
    projects.write_binary_inputs(2)
    for name in [*EDITED_TEXTS.values(), *NEW_TEXTS.values()]:
        projects.write(name, "a = 2\n")
    (projects.folder / "projects/deleted/assets/table.bin").unlink()
    file = projects.folder / "out/old/records/reuse.json"
    stored = json.loads(file.read_text())
    del stored["projects"]
    stored["inputs"].append(["search", str(projects.folder), "0"])
    file.write_text(json.dumps({**stored, "version": 1, "imports": []}))
    return projects.run("--changed")


@pytest.mark.parametrize("name", [*CHANGED, *ALWAYS_RUN, "follows"])
def test_each_edit_is_noticed(after_edits, name):
    assert name in after_edits[1]


def test_the_other_passes_stand_and_each_rerun_has_its_reason(projects, after_edits):
    run, started = after_edits
    assert {test.name for test in run.result.tests if test.cached} == set(NAMES) - started == {"reference", "compared"}
    assert statuses(run.result) == statuses(projects.first.result)
    for name in ("module", "native", "tested-for"):
        assert f"{name} runs again: {projects.folder / (EDITED_TEXTS | NEW_TEXTS)[name]} changed" in run.process.stdout
    assert "table.bin changed during its last run" in run.process.stdout


def test_editing_one_test_runs_one_job_even_if_its_reference_is_not_selected(projects):
    edited = (projects.folder / "suite.toml").read_text().replace('overrides = ["compared ', 'overrides = ["compared2 ')
    projects.write("suite.toml", "# Every entry moves down.\n" + edited)
    run, started = projects.run("--changed", "--test", "compared,module")
    assert started == {"compared"} and run.check("compared", "matches").passed
    assert run["module"].cached and run["module"].suite_line == projects.first["module"].suite_line + 1


def test_a_variable_is_noticed_and_so_is_a_reference_that_ran_without_its_test(projects):
    for test, variable in {"reference": "RUNNER_LR", "module": "TERMINAL_REWARD"}.items():
        run, started = projects.run("--changed", "--test", test, env={variable: "0.2"})
        assert started == {test} and f"the variable {variable} changed" in run.process.stdout
    run, started = projects.run("--changed", "--test", "compared")
    assert started == {"reference", "compared"} and run["compared"].status == "passed"


def test_a_file_saved_just_before_a_run_did_not_change_during_it(tmp_path):
    file = Input("file", str(tmp_path / "train.py"))
    Path(file.path).write_text("before")
    disk = Disk(tmp_path / "out")
    assert not disk.changed_during_run(disk.state(file))
    Path(file.path).write_text("during")
    assert disk.changed_during_run(disk.state(file))
