"""The files and variables that a test reads or names, and digests that show when one has changed."""

import hashlib
import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from torchtitan_lite.core.file_access import PACKAGE_FOLDER, Access
from torchtitan_lite.core.secrets import is_secret

Kind = Literal["file", "listing", "package", "tree", "native", "sizes"]
"""A file's content; a folder's names; every file of an installed package, or of a folder that an argument names; a
folder's files in formats that libraries read outside Python; the sizes of a package's files, which another machine's
install shares."""

MOST_FILES = 10_000
"""Every passed test pays for its digests, so a larger data set means that the test is never reused."""
LARGEST_HASHED = 2 * 2**20
_CLOCK_TICK_SECONDS = 0.02
NATIVE_SUFFIXES = (
    ".safetensors",
    ".parquet",
    ".arrow",
    ".feather",
    ".h5",
    ".hdf5",
    ".gguf",
    ".model",
    "tokenizer.json",
)
NEVER_INPUTS = frozenset({"__pycache__", ".git", ".pytest_cache", ".mypy_cache", ".ruff_cache"})
# They differ from one terminal or command to the next. Whole names only: `TERMINAL_REWARD` is the user's.
_VOLATILE_VARIABLES = frozenset(
    {"_", "OLDPWD", "SHLVL", "PS1", "COLUMNS", "LINES", "LS_COLORS", "COLORTERM", "NO_COLOR", "DISPLAY", "WINDOWID"}
    | {"TERM", "TERM_PROGRAM", "TERM_PROGRAM_VERSION", "TERM_SESSION_ID", "TMUX", "TMUX_PANE", "STY", "GPG_TTY"}
    | {"SSH_AUTH_SOCK", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY", "XDG_SESSION_ID", "DBUS_SESSION_BUS_ADDRESS"}
    | {"VSCODE_IPC_HOOK_CLI", "VSCODE_GIT_IPC_HANDLE", "PYTEST_CURRENT_TEST"}
)


class Input(NamedTuple):
    kind: Kind
    path: str


class State(NamedTuple):
    digest: str
    changed_ns: int = 0


class TooManyFiles(Exception):
    pass


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:24]


def relevant_variables() -> dict[str, str]:
    """Any other variable may be read, also outside Python, so all of them count."""
    return {name: value for name, value in sorted(os.environ.items()) if name not in _VOLATILE_VARIABLES}


def variable_hints(variables: Mapping[str, str]) -> dict[str, str]:
    """Enough to name the variable that changed, and too little to recover its value."""
    return {name: "" if is_secret(name) else digest(value)[:3] for name, value in variables.items()}


def inputs_of(accesses: Sequence[Access], texts: Iterable[str], cwd: Path) -> dict[Input, bool]:
    """Each input, and whether the jobs wrote it before they read it. `texts` are arguments and values of variables."""
    found = {Input("package", PACKAGE_FOLDER): False}
    written: set[str] = set()
    for _, kind, path, target in accesses:
        if kind in ("write", "rename"):
            written.add(target or path)
        elif kind in ("read", "start"):
            found.setdefault(Input("file", path), path in written)
            found.setdefault(Input("native", os.path.dirname(path)), False)
        elif kind in ("listing", "package"):
            found.setdefault(Input(kind, path), False)
    # A library may read these outside Python.
    for name in {part for text in texts for part in (text, text.partition("=")[2]) if part and "\0" not in part}:
        path = str(cwd / os.path.expanduser(name))
        if os.path.isfile(path) or os.path.isdir(path):
            found.setdefault(Input("file" if os.path.isfile(path) else "tree", path), False)
    return found


class Disk:
    """The state of inputs. Create it before any process that reads them starts."""

    def __init__(self, out: Path) -> None:
        self._out = os.path.realpath(out)
        self._started_ns = time.time_ns()
        time.sleep(_CLOCK_TICK_SECONDS)  # Times of files lag by up to a tick. After it, a change is surely later.
        self._trees: dict[Input, State | None] = {}
        self._contents: dict[tuple[int, ...], str] = {}

    def changed_during_run(self, state: State) -> bool:
        return state.changed_ns >= self._started_ns

    def state(self, one: Input) -> State:
        kind, path = one
        try:
            if kind == "file":
                return self._file(path)
            if kind in ("package", "tree", "sizes"):
                return self._tree(one)
            names = sorted(set(os.listdir(path)).difference(NEVER_INPUTS))
            if kind == "listing":
                return State(digest(names), self._listing_changed_ns(path, names))
            return self._stamps(os.path.join(path, name) for name in names if name.endswith(NATIVE_SUFFIXES))
        except OSError as error:
            return State(type(error).__name__)

    def _listing_changed_ns(self, path: str, names: list[str]) -> int:
        """A first import creates `__pycache__`, which changes the folder but none of the names that count."""
        with suppress(FileNotFoundError):
            if os.stat(os.path.join(path, "__pycache__")).st_ctime_ns >= self._started_ns:
                return max((os.lstat(os.path.join(path, name)).st_ctime_ns for name in names), default=0)
        return os.stat(path).st_ctime_ns

    def _tree(self, one: Input) -> State:
        """Read once a run. After a later change the digest is out of date, so the test runs again."""
        if one not in self._trees:
            paths = list(islice(self._walk(one.path), MOST_FILES + 1 if one.kind == "tree" else None))
            is_too_large = one.kind == "tree" and len(paths) > MOST_FILES
            self._trees[one] = None if is_too_large else self._stamps(paths, only_sizes=one.kind == "sizes")
        if (state := self._trees[one]) is None:
            raise TooManyFiles(one.path)
        return state

    def _file(self, path: str) -> State:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            # A pipe gives other bytes each time.
            return State("no file", time.time_ns() if stat.S_ISFIFO(status.st_mode) else 0)
        if status.st_size > LARGEST_HASHED:
            return self._stamps([path])
        return State(digest(os.path.realpath(path), self.content(path, status)), status.st_ctime_ns)

    def content(self, path: str, status: os.stat_result) -> str:
        """The digest of a regular file."""
        key = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
        if key not in self._contents:
            try:
                self._contents[key] = hashlib.sha256(Path(path).read_bytes()).hexdigest()[:24]
            except OSError as error:
                return type(error).__name__
        return self._contents[key]

    def _stamps(self, paths: Iterable[str], only_sizes: bool = False) -> State:
        """Unlike the time of modification, the time of change cannot be set back."""
        stamps = []
        for path in paths:
            with suppress(FileNotFoundError):  # A link may lead nowhere.
                status = os.stat(path)
                stamps.append((path, status.st_ino, status.st_size, status.st_ctime_ns))
        compared = [(path, size) for path, _, size, _ in stamps] if only_sizes else stamps
        return State(digest(sorted(compared)), max((stamp[-1] for stamp in stamps), default=0))

    def _walk(self, root: str) -> Iterator[str]:
        if not os.path.isdir(root):
            yield root
        seen = {_identity(self._out)}
        for parent, subfolders, names in os.walk(root, followlinks=True):
            # torch ships some 9,000 C++ headers, which no rank imports.
            if (identity := _identity(parent)) in seen or parent.endswith("-packages/torch/include"):
                subfolders.clear()
                continue
            seen.add(identity)
            subfolders[:] = sorted(name for name in subfolders if name not in NEVER_INPUTS)
            prefix = os.path.join(parent, "")
            yield from [prefix + name for name in names]


def _identity(folder: str) -> tuple[int, int] | None:
    """Far cheaper than its real path."""
    try:
        status = os.stat(folder)
    except OSError:
        return None
    return status.st_dev, status.st_ino
