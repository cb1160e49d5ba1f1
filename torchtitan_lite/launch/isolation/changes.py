"""What a test's jobs changed, as the runner reads it from the store once they are gone."""

import filecmp
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torchtitan_lite.core.file_access import Access
from torchtitan_lite.launch.isolation import mirror
from torchtitan_lite.launch.isolation.mounts import LAYERS
from torchtitan_lite.launch.isolation.policy import Policy, is_inside
from torchtitan_lite.launch.isolation.view import LEVEL


class Change(NamedTuple):
    path: str
    """As the job saw it."""
    stored: str | None
    """The new file, link or folder. None for a deletion."""


def level(policy: Policy) -> str | None:
    """None if no job got as far as its view."""
    file = Path(policy.store, LEVEL)
    return file.read_text() if file.exists() else None


def refused(policy: Policy) -> list[str]:
    """The protected files that were there before, and that a job changed in its overlay. The originals are intact."""
    paths = (path for path, _ in _changes(policy) if policy.rule(path) == "protected" and not _is_bytecode(path))
    return sorted(filter(os.path.lexists, paths))


def private(policy: Policy) -> list[Change]:
    """The changes that only the test sees."""
    changes = (change for change in _changes(policy) if policy.rule(change.path) in ("private", "protected"))
    return [change for change in changes if not _is_bytecode(change.path)]


def publish(policy: Policy) -> None:
    """Move out of the overlays what is meant to be real: the test's folder, and shared paths that were not there."""
    for path, stored in _changes(policy):
        if stored and policy.rule(path) in ("own", "shared"):
            _move(stored, path)
        elif stored and path.endswith(".pyc") and ("-packages/" in path or not is_inside(path, [policy.cwd])):
            with suppress(OSError):  # Otherwise every test would compile its libraries again.
                if _is_bytecode(path) and os.path.isdir(os.path.dirname(os.path.dirname(path))):
                    _move(stored, path)


def keep(policy: Policy, folder: Path) -> list[Path]:
    """Move the files that the jobs wrote below their working directory into the folder, and return them."""
    kept = []
    for path, stored in private(policy):
        if stored and is_inside(path, [policy.cwd]) and stat.S_ISREG(os.lstat(stored).st_mode):
            kept.append(folder / os.path.relpath(path, policy.cwd))
            _move(stored, str(kept[-1]))
    return kept


def with_real_paths(policy: Policy, accesses: Iterable[Access]) -> list[Access]:
    """An access to the mirror counts as one to the user's file."""
    root = mirror.root(policy)
    real = (
        one._replace(subject=one.subject.removeprefix(root), target=one.target.removeprefix(root)) for one in accesses
    )
    return [one for one in real if not is_inside(one.subject, [policy.store])]


def _is_bytecode(path: str) -> bool:
    return "/__pycache__/" in f"{path}/"


def _changes(policy: Policy) -> Iterator[Change]:
    for layer in Path(policy.store).glob(f"{LAYERS}/*"):
        yield from _compare(policy, str(layer / "upper"), os.readlink(layer / "root"))
    if os.path.isdir(root := mirror.root(policy)):
        yield from _compare(policy, root + policy.cwd, policy.cwd, os.stat(root).st_ctime_ns)


def _compare(policy: Policy, stored: str, original: str, mirrored_ns: int = 0) -> Iterator[Change]:
    """An upper layer holds only what the jobs touched. A mirror holds everything, and says when it was made."""
    try:
        entries = list(os.scandir(stored))
    except OSError:
        return
    if 0 < mirrored_ns < os.stat(stored).st_ctime_ns or _is_opaque(stored):
        with suppress(OSError):
            absent = {os.path.join(original, name) for name in set(os.listdir(original)) - set(os.listdir(stored))}
            yield from (Change(path, None) for path in absent - policy.hidden_paths - {policy.own})
    for entry in entries:
        path = os.path.join(original, entry.name)
        if entry.is_dir(follow_symlinks=False):
            if not os.path.isdir(path):
                yield Change(path, entry.path)
            yield from _compare(policy, entry.path, path, mirrored_ns)
        elif stat.S_ISCHR(entry.stat(follow_symlinks=False).st_mode):  # A whiteout.
            yield Change(path, None)
        elif entry.stat(follow_symlinks=False).st_ctime_ns > mirrored_ns and not _is_same(entry.path, path):
            yield Change(path, entry.path)


def _is_opaque(folder: str) -> bool:
    """Whether a job removed the original folder, and made a new one."""
    for namespace in ("user", "trusted"):
        with suppress(OSError):
            return os.getxattr(folder, f"{namespace}.overlay.opaque") == b"y"
    return False


def _is_same(stored: str, original: str) -> bool:
    """Opening a file for writing copies it, as `numpy.memmap` and lock files do, but need not change it."""
    with suppress(OSError):
        if os.path.islink(stored):
            return os.readlink(stored) == original or os.readlink(stored) == os.readlink(original)
        return filecmp.cmp(stored, original)
    return False


def _move(stored: str, path: str) -> None:
    """A folder is only created. What the job had removed to make room is removed."""
    is_folder = os.path.isdir(stored) and not os.path.islink(stored)
    if is_folder and os.path.lexists(path):
        os.unlink(path)
    elif os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    os.makedirs(path if is_folder else os.path.dirname(path), exist_ok=True)
    if not is_folder:
        shutil.move(stored, path)
