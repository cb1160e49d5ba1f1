"""A private working directory without mounts: a tree in the test's store, with links to the user's files.

Small files are copies. A larger file, or a folder that was not reached at first, is a link until Python writes to it.
The folders above the working directory are there too, so that `../data` leads where it did.

A subprocess or a native library that writes through a link is refused by Landlock, unless the original is in a
temporary folder, which Landlock must allow as a whole. Landlock allows only paths that exist, so a missing path under
`writes` is created first. Before Linux 6.2 it does not stop a native `truncate`.
"""

import fcntl
import os
import shutil
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

from torchtitan_lite.launch.isolation.policy import Policy, is_inside

_MOST_ENTRIES = 1000
_LARGEST_COPY = 64 * 1024


def root(policy: Policy) -> str:
    """What stands for `/`."""
    return f"{policy.store}/mirror"


def create(policy: Policy) -> None:
    """Several nodes may call this at once. The first to finish wins."""
    if os.path.isdir(root(policy)):
        return
    draft = f"{policy.store}/draft-{os.urandom(6).hex()}"
    os.makedirs(draft + policy.cwd)
    for parent in map(str, Path(policy.cwd).parents):
        with suppress(OSError):
            for entry in _entries(parent, _MOST_ENTRIES) or ():
                with suppress(FileExistsError):
                    os.symlink(entry.path, draft + entry.path)
    _fill(policy, policy.cwd, draft + policy.cwd, _MOST_ENTRIES)
    try:
        os.rename(draft, root(policy))
    except OSError:
        shutil.rmtree(draft)


def make_private(policy: Policy, path: str, with_content: bool) -> None:
    """Replace the links on the way to a path of the mirror. `with_content` also copies the file itself."""
    prefix = root(policy)
    if not is_inside(path, [prefix + policy.cwd]):
        return
    for step in map(str, [*reversed(Path(path).parents), *([path] if with_content else [])]):
        original = step.removeprefix(prefix)
        if step != original and _links_to(step, original) and policy.rule(original) == "private":
            with open(f"{policy.store}/lock", "w") as lock:
                with suppress(OSError):  # Some network file systems have no locks.
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if _links_to(step, original):
                    _replace_link(policy, step, original)


def _replace_link(policy: Policy, link: str, original: str) -> None:
    draft = f"{policy.store}/draft-{os.urandom(6).hex()}"
    if os.path.isdir(original):
        os.mkdir(draft)
        _fill(policy, original, draft, 0)
        os.unlink(link)
    else:
        shutil.copy2(original, draft)
    os.replace(draft, link)


def _links_to(path: str, target: str) -> bool:
    return os.path.islink(path) and os.readlink(path) == target


def _entries(folder: str, most: int | None) -> "list[os.DirEntry[str]] | None":
    """None for a folder that has more."""
    with os.scandir(folder) as listing:
        entries = list(islice(listing, most and most + 1))
    return None if most and len(entries) > most else entries


def _fill(policy: Policy, original: str, copy: str, budget: int) -> None:
    """Mirror one folder, and breadth first as many of the folders below it as fit the budget."""
    hidden = {policy.own, *policy.hidden_paths}
    folders = deque([_entries(original, None) or []])
    while folders:
        for entry in folders.popleft():
            if entry.path in hidden:
                continue
            target = os.path.join(copy, os.path.relpath(entry.path, original))
            with suppress(OSError):  # What cannot be read or copied becomes a link.
                if entry.is_symlink() and not is_inside(os.readlink(entry.path), policy.private):
                    os.symlink(os.readlink(entry.path), target)
                elif budget <= 0 or policy.rule(entry.path) != "private" or entry.name in (".git", "site-packages"):
                    pass
                elif entry.is_dir() and (below := _entries(entry.path, budget)) is not None:
                    os.mkdir(target)
                    folders.append(below)
                    budget = max(budget - len(below), 1)
                elif entry.is_file() and entry.stat().st_size <= _LARGEST_COPY:
                    shutil.copy2(entry.path, target)
            if not os.path.lexists(target):
                os.symlink(entry.path, target)
