"""Takes hold of an output folder, and deletes there only what the runner or a job provably wrote.

A test's folder is the job's `{output_dir}`, which a script may clear. So while its jobs run, the runner's own files
are in a staging folder, and they are moved in afterwards.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel

from torchtitan_lite.core import folders
from torchtitan_lite.core.errors import DamagedEvidence, UsageError
from torchtitan_lite.core.file_access import Access, take_journals, written_files
from torchtitan_lite.core.files import write_atomically
from torchtitan_lite.core.manifest import load, save
from torchtitan_lite.results.storage import load_results

MARKER = ".titan-test.json"
"""Marks an output folder whose results.json is unreadable. In version 1, it also listed the files of each test."""
MARKER_VERSION = 1
LOCK = ".titan-test.lock"
_REPORTS = (folders.RESULTS, folders.JUNIT, folders.SUMMARY, folders.REPORT)
_STAGED = (folders.LOGS, folders.RECORDS, folders.COMPILE_TRACE, folders.PROFILE_TRACE)
# Names that prove by themselves that the runner wrote the file.
_RUNNERS_FILE = re.compile(
    r"(attempts/\d+/)?(logs/run\d+/(rank\d+|torchrun|slurm)\.log"
    r"|records/((manifest|files|user_checks|reuse)\.json|run\d+/(rank\d+\.jsonl(\.gz)?|outcome\.json|live/.+))"
    r"|compile_trace/(run\d+/)?(dedicated_log_torch_trace_rank_\w+\.log|tlparse/.+))"
)


@contextmanager
def hold_output_folder(out: Path) -> Iterator[None]:
    lock = FileLock(out / LOCK)
    try:
        try:
            out.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
            _refuse_foreign_reports(out)
        except Timeout:
            raise UsageError(f"{out} is in use by another runner; wait for it, or choose another folder") from None
        except OSError as error:
            raise UsageError(f"cannot use {out} as the output folder: {error.strerror}") from None
        _collect_after_a_kill(out)
        yield
    finally:
        lock.release()


def _refuse_foreign_reports(out: Path) -> None:
    if (out / MARKER).exists():
        return
    if present := [name for name in _REPORTS if (out / name).exists()]:
        try:
            load_results(out)
        except UsageError:
            raise UsageError(f"{out / present[0]} was not written by titan-test; choose another folder") from None
    write_atomically(out / MARKER, json.dumps({"version": MARKER_VERSION}))


def _collect_after_a_kill(out: Path) -> None:
    staging = out / folders.RUNNING
    for pattern in ("*", f"{folders.REFERENCES}/*"):
        for path in list(staging.glob(f"{pattern}/{folders.OWNERSHIP}")):
            with suppress(OSError):  # The test's next run tries again, and reports the error.
                OwnedFolder(out, path.parent.parent.relative_to(staging).as_posix()).collect()
    remove_empty_staging(out)


def remove_reports(out: Path) -> None:
    """If this run is killed, the last run's reports must not pass for its own."""
    for name in (folders.JUNIT, folders.SUMMARY, folders.REPORT):
        with suppress(IsADirectoryError):
            (out / name).unlink(missing_ok=True)


def remove_empty_staging(out: Path) -> None:
    """Only while no job runs. What unjudged tests changed in their own views goes too."""
    remove_tree(out / folders.STORES)
    _remove_empty_folders(out / folders.RUNNING)


class Ownership(BaseModel):
    """`ownership.json`: who wrote the files of a test's folder. A file that is added later is the user's, and stays."""

    version: Literal[1] = 1
    users: list[str] = []
    """These were there before the test started."""
    shared: list[str] = []
    """These were there before, and a job changed them. They count as unproven."""
    own: dict[str, int] = {}
    """Written by the runner or by a job, with their sizes. The next run deletes those whose size is still the same."""
    unproven: list[str] = []
    """These appeared while the test ran, from an unknown writer. The next run moves them aside."""


class OwnedFolder:
    """One test's folder. For each attempt call `stage` and `collect`; call `begin` first and `end` last."""

    def __init__(self, out: Path, relative: str) -> None:
        self.path = out / relative
        self.staging = out / folders.RUNNING / relative
        self.store = out / folders.STORES / relative
        self.notes: list[str] = []
        """What was moved aside, for the user."""
        self._moved = out / folders.MOVED / relative

    def refuse_if_foreign(self) -> None:
        path = self.path
        if path.is_symlink() or path.is_file() or (files_in(path) and self._ownership() is None):
            what = "is another run's output folder" if _is_output_folder(path) else "was not written by titan-test"
            raise UsageError(f"{path} {what}; move it away, or choose another output folder")

    def users_files(self) -> list[str]:
        """Those that `begin` leaves in place."""
        ownership = self._ownership() or Ownership()
        leaving = {*ownership.own, *ownership.unproven}
        return [name for name in files_in(self.path) if name not in leaving and not _RUNNERS_FILE.fullmatch(name)]

    def begin(self) -> None:
        """Clear what an earlier run left, so that nothing resumes from it and no old record is judged."""
        old, users = self._ownership() or Ownership(), self.users_files()
        self._clear(self.staging, files_in(self.staging), {})
        save(Ownership(users=users), self.staging / folders.OWNERSHIP)
        self._clear(self.path, set(files_in(self.path)) - set(users), old.own)
        self._delete([folders.OWNERSHIP, MARKER])

    def stage(self) -> None:
        """Before a retry, take the failed attempts out of the next job's reach."""
        if not (self.staging / folders.OWNERSHIP).exists():
            save(self._ownership() or Ownership(), self.staging / folders.OWNERSHIP)
            for name in self.files():
                _move(self.path / name, self.staging / name)
            self._delete([folders.OWNERSHIP])
        self.path.mkdir(parents=True, exist_ok=True)

    def show_logs(self, job: int, ranks: int) -> None:
        """Hard links let a user follow the logs in their final place, and a script may delete them at no cost."""
        staged, shown = folders.JobFolders(self.staging, job), folders.JobFolders(self.path, job)
        staged.logs.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # Some file systems have no hard links.
            shown.logs.mkdir(parents=True, exist_ok=True)
            for rank in range(ranks):
                staged.log(rank).touch()
                os.link(staged.log(rank), shown.log(rank))

    def collect(self) -> list[Access]:
        """Move the staged files in, once the jobs are gone. Returns what the jobs read and wrote."""
        ownership = _read(self.staging) or Ownership()
        accesses = take_journals(self.staging)
        staged = files_in(self.staging)
        self._make_room(staged)
        for name in staged:
            _move(self.staging / name, self.path / name)
        written = self.written_by(accesses)
        proven = written - {*ownership.users, *ownership.shared} | {
            name for name in staged if name.partition("/")[0] in _STAGED
        }
        ownership.shared += sorted(written.intersection(ownership.users))
        ownership.users = [name for name in ownership.users if name not in written]
        self._settle(ownership, proven)
        (self.staging / folders.OWNERSHIP).unlink(missing_ok=True)
        _remove_empty_folders(self.staging)
        return accesses

    def written_by(self, accesses: list[Access]) -> set[str]:
        root = os.path.realpath(self.path) + os.sep
        return {path.removeprefix(root) for path in written_files(accesses) if path.startswith(root)}

    def end(self, also_own: Iterable[str] = ()) -> None:
        ownership = self._ownership() or Ownership()
        self._settle(ownership, set(also_own) - set(ownership.shared))

    def files(self) -> list[str]:
        """Until `end`: all that appeared since `begin`, whoever wrote it."""
        return sorted(set(files_in(self.path)) - set((self._ownership() or Ownership()).users))

    def is_intact(self) -> bool:
        """Whether every file that the runner or a job left is still there."""
        ownership = _read(self.path)
        return ownership is not None and all(_size(self.path / name) == size for name, size in ownership.own.items())

    def add_own(self, paths: Iterable[Path]) -> None:
        """Files that the runner has just put into the folder."""
        self._settle(self._ownership() or Ownership(), (str(path.relative_to(self.path)) for path in paths))

    def remove_own(self, names: Iterable[str]) -> None:
        self._delete(set(names).intersection((self._ownership() or Ownership()).own))

    def keep_attempt(self, number: int) -> None:
        """Move a failed attempt's files out of the way of the next one."""
        self.end()
        ownership, prefix = self._ownership() or Ownership(), f"{folders.ATTEMPTS}/{number}/"
        moved = {name for name in self.files() if name.partition("/")[0] != folders.ATTEMPTS}
        for name in moved:
            _move(self.path / name, self.path / prefix / name)
        _remove_empty_folders(self.path)
        self._settle(ownership, [prefix + name for name in moved if name in ownership.own])

    def _settle(self, ownership: Ownership, proven: Iterable[str]) -> None:
        known = {*ownership.own, *proven}
        new = sorted(set(files_in(self.path)) - set(ownership.users))
        # The runner compresses a job's profiles.
        known |= {f"{name}.gz" for name in known - set(new) if name.startswith(folders.PROFILE_TRACE)}
        own = {name: _size(self.path / name) for name in new if name in known or _RUNNERS_FILE.fullmatch(name)}
        unproven = [name for name in new if name not in own]
        save(ownership.model_copy(update={"own": own, "unproven": unproven}), self.path / folders.OWNERSHIP)

    def _ownership(self) -> Ownership | None:
        """None for a folder that no runner wrote."""
        if ownership := _read(self.path):
            return ownership
        present = files_in(self.path)
        # Version 1 listed whatever appeared while the test ran, so its list is no proof.
        with suppress(OSError, ValueError, KeyError, TypeError):
            marker = json.loads((self.path / MARKER).read_bytes())
            listed = marker["written"] if "written" in marker else set(present) - set(marker["foreign"])
            return Ownership(unproven=sorted(listed))
        is_ours = (self.path / folders.OWNERSHIP).exists() or any(map(_RUNNERS_FILE.fullmatch, present))
        return Ownership(unproven=present) if is_ours else None

    def _make_room(self, staged: list[str]) -> None:
        """Move aside what stands where a staged file goes, and what would be taken for one."""
        if self.path.is_symlink() or self.path.is_file():
            self._move_aside(self.path.parent, [self.path.name])
        names = {*staged, folders.OWNERSHIP}
        parents = {parent.as_posix() for name in names for parent in Path(name).parents}
        in_the_way = []
        for name in files_in(self.path):
            if name in names and os.path.samestat((self.path / name).lstat(), (self.staging / name).lstat()):
                (self.path / name).unlink()
            elif name in names or name in parents or _RUNNERS_FILE.fullmatch(name):
                in_the_way.append(name)
        self._move_aside(self.path, in_the_way)

    def _clear(self, root: Path, names: Iterable[str], own: dict[str, int]) -> None:
        unproven = []
        for name in sorted(names):
            if _RUNNERS_FILE.fullmatch(name) or own.get(name) == _size(root / name):
                (root / name).unlink(missing_ok=True)
            else:
                unproven.append(name)
        self._move_aside(root, unproven)

    def _move_aside(self, root: Path, names: list[str]) -> None:
        if not names:
            return
        target = next(path for number in count(1) if not os.path.lexists(path := self._moved / str(number)))
        for name in names:
            _move(root / name, target / name)
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        self.notes.append(f"moved {root / names[0]}{more} to {target}, since titan-test deletes only its own files")

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError, NotADirectoryError):
                (self.path / name).unlink()
        _remove_empty_folders(self.path)


def files_in(folder: Path) -> list[str]:
    """Relative paths, without the lists of ownership. A link counts as a file and is not followed."""
    found = []
    start = len(os.path.join(folder, ""))
    for parent, subfolders, names in os.walk(folder):
        links = [name for name in subfolders if os.path.islink(os.path.join(parent, name))]
        found += [os.path.join(parent, name)[start:] for name in (*names, *links)]
    return [name for name in found if name not in (MARKER, folders.OWNERSHIP)]


def remove_tree(folder: Path) -> None:
    """Also where a job or an overlay has left folders that their owner may not enter. Links are not followed."""
    for parent, subfolders, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in subfolders):
            with suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _read(folder: Path) -> Ownership | None:
    try:
        return load(Ownership, folder / folders.OWNERSHIP)
    except DamagedEvidence:
        return None


def _is_output_folder(path: Path) -> bool:
    with suppress(UsageError):
        return path.is_dir() and load_results(path) is not None
    return False


def _size(path: Path) -> int:
    try:
        return path.lstat().st_size
    except OSError:
        return -1


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, target)


def _remove_empty_folders(folder: Path) -> None:
    for parent, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            os.rmdir(parent)
