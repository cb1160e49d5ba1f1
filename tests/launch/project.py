"""A user's project, with files that no test may harm."""

import os
import sys
from pathlib import Path

from tests.launch.programs import restricted
from torchtitan_lite.core.manifest import load
from torchtitan_lite.core.outcome import JobOutcome

PROGRAM = Path(__file__).parent / "programs" / "touches_files.py"
USERS = "the user's"
CHECK = """
from pathlib import Path

def sees_changes(result):
    assert (result.output_dir / "records" / "manifest.json").exists()
    return Path("last.pt").read_text() == "new\\n" and not Path("ckpt/step1.pt").exists()
"""
FILES = [
    *(f"project/{name}" for name in ("ckpt/step1.pt", "old/sub/a.txt", "notes.txt", "counter.txt", "outputs/mine.txt")),
    *("project/team/plan.txt", "project/team/deep/a.txt", "beside.txt", ".cache/hub.txt"),
    *(f"project/data/{number}" for number in range(1500)),
    *(f"elsewhere/{name}" for name in ("data.txt", "folder/a.txt", "allowed/a.txt", "allowed/b.txt")),
]


def entry(name, habit=None, *lines):
    arguments = f"args = ['{habit or name}', '{{output_dir}}']"
    return "\n".join(["[[test]]", f"name = '{name}'", f"script = '{PROGRAM}'", arguments, *lines, ""])


def rotating(name, *lines):
    return entry(name, "rotate", "ngpu = 2", "runs = [[], ['second']]", "checks = ['extras.py:sees_changes']", *lines)


def level_of(run, name):
    return load(JobOutcome, run.out / name / "records/run1/outcome.json").isolation


class Project:
    """`home` must not be below a temporary folder, unless only the working directory matters."""

    def __init__(self, home, uid=None):
        self.home, self.uid = home, os.getuid() if uid is None else uid
        self.cwd, self.elsewhere = home / "project", home / "elsewhere"
        for name in FILES:
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(USERS)
        (self.cwd / "ckpt" / "best.pt").write_text(USERS + " " * 100_000)
        (self.cwd / "extras.py").write_text(CHECK)
        (self.cwd / "link").symlink_to(self.elsewhere)
        if self.uid != os.getuid():
            # As in a team's folder, some files have a group that is not the user's first.
            for path in (home, *home.rglob("*")):
                os.lchown(path, uid, restricted.TEAM if "team" in path.relative_to(home).parts else uid)
        self._before = self._contents()

    @property
    def env(self):
        paths = {"HOME": self.home, "ELSEWHERE": self.elsewhere, "HF_HOME": self.home / "hub"}
        caches = {"XDG_CACHE_HOME": self.home / ".cache", "USER": "someone", "USER_ID": self.uid}
        return {name: str(value) for name, value in (paths | caches).items()}

    def prefix(self, level):
        return [sys.executable, restricted.__file__, level, str(self.uid)]

    def changed(self):
        """The files that differ from the start, but for the runner's."""
        return {name for name, _ in self._before.items() ^ self._contents().items()}

    def _contents(self):
        files = {str(path.relative_to(self.home)): path for path in self.home.rglob("*") if path.is_file()}
        runners = ("project/outputs/run/", "project/out/", "project/suite.toml", "project/runner.log", ".cache/torch")
        return {
            name: path.read_bytes()
            for name, path in files.items()
            if not name.startswith(runners) and "__pycache__" not in name
        }
