"""Which paths a test may change. Every path here is absolute, with its links resolved."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

Rule = Literal["private", "own", "shared", "protected"]
"""Changes that only the test sees; the test's folder; changes that everyone sees; no change to what exists."""

_ALWAYS_SHARED = ("/dev", "/proc", "/sys", "/tmp", "/var/tmp", "/run/lock")
_CACHES_IN_HOME = (".cache", ".triton", ".nv")
_SHARED_VARIABLES = (
    *("TMPDIR", "TEMP", "TMP", "XDG_RUNTIME_DIR"),
    *("HF_HOME", "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "MPLCONFIGDIR"),
)


class Policy(NamedTuple):
    cwd: str
    out: str
    own: str
    """The test's folder."""
    staging: str
    """The folder that the probe writes to."""
    store: str
    """Holds the test's changes, from its first job to its verdict."""
    hidden: list[str]
    """The names in `out` that a job does not see: the runner's files, and the folders of the run's other tests."""
    writes: list[str]
    named: list[str]
    """Paths that the test's arguments and variables may name. New files are likely to appear there."""
    shared: list[str]
    """Temporary folders, devices and caches. `on_this_machine` fills them in."""
    is_private: bool = False
    """Whether the temporary folders and the home's cache are private too."""
    private: Sequence[str] = ()
    """For a job on another revision: the working tree, and the revision's copy, which has links into it."""

    def on_this_machine(self, env: Mapping[str, str]) -> "Policy":
        home = os.path.realpath(env.get("HOME") or os.path.expanduser("~"))
        values = [value for name, value in env.items() if name in _SHARED_VARIABLES or "CACHE" in name]
        paths = [*_ALWAYS_SHARED, *(os.path.join(home, name) for name in _CACHES_IN_HOME), *values]
        shared = {os.path.realpath(path) for path in paths if os.path.isabs(path)} - {"/", home, self.cwd, self.out}
        return self._replace(shared=sorted(shared), named=sorted({*self.named, home}))

    @property
    def hidden_paths(self) -> set[str]:
        return {os.path.join(self.out, name) for name in self.hidden}

    @property
    def scratch(self) -> list[str]:
        """The shared folders in which a script may keep its checkpoints."""
        temporary = [os.environ.get(name, "") for name in ("TMPDIR", "XDG_CACHE_HOME")]
        folders = {"/tmp", "/var/tmp", os.path.expanduser("~/.cache"), *filter(os.path.isabs, temporary)}
        return [
            path for path in map(os.path.realpath, folders) if path in self.shared and not is_inside(path, ["/dev"])
        ]

    def rule(self, path: str) -> Rule:
        """The rule of the innermost folder that has one. `writes` also covers a working directory inside it."""
        rules: dict[str, Rule] = dict.fromkeys(self.shared, "shared")
        rules |= dict.fromkeys(self.private, "private")
        if not is_inside(self.cwd, self.writes):
            rules[self.cwd] = "private"
        if self.is_private:
            rules |= dict.fromkeys(self.scratch, "private")
        rules |= dict.fromkeys(self.writes, "shared")
        rules |= {self.out: "private", self.own: "shared" if self.own in self.writes else "own"}
        while path not in rules and path != "/":
            path = os.path.dirname(path)
        return rules.get(path, "protected")


def is_inside(path: str, folders: Iterable[str]) -> bool:
    """Whether the path is one of the folders, or below one."""
    return os.path.join(path, "").startswith(tuple(os.path.join(folder, "") for folder in folders))


def nearest_folder(path: str) -> str:
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path
