"""Code that a warm server or the runner itself has imported, and that has changed since."""

import importlib.util
import linecache
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from glob import escape
from itertools import takewhile
from pathlib import Path

from torchtitan_lite.core.file_access import PACKAGE_FOLDER, Access
from torchtitan_lite.launch.isolation.policy import is_inside
from torchtitan_lite.runner.inputs import NEVER_INPUTS, Disk, Input, Kind, State, digest
from torchtitan_lite.runner.watch.saves import changed_since

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_IMPORT = re.compile(r"^\s*(?:from|import)\s+([\w.]+)", re.MULTILINE)
_SETS_UP_IMPORTS = re.compile(r"\benviron(\[.*\] *=[^=]|\.(update|setdefault|pop))|\b(putenv|load_dotenv|sys\.path)\b")
_KINDS: dict[str, Kind] = {"read": "file", "package": "package", "listing": "listing"}


class ServerInputs:
    """What the warm servers have read. Create it before they start."""

    def __init__(self, is_output: Callable[[str], bool], started_ns: int) -> None:
        self.contexts = ImportContexts()
        self._variables = dict(os.environ)
        self._is_output = is_output
        self._started_ns = started_ns
        self._digests: dict[Input, str] = {}

    def add(self, accesses: Sequence[Access], disk: Disk) -> str | None:
        """Returns a file that the servers of this job may hold in an outdated state.

        A rank's journal begins with what its server read before the fork.
        """
        inherited = takewhile(lambda access: access.kind != "start", accesses)
        inputs = {Input(_KINDS[one.kind], one.subject) for one in inherited if one.kind in _KINDS}
        new = {one: _state(one, disk) for one in inputs - self._digests.keys() if not self._is_output(one.path)}
        self._digests |= {one: state.digest for one, state in new.items()}
        changed = (one.path for one, state in new.items() if self._started_ns <= state.changed_ns <= time.time_ns())
        return next(changed, None)

    def why_outdated(self, disk: Disk) -> str | None:
        for one, earlier in self._digests.items():
            if _state(one, disk).digest != earlier and not self._is_output(one.path):
                return f"{one.path} changed"
        return "the suite set other variables" if os.environ != self._variables else None


class ImportContexts:
    """Under `preload = "auto"`, servers import what earlier jobs did. That holds while the programs import alike."""

    def __init__(self) -> None:
        self._by_file: dict[str, tuple[set[str], list[str]]] = {}
        self._is_after_a_save = False

    def add(self, accesses: Sequence[Access]) -> str | None:
        """Returns a file that the program has begun to use since the servers learned, and that may change imports."""
        files = {one.subject for one in accesses if one.kind == "read" and one.subject.endswith((".py", ".env"))}
        new = {file: _import_context(file) for file in files - self._by_file.keys()}
        self._by_file |= new
        return next((file for file, (_, settings) in new.items() if settings and self._is_after_a_save), None)

    def begin_round(self) -> None:
        self._is_after_a_save = bool(self._by_file)

    def why_outdated(self) -> str | None:
        for file, (modules, settings) in self._by_file.items():
            self._by_file[file] = modules_now, settings_now = _import_context(file)
            if settings != settings_now or not modules <= modules_now:
                return f"{file} imports its libraries differently"
        return None


def _import_context(file: str) -> tuple[set[str], list[str]]:
    """The modules that a file imports, and its lines that may change what an import does."""
    try:
        text = Path(file).read_text(errors="replace")
    except OSError:
        return set(), []
    modules = {name for name in _IMPORT.findall(text) if name.partition(".")[0] not in sys.stdlib_module_names}
    return modules, [line for line in text.splitlines() if file.endswith(".env") or _SETS_UP_IMPORTS.search(line)]


def _state(one: Input, disk: Disk) -> State:
    """Of a folder, only what can be imported counts. Editors put their own files beside the code."""
    if one.kind != "listing":
        return disk.state(one) if one.kind == "package" or os.path.isfile(one.path) else State("no file")
    with suppress(OSError), os.scandir(one.path) as entries:
        names = (entry.name for entry in entries if _is_importable(entry))
        return State(digest(sorted(names)))
    return State("no folder")


def _is_importable(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith(".") or entry.name in NEVER_INPUTS:
        return False
    return entry.name.endswith((".py", ".so", ".pth", "-info")) or os.path.exists(f"{entry.path}/__init__.py")


class OwnImports:
    """The runner imports the modules of a Python suite, and the suite's checks. Create it before that."""

    def __init__(self) -> None:
        self._started_ns = self._loaded_ns = time.time_ns()
        self._first_modules = set(sys.modules)
        self._variables, self._search_path = dict(os.environ), list(sys.path)

    def forget(self) -> str | None:
        """Make the next load read the files again. Returns a changed file that only a new process can load."""
        files = {name: _file(module) for name, module in list(sys.modules.items())}
        users = {name: file for name, file in files.items() if name not in self._first_modules and _is_users(file)}
        for name, file in files.items():
            if file and name not in users and changed_since(file, self._started_ns):
                return file
        changed = [file for file in users.values() if changed_since(file, self._loaded_ns) or not os.path.exists(file)]
        if any(not file.endswith(".py") for file in users.values()):  # An extension module cannot be loaded twice.
            if changed:
                return changed[0]
        elif changed or os.environ != self._variables or sys.path != self._search_path:
            self._unload(users)
        for name, module in list(sys.modules.items()):
            for value in list(vars(module).values()) if name.startswith("torchtitan_lite.") else ():
                if callable(value) and hasattr(type(value), "cache_clear"):  # Such as that of parsed job configs.
                    value.cache_clear()
        importlib.invalidate_caches()
        linecache.clearcache()
        return None

    def _unload(self, modules: Iterable[str]) -> None:
        """The modules may have set variables and added to the search path."""
        self._loaded_ns = time.time_ns() - 20_000_000  # Times of files lag by up to a clock tick.
        for name in modules:
            del sys.modules[name]
        self.restore_variables()
        sys.path[:] = self._search_path

    def restore_variables(self) -> None:
        for name in os.environ.keys() - self._variables.keys():
            del os.environ[name]
        os.environ.update(self._variables)


def _file(module: object) -> str:
    with suppress(AttributeError):  # A lazy module would act on a plain lookup.
        if isinstance(file := object.__getattribute__(module, "__dict__").get("__file__"), str) and os.path.isabs(file):
            return file
    return ""


def _is_users(file: str) -> bool:
    return bool(file) and "-packages/" not in file and not is_inside(file, [PACKAGE_FOLDER, _STANDARD_LIBRARY])


def drop_bytecode(paths: Iterable[str]) -> None:
    """Python compares a source's size and its time in whole seconds, so it misses a second save within a second."""
    for path in (Path(path) for path in paths if path.endswith(".py")):
        folder = Path(importlib.util.cache_from_source(str(path))).parent
        with suppress(OSError):
            for cached in folder.glob(f"{escape(path.stem)}.*.pyc"):
                cached.unlink()
