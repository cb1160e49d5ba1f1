"""Which files a process reads and writes, as Python's audit events show them.

Writes tell the runner which files it may delete. Reads tell `--changed` what a test depends on beyond its project.
Ranks import this module, so it uses the standard library only.
"""

import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote, urlsplit

from torchtitan_lite.core.folders import RECORDS

Kind = Literal["start", "read", "write", "append", "rename", "listing", "package", "unseen"]

PACKAGE_FOLDER = str(Path(__file__).parent.parent)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = re.compile(r"(.*/(?:site|dist)-packages)(?:/([^/]+)|$)")
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_NEW_INTERPRETERS = ("multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver")
_JOURNALS = f"{RECORDS}/**/run*/accesses.*"


class Access(NamedTuple):
    time: float
    kind: Kind
    subject: str
    """An absolute path. For `start` the interpreter, and for `unseen` the reason."""
    target: str = ""
    """Where `rename` moved it."""


class Watcher:
    """Collects accesses in memory, which forks inherit, until `write_to` names a journal."""

    def __init__(self) -> None:
        self.accesses: list[Access] = []
        self._seen: set[tuple[str, str, str]] = set()
        self._modules: set[str] = set()
        self._journal: str | None = None
        self._ignored = _ignored_folders()
        self.holds_secret: Callable[[str], bool] = lambda path: False
        self.handlers: dict[str, Callable[..., None]] = {
            "open": self._open,
            "import": self._import,
            "os.listdir": self._list,
            "os.scandir": self._list,
            "os.rename": lambda source, target, *_: self.note_path("rename", source, target),
            "os.link": lambda _source, target, *_: self.note_path("write", target),
            "os.symlink": lambda _source, target, *_: self.note_path("write", target),
            "sqlite3.connect": self._open_database,
            "ctypes.dlopen": lambda path: self.note_path("read", path if os.sep in str(path) else None),
            **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"), self._start_program),
        }

    def write_to(self, records: Path) -> None:
        """`records` is a job's folder of records. The runner's own files around it are ignored."""
        self._ignored = (*self._ignored, *_ignored_folders(), f"{records.parent.parent}{os.sep}")
        self.note("start", sys.executable)
        self.note_modules()
        records.mkdir(parents=True, exist_ok=True)
        self._journal = str(records / f"accesses.{os.urandom(6).hex()}")
        self._append([one for one in self.accesses if not self._is_ignored(one)], os.O_CREAT)

    def _is_ignored(self, access: Access) -> bool:
        return access.kind not in ("start", "package") and self._in_ignored_folder(access.subject)

    def _in_ignored_folder(self, path: str) -> bool:
        return (path + os.sep).startswith(self._ignored) and not _INSTALLED.match(path)

    def note_modules(self) -> None:
        """Those that were imported before anyone watched, such as a warm server's."""
        for name in sys.modules.keys() - self._modules:
            self._modules.add(name)
            with suppress(AttributeError):  # A lazy module would act on a plain lookup.
                self.note_path("read", object.__getattribute__(sys.modules.get(name), "__dict__").get("__file__"))
        for folder in sys.path:
            self.note_path("listing", folder)

    def note_path(self, kind: Kind, path: object, target: object = "") -> None:
        if not isinstance(path, str | bytes | os.PathLike) or not isinstance(target, str | bytes | os.PathLike):
            return  # An open file or its descriptor.
        name = os.fsdecode(path)
        if name.endswith(".pyc") and "__pycache__" in name:
            with suppress(ValueError):
                name = source_from_cache(name)
        if ".." in name.split(os.sep):
            # Where `..` leads depends on the links before it, and they may move.
            as_given, name = os.path.join(os.getcwd(), name), os.path.realpath(name)
            if kind in ("read", "listing") and not self._in_ignored_folder(name) and not _INSTALLED.match(as_given):
                self.note(kind, as_given)
        name = os.path.abspath(name)
        if installed := _INSTALLED.match(name):
            self.note("listing", installed[1])
            if installed[2] and not installed[2].endswith(("-info", "__pycache__")):
                self.note("package", installed[0])
        elif name.startswith(PACKAGE_FOLDER + os.sep):
            self.note("package", PACKAGE_FOLDER)
        elif "__pycache__" not in name and not self._in_ignored_folder(name):
            self.note(kind, name, os.path.abspath(os.fsdecode(target)) if target else "")

    def note(self, kind: Kind, subject: str, target: str = "") -> None:
        if (kind, subject, target) not in self._seen:
            self._seen.add((kind, subject, target))
            if kind in ("read", "listing") and self.holds_secret(subject):
                kind, subject = "unseen", "it reads a path that holds a secret"
            access = Access(time.time(), kind, subject, target)
            if self._journal:
                self._append([access])
            else:
                self.accesses.append(access)

    def _append(self, accesses: list[Access], flags: int = 0) -> None:
        """The file is opened each time, since the program may close descriptors that it does not know."""
        assert self._journal
        try:
            with open(os.open(self._journal, os.O_WRONLY | os.O_APPEND | flags, 0o666), "wb") as file:
                file.write("".join(json.dumps(access) + "\n" for access in accesses).encode())
        except OSError:
            with suppress(OSError):  # The runner notices a missing journal, but not a missing line.
                os.unlink(self._journal)

    def _open(self, path: object, _mode: object, flags: int) -> None:
        if flags & (os.O_TRUNC | os.O_EXCL):
            self.note_path("write", path)
            return
        if flags & os.O_ACCMODE != os.O_WRONLY:
            self.note_path("read", path)
        if flags & os.O_ACCMODE != os.O_RDONLY:
            self.note_path("append", path)

    def _import(self, name: str, extension_file: str | None, *_: object) -> None:
        self.note_path("read", extension_file)
        if name in _NEW_INTERPRETERS:
            self.note("unseen", "it starts new interpreters through multiprocessing")

    def _list(self, path: object) -> None:
        self.note_path("listing", "." if path is None else path)

    def _open_database(self, database: str | bytes | os.PathLike[str]) -> None:
        """SQLite keeps its latest changes in a second file."""
        name = os.fsdecode(database)
        name = unquote(urlsplit(name).path) if name.startswith("file:") else name
        for suffix in ("", "-wal") if name not in ("", ":memory:") else ():
            self.note_path("read", name + suffix)

    def _start_program(self, *_: object) -> None:
        """Libraries start compilers and ask about the machine. A program of the user's may read anything."""
        frame = sys._getframe(2)
        while frame.f_back and _is_standard(frame.f_code.co_filename):
            frame = frame.f_back
        file = frame.f_code.co_filename
        if not _INSTALLED.match(file) and not file.startswith(PACKAGE_FOLDER + os.sep):
            self.note("unseen", f"{os.path.basename(file)} starts another program")


def _is_standard(file: str) -> bool:
    return file.startswith((_STANDARD_LIBRARY, "<frozen")) and not _INSTALLED.match(file)


def _ignored_folders() -> tuple[str, ...]:
    caches = (os.path.abspath(os.environ[name]) + os.sep for name in _CACHE_VARIABLES if os.environ.get(name))
    return ("/proc/", "/sys/", "/dev/null/", "/dev/urandom/", "/dev/shm/sem.", _STANDARD_LIBRARY, *caches)


_handlers: dict[str, Callable[..., None]] = {}
_watcher: Watcher | None = None
_only_thread: int | None = None
_has_hook = False


def audit_hook(event: str, args: tuple[Any, ...]) -> None:
    """Python calls this for every audit event, even for each `id()`, so it must return fast."""
    if event in _handlers and _only_thread in (None, threading.get_ident()):
        try:
            _handlers[event](*args)
        except Exception as error:  # It would surface in the program's own call.
            if _watcher:
                _watcher.note("unseen", f"an access could not be recorded: {type(error).__name__}")


def watch() -> Watcher:
    """Watch this process and its forks from now on."""
    global _watcher, _has_hook
    _watcher = _watcher or Watcher()
    _handlers.update(_watcher.handlers)
    if not _has_hook:  # A hook cannot be removed.
        _has_hook = True
        sys.addaudithook(audit_hook)
    return _watcher


def note_modules_for_forks() -> None:
    """A warm server goes through its thousands of modules once, so that no rank has to."""
    global _watcher
    _watcher = _watcher or Watcher()
    _watcher.note_modules()


@contextmanager
def watching_this_thread() -> Iterator[Watcher]:
    """For code of the user's that runs inside the runner."""
    global _watcher, _only_thread
    _only_thread = threading.get_ident()
    try:
        yield watch()
    finally:
        _handlers.clear()
        _watcher = _only_thread = None


def take_journals(folder: Path) -> list[Access]:
    """The accesses of a test's jobs, in order of time. The journals are deleted."""
    accesses = []
    for path in list(folder.glob(_JOURNALS)):
        for line in path.read_bytes().splitlines():
            try:
                accesses.append(Access(*json.loads(line)))
            except (ValueError, TypeError):
                accesses.append(Access(0.0, "unseen", "a rank's list of files is damaged"))
        path.unlink()
    return sorted(accesses, key=lambda access: access.time)


def written_files(accesses: list[Access]) -> set[str]:
    """Real paths, after any renames."""
    written: set[str] = set()
    for access in accesses:
        if access.kind in ("write", "append"):
            written.add(_real(access.subject))
        elif access.kind == "rename":
            source, target = _real(access.subject), _real(access.target)
            moved = [source] if source in written else [path for path in written if path.startswith(source + os.sep)]
            written.update(target + path.removeprefix(source) for path in moved)
    return written


def _real(path: str) -> str:
    """A link itself is not followed."""
    parent, name = os.path.split(path)
    return os.path.join(os.path.realpath(parent), name)
