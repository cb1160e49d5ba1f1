"""The tree of files around a test. Its job may depend on any of them, in ways that Python cannot observe.

Suite files, output folders, virtual environments, `.git` and tools' caches are left out. The entries nearest the root
are compared by content, and the others by size and time of change. In a subfolder of more than `MOST_FILES` files,
such as a data set, only the names of its own entries count.
"""

import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from torchtitan_lite.results.output_folder import MARKER
from torchtitan_lite.runner.inputs import LARGEST_HASHED, MOST_FILES, NEVER_INPUTS, Disk, digest
from torchtitan_lite.suite.model import TestDefinition

# These limits keep a comparison under a second.
_MOST_IN_PROJECT = 10 * MOST_FILES
_MOST_HASHED_FILES = 2000
_MOST_HASHED_BYTES = 64 * 2**20
# Output folders, and virtual environments, whose packages are compared as they are imported.
_MARKS_OF_OTHER_TREES = frozenset({MARKER, "pyvenv.cfg", "conda-meta"})
SOURCE_SUFFIXES = (".py", ".pyi", ".ipynb", ".toml", ".yaml", ".yml", ".md", ".rst")
"""Jobs read these through Python, so their journals show which tests depend on each."""
_SCRATCH = re.compile(r"/[.#]|/(4913|sed\w{6})$|(~|\.(log|out|bak|orig|tmp(\.[\w.]*)?)|___jb_\w+___)$")


class Tree(NamedTuple):
    digest: str
    stamps: str
    """Unlike `digest`, it also changes when an edit is undone."""
    newest: str
    """The file or folder that changed last."""
    folders: frozenset[str]
    """Those whose files it covers."""
    without_sources: str
    """Like `digest`, but it has only the names of source files, and no scratch files."""
    other_stamps: str
    """The `stamps` of the files whose content that covers."""


def project_roots(test: TestDefinition) -> list[str]:
    files = filter(None, (test.program.script, test.program.config, test.accelerate_config))
    roots = {_root(Path(os.path.realpath(folder))) for folder in (test.cwd, *(file.parent for file in files))}
    return sorted(str(root) for root in roots if roots.isdisjoint(root.parents))


def _root(folder: Path) -> Path:
    """The repository or the Python project around the folder. A home folder is neither, even if it is under git."""
    above = [one for one in (folder, *folder.parents) if str(one) != os.path.realpath(os.path.expanduser("~"))]
    return next((one for mark in (".git", "pyproject.toml") for one in above if os.path.exists(one / mark)), folder)


def read_tree(root: str, left_out: Iterable[Path | int], disk: Disk) -> Tree | None:
    """None if it has too many files. `left_out` holds paths and open files."""
    skipped = set()
    for one in left_out:
        with suppress(OSError):
            status = os.stat(one)
            skipped.add((status.st_dev, status.st_ino))
    walk = _Walk(skipped)
    if (found := walk.below(root, _MOST_IN_PROJECT)) is None:
        return None
    states: list[tuple[str, object]] = []
    stamps, newest, room = {}, (0, root), _MOST_HASHED_BYTES
    # Files near the root are the ones that are edited, so a checkout that restores one should not cost a run.
    for index, path in enumerate(sorted([root, *found[0]], key=lambda path: (path.count(os.sep), path))):
        try:
            status = os.stat(path)
        except OSError:  # A link may lead nowhere.
            states.append((path, None))
            continue
        if (status.st_dev, status.st_ino) in skipped:
            continue
        stamp = status.st_ino, status.st_size, status.st_ctime_ns
        newest = max(newest, (status.st_ctime_ns, path))
        if not stat.S_ISREG(status.st_mode):
            states.append((path, stamp if path in walk.large else walk.links.get(path, "")))
            continue
        stamps[path] = stamp
        if index < _MOST_HASHED_FILES and status.st_size <= min(room, LARGEST_HASHED):
            room -= status.st_size
            states.append((path, (status.st_mode, walk.links.get(path), disk.content(path, status))))
        else:
            states.append((path, stamp))
    kept = {path: state for path, state in states if not is_scratch(path[len(root) :])}
    others = {path: state for path, state in kept.items() if not path.endswith(SOURCE_SUFFIXES)}
    without_sources = digest(list(kept), others), digest([stamps.get(path) for path in others])
    return Tree(digest(states), digest(stamps), newest[1], frozenset(walk.folders), *without_sources)


def folders_of(root: str) -> list[str]:
    """Those whose files `read_tree` covers. Of a tree with too many files, those that were listed before the limit."""
    walk = _Walk(set())
    walk.below(root, _MOST_IN_PROJECT)
    return [root, *(folder for folder in walk.folders if not is_scratch(folder[len(root) :]))]


def is_scratch(path: str) -> bool:
    """Whether a path below a project is hidden, a log, or an editor's temporary file."""
    return bool(_SCRATCH.search(path))


class _Walk:
    """Lists a tree through its links. A folder of more than `MOST_FILES` is a data set, and is listed as one entry."""

    def __init__(self, skipped: set[tuple[int, int]]) -> None:
        self.large: set[str] = set()
        self.folders: list[str] = []
        self.links: dict[str, str] = {}
        self._seen = set(skipped)

    def below(self, folder: str, limit: int) -> tuple[list[str], int] | None:
        """The paths below the folder, and what they count towards a limit. None above this limit."""
        try:
            with os.scandir(folder) as scan:
                entries = [entry for entry in islice(scan, limit + 1) if entry.name not in NEVER_INPUTS]
                if next(scan, None) or len(entries) > limit:
                    return None
        except OSError:
            return [], 0
        paths, weight = [], len(entries)
        for entry in sorted(entries, key=lambda entry: entry.name):
            with suppress(OSError):  # A link may loop.
                if entry.is_symlink():
                    self.links[entry.path] = os.readlink(entry.path)
                if entry.is_dir() and _is_another_tree(entry.path):
                    continue
                if entry.is_dir() and (identity := (entry.stat().st_dev, entry.stat().st_ino)) not in self._seen:
                    self._seen.add(identity)
                    known = len(self.folders)
                    if (below := self.below(entry.path, MOST_FILES)) is None:
                        self.large.add(entry.path)
                        del self.folders[known:]
                        below = [], MOST_FILES // 4  # A folder of several large ones is large too.
                    paths += below[0]
                    weight += below[1]
            paths.append(entry.path)
            if weight > limit:
                return None
        self.folders.append(folder)
        return paths, weight


def _is_another_tree(folder: str) -> bool:
    return any(os.access(os.path.join(folder, mark), os.F_OK) for mark in _MARKS_OF_OTHER_TREES)
