"""What an interpreter has installed, read without importing any of it."""

import filecmp
import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from torchtitan_lite.core.errors import UsageError

_DESCRIBE = "import json, sys; print(json.dumps([sys.version.split()[0], sys.path]))"
_METADATA = re.compile(r"([^-]+)-([^-]+)(-.*)?\.(dist|egg)-info")


@dataclass(frozen=True)
class Interpreter:
    version: str
    search_path: list[str]

    @property
    def packages(self) -> dict[str, str]:
        """Versions by name. Python's own is among them."""
        found = {"python": self.version}
        for folder in self.search_path:
            with suppress(OSError):
                for match in filter(None, map(_METADATA.fullmatch, os.listdir(folder))):
                    found.setdefault(re.sub(r"[_.]+", "-", match[1].lower()), match[2])
        return found

    def copies(self, root: Path, files: Collection[str], tracked: Collection[str]) -> Iterator[tuple[str, str]]:
        """What `pip install .` leaves: each installed copy of a repository's package, and the package's own path.

        A package of the same name that shares no file with it is another project's. `tracked` has the real
        paths of the working tree's own files.
        """
        by_package = _by_package(files)
        for folder in (os.path.realpath(folder) for folder in self.search_path if os.path.isabs(folder)):
            for package, sources in by_package.items():
                installed = os.path.join(folder, os.path.basename(package))
                if not os.path.exists(installed):
                    continue
                pairs = [(root / name, installed + name.removeprefix(package)) for name in sources]
                is_own = any(copy in tracked for _, copy in pairs)
                if not is_own and any(is_same(*pair) and os.path.getsize(pair[0]) for pair in pairs):
                    yield installed, package


def is_current(installed: str, package: str, root: Path, files: Collection[str]) -> bool:
    """Whether each Python file of an installed copy is the working tree's. An install may leave some out."""
    sources = (name for name in files if name.endswith(".py") and f"{name}/".startswith(f"{package}/"))
    pairs = ((root / name, installed + name.removeprefix(package)) for name in sources)
    return all(is_same(file, copy) for file, copy in pairs if file.exists() and os.path.exists(copy))


def is_same(file: Path | str, other: Path | str) -> bool:
    try:
        return filecmp.cmp(file, other, shallow=False)
    except OSError:
        return False


def _by_package(files: Collection[str]) -> dict[str, list[str]]:
    """Python files by their outermost package. A file outside any is its own."""
    found = defaultdict(list)
    for name in (name for name in files if name.endswith(".py")):
        packages = (str(parent) for parent in reversed(Path(name).parents) if f"{parent}/__init__.py" in files)
        found[next(packages, name)].append(name)
    return found


@cache
def _asked(python: str) -> Interpreter:
    try:
        answer = subprocess.run([python, "-c", _DESCRIBE], capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
        return Interpreter(*json.loads(answer.stdout.splitlines()[-1]))
    except (OSError, subprocess.TimeoutExpired, ValueError, TypeError, IndexError) as error:
        why = getattr(error, "strerror", None) or "it does not answer as Python does"
        raise UsageError(f"the interpreter {python} cannot be run: {why}") from None


def interpreter(python: str | None) -> Interpreter:
    """With None, the runner's own."""
    return _asked(python) if python else Interpreter(sys.version.split()[0], list(sys.path))
