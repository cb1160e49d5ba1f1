"""`--watch`, through the real command. Each test saves files, and reads the rounds that follow."""

import fcntl
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import termios
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import pytest

from tests.cli.test_try import PROGRAMS
from tests.cli.test_try_resume import ONLY_THE_RESUME
from tests.helpers import COMMAND, ONE_SERVER, titan_test
from torchtitan_lite.results.storage import load_results

IDLE = "Waiting for a save"
PATIENCE = 600

TRAIN = """
import importlib, os, pathlib, sys, time
import torch
import installed, preloaded

name, outside = sys.argv[1], pathlib.Path(os.environ["OUTSIDE"])
own = importlib.import_module(name)
values = [own.OK, preloaded.OK, installed.OK, (outside / "data.txt").read_text() == "1"]
for written in (pathlib.Path(f"notes/{name}.yaml"), pathlib.Path("private.yaml"), outside / f"{name}.txt"):
    written.write_text(str(time.time()))
    written.read_text()
if pathlib.Path("notes/hold").exists():
    pathlib.Path("notes/held").touch()
    while pathlib.Path("notes/hold").exists():
        time.sleep(0.02)
assert all(values), values
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    optimizer.zero_grad()
    model(torch.randn(4, 2)).square().mean().backward()
    optimizer.step()
"""
# It notes each of its imports. While `slow` exists, the import goes on after the value has been read.
PRELOADED = """
import os, time
OK = {}
with open(os.environ["OUTSIDE"] + "/imports", "a") as file:
    file.write("x")
while os.path.exists(os.environ["OUTSIDE"] + "/slow"):
    time.sleep(0.02)
"""
SUITE = """
[suite]
script = "train.py"
ngpu = 1
preload = ["preloaded", "installed"]
writes = ["notes"]

[[test]]
name = "a"
overrides = ["a"]

[[test]]
name = "b"
overrides = ["b"]
checks = ["checks.py:check"]
"""
CHECK = "def check(result):\n    return {}\n"


@dataclass
class Round:
    text: str
    tests: dict

    @property
    def started(self):
        """The jobs of the last run, in order."""
        return re.findall(r"^start +(\S+)", re.split(r"^run +\d", self.text, flags=re.M)[-1], re.M)

    @property
    def failed(self):
        return [name for name, test in self.tests.items() if test.status != "passed"]


class Session:
    def __init__(self, folder, out, words, env, terminal=None):
        self.folder, self.out, self.temporary = folder, folder / out, folder.parent / "tmp"
        self.temporary.mkdir(exist_ok=True)
        self.process = psutil.Popen(
            [*COMMAND, *words, "--watch", "--device=cpu"],
            cwd=folder,
            env={**os.environ, **ONE_SERVER, "TMPDIR": str(self.temporary), **env},
            stdin=terminal or subprocess.DEVNULL,
            start_new_session=bool(terminal),
            preexec_fn=terminal and (lambda: fcntl.ioctl(0, termios.TIOCSCTTY)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._lines = queue.SimpleQueue()
        threading.Thread(target=lambda: [*map(self._lines.put, self.process.stdout), self._lines.put("")]).start()

    def read_until(self, words):
        text = ""
        while line := self._lines.get(timeout=PATIENCE):
            text += line
            if words in line:
                return text
        pytest.fail(f"the command ended before it said {words!r}:\n{text}")

    def round(self):
        text = self.read_until(IDLE)
        print(text)
        return Round(text, {test.name: test for test in load_results(self.out).tests})

    def save(self, name, text):
        """As many editors do: write another file, and rename it."""
        path = self.folder / name
        (new := path.with_name(f".{path.name}.new")).write_text(text)
        new.replace(path)

    def edit(self, name, text):
        self.save(name, text)
        return self.round()

    def stop(self):
        """Returns the processes that it left."""
        children = self.process.children(recursive=True)
        self.process.send_signal(signal.SIGINT)
        assert self.process.wait(PATIENCE) == 130
        _, alive = psutil.wait_procs(children, 10)
        return [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]


@contextmanager
def watching(folder, out, *words, env=None, terminal=None):
    session = Session(folder, out, words, env or {}, terminal)
    try:
        yield session
        assert not session.stop() and not [*session.temporary.iterdir()]
    finally:
        if session.process.poll() is None:
            session.process.kill()
            session.process.wait()


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def make_project(root):
    files = {"train.py": TRAIN, "suite.toml": SUITE, "a.py": "OK = 1", "b.py": "OK = 1"}
    files |= {"checks.py": CHECK.format(True), "lib/preloaded.py": PRELOADED.format(1), "../outside/data.txt": "1"}
    files |= {"../site-packages/installed/__init__.py": "OK = 1", "notes/a.yaml": "", "notes/b.yaml": ""}
    for name, text in files.items():
        (path := (root / "project" / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return {"OUTSIDE": str(root / "outside"), "PYTHONPATH": f"{root}/project/lib:{root}/site-packages"}


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """Each test leaves it waiting, with both tests passed."""
    env = make_project(root := tmp_path_factory.mktemp("watch"))
    with watching(root / "project", "out", "run", "out", "--suite=suite.toml", "--jobs=1", env=env) as session:
        first = session.round()
        assert first.started == ["a", "b"] and not first.failed
        yield session


def imports(session):
    return len((session.folder / "../outside/imports").read_text())


def test_a_save_runs_only_the_tests_that_read_the_file_and_imports_no_library_again(session):
    before = imports(session)
    broken = session.edit("b.py", "OK = 0")
    assert (broken.started, broken.failed) == (["b"], ["b"]) and "b.py changed" in broken.text
    other = session.edit("a.py", "OK = 2")
    assert (other.started, other.failed) == (["a"], ["b"])
    (session.folder / "b.py").write_text("OK = 1")
    repaired = session.round()
    assert (repaired.started, repaired.failed) == (["b"], []) and imports(session) == before


def test_the_last_failure_starts_first(session):
    session.edit("b.py", "OK = 0")
    assert session.edit("train.py", TRAIN + "# edited").started == ["b", "a"]
    assert not session.edit("b.py", "OK = 1").failed


def test_a_second_save_within_a_second_is_not_hidden_by_bytecode(session):
    path = session.folder / "a.py"
    subprocess.run([sys.executable, "-m", "py_compile", path], check=True)
    (new := path.with_name(".new")).write_text("OK = 0")
    shutil.copystat(path, new)
    new.replace(path)
    assert session.round().failed == ["a"]
    assert not session.edit("a.py", "OK = 1").failed


def test_outputs_logs_and_the_files_of_editors_start_no_run_and_cost_no_pass(session):
    for name in (".a.py.swp", "a.py~", "4913", "watch.log", "out/extra.py"):
        (session.folder / name).write_text("")
    time.sleep(0.5)  # A round that they started would be read below.
    after = session.edit("a.py", "OK = 3")
    assert after.started == ["a"] and re.findall(r"^watch +(.*) changed", after.text, re.M) == ["a.py"]


def test_a_file_that_may_be_read_outside_python_costs_every_pass(session):
    (session.folder / "table.bin").write_text("")
    assert session.edit("a.py", "OK = 4").started == ["a", "b"]


def test_a_file_outside_the_project_is_watched(session):
    assert session.edit("../outside/data.txt", "0").failed == ["a", "b"]
    assert not session.edit("../outside/data.txt", "1").failed


def test_a_broken_suite_gives_its_error_and_a_repaired_one_is_loaded(session):
    broken = session.edit("suite.toml", SUITE + "[[test")
    assert "error: " in broken.text and "suite.toml" in broken.text and broken.failed == ["(start)"]
    longer = session.edit("suite.toml", SUITE + '[[test]]\nname = "c"\noverrides = ["a"]\n')
    assert (longer.started, longer.failed) == (["c"], [])
    assert list(session.edit("suite.toml", SUITE).tests) == ["a", "b"]


def test_an_edited_check_is_loaded_again(session):
    assert session.edit("checks.py", CHECK.format(False)).failed == ["b"]
    assert not session.edit("checks.py", CHECK.format(True)).failed


def test_a_save_drops_the_run_that_has_read_the_old_file(session):
    (hold := session.folder / "notes/hold").touch()
    session.save("a.py", "OK = 5")
    wait_for((session.folder / "notes/held").exists)
    session.save("a.py", "OK = 0")
    dropped = session.read_until("was dropped")  # The job still waits, so it would never end by itself.
    hold.unlink()
    assert not re.search(r"^passed +\[.*\] a\b", dropped, re.M) and session.round().failed == ["a"]
    assert not session.edit("a.py", "OK = 1").failed


@pytest.mark.parametrize(
    ("name", "text"), [("lib/preloaded.py", PRELOADED), ("../site-packages/installed/__init__.py", "OK = {}")]
)
def test_a_changed_module_of_the_servers_restarts_them(session, name, text):
    changed = session.edit(name, text.format(0))
    assert changed.failed == ["a", "b"] and "The warm servers start again" in changed.text
    assert not session.edit(name, text.format(1)).failed


def test_a_save_while_the_servers_import_the_file_is_no_false_pass_and_ctrl_c_ends_a_job(tmp_path):
    env = make_project(tmp_path)
    (slow := tmp_path / "outside/slow").touch()
    with watching(tmp_path / "project", "out", "run", "out", "--suite=suite.toml", "--test=a", env=env) as session:
        wait_for((tmp_path / "outside/imports").exists)
        session.save("lib/preloaded.py", PRELOADED.format(0))
        session.read_until("was dropped")
        slow.unlink()
        last = session.round()
        assert last.failed == ["a"] and not re.search(r"^passed", last.text, re.M)
        (session.folder / "notes/hold").touch()
        session.save("a.py", "OK = 2")
        wait_for((session.folder / "notes/held").exists)
    assert not (session.out / "_running").exists()


PYTHON_SUITE = """
import installed, names
from torchtitan_lite import OverrideDefinitions

def build_test_list():
    return [OverrideDefinitions([[name]], test_name=name, ngpu=1, script="train.py", writes=["notes"])
            for name in names.NAMES]
"""


def test_a_python_suite_follows_its_imports_and_enter_runs_every_test(tmp_path):
    env, folder = make_project(tmp_path), tmp_path / "project"
    (folder / "suite.py").write_text(PYTHON_SUITE)
    (folder / "names.py").write_text("NAMES = [")
    keyboard, terminal = os.openpty()
    with watching(folder, "out", "run", "out", "--suite=suite.py", env=env, terminal=terminal) as session:
        assert "SyntaxError" in session.read_until(IDLE)
        assert session.edit("names.py", "NAMES = ['a']").started == ["a"]
        assert session.edit("names.py", "NAMES = ['a', 'b']").started == ["b"]
        os.write(keyboard, b"\n")
        assert session.round().started == ["a", "b"]
        changed = session.edit("../site-packages/installed/__init__.py", "OK = 0")
        assert "titan-test starts again" in changed.text and changed.failed == ["a", "b"]
    for descriptor in (keyboard, terminal):
        os.close(descriptor)
    # The failures that --watch stored are no verdicts for --changed.
    titan_test("run", "out", "--suite=suite.py", "--device=cpu", "--changed", cwd=folder, env=env | ONE_SERVER)
    assert not any(test.cached for test in load_results(folder / "out").tests)


LATE_IMPORT = """
import importlib, os, torch
{}
assert importlib.import_module("installed").MODE is None
""" + TRAIN[TRAIN.index("model = ") :]


def test_a_library_that_the_servers_learned_to_preload_sees_a_variable_that_an_edit_sets(tmp_path):
    env, folder = make_project(tmp_path), tmp_path / "project"
    (tmp_path / "site-packages/installed/__init__.py").write_text("import os\nMODE = os.environ.get('MODE')")
    (folder / "train.py").write_text(LATE_IMPORT.format(""))
    (folder / "suite.toml").write_text('[[test]]\nname = "a"\nscript = "train.py"\nngpu = 1\npreload = ["auto"]')
    with watching(folder, "out", "run", "out", "--suite=suite.toml", env=env) as session:
        assert not session.round().failed
        harmless = session.edit("train.py", LATE_IMPORT.format("import json"))
        assert not harmless.failed and "start again" not in harmless.text
        assert session.edit("train.py", LATE_IMPORT.format("os.environ['MODE'] = 'fast'")).failed == ["a"]


def test_try_repeats_a_search_that_found_nothing_only_after_a_save_that_concerns_it(tmp_path):
    (folder := tmp_path / "project").mkdir()
    script = (PROGRAMS / "saves.py").read_text()
    (folder / "saves.py").write_text(script)
    (folder / "unused.py").touch()
    words = "try", "saves.py", "--steps=4", "--ngpu=1", "--set=env.STYLE=ignores", "--set=cuda_on_cpu=false"
    with watching(folder, "outputs/try", *words, *ONLY_THE_RESUME) as session:
        assert "Trying a resume" in session.round().text
        unrelated = session.edit("unused.py", "# edited")
        assert "Trying a resume" not in unrelated.text and "the weights did not come back" in unrelated.text
        repaired = session.edit("saves.py", script.replace('"ignores" in style', "False"))
        assert list(repaired.tests) == ["one_rank", "resume"] and not repaired.failed


def test_try_keeps_the_answers_of_its_searches_and_compares_with_a_revision(tmp_path):
    (folder := tmp_path / "project").mkdir()
    # Neither the first guess at `--resume` nor that for one rank's batch fits this script.
    script = (PROGRAMS / "saves.py").read_text()
    script = script.replace("torch.manual_seed(0)", "if dist.get_world_size() == 1: import alone\ntorch.manual_seed(0)")
    (folder / "alone.py").touch()
    (folder / "saves.py").write_text(script)
    for words in ("init", "add .", "-c user.name=t -c user.email=t@example.org commit -m start"):
        subprocess.run(["git", *words.split()], cwd=folder, check=True, capture_output=True)
    words = ["try", "saves.py", "--steps=4", "--against=HEAD", "--set=env.STYLE=takes_a_folder"]
    words += ["--set=replay=false", "--set=cuda_on_cpu=false"]
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    with watching(folder, "outputs/try", *words, env=env) as session:
        first = session.round()
        assert list(first.tests) == ["two_ranks", "resume"] and not first.failed
        assert first.text.count("Trying a resume") == 2 and first.text.count("@taped.one_rank") == 2
        second = session.edit("saves.py", script + "# edited\n")
        assert list(second.tests) == ["two_ranks", "resume"] and not second.failed
        assert second.text.count("Trying a resume") == 1 and second.text.count("@taped.one_rank") == 1
        assert "two_ranks@old" in first.started and "two_ranks@old" not in second.started
        only_one_rank = session.edit("alone.py", "raise SystemExit('planted')")
        assert "two_ranks" in only_one_rank.started and "two_ranks" in only_one_rank.failed
        changed = session.edit("saves.py", script.replace("AdamW(net.parameters()", "AdamW(net.parameters(), 0.5"))
        assert changed.tests["two_ranks"].change.verdict == "changed"
    assert not [*(tmp_path / "cache").glob("*/revisions-*/*")]


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("run out --suite missing.toml", "missing.toml"),
        ("run out --dry-run", "--watch does not work with --dry-run"),
        ("try train.py --write suite.toml", "then use `run --watch`"),
    ],
)
def test_what_no_save_can_repair_is_refused(tmp_path, words, error):
    (tmp_path / "train.py").touch()
    process = titan_test(*words.split(), "--watch", cwd=tmp_path, timeout=PATIENCE)
    assert process.returncode == 2 and error in process.stderr
