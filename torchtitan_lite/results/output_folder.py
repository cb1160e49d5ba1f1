"""Takes hold of an output folder, and deletes there only what the runner wrote.

Each test's folder has a marker that lists its files. Whatever a person adds later is not on the list, and stays.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from torchtitan_lite.core import folders
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.files import write_atomically
from torchtitan_lite.results.storage import load_results

MARKER = ".titan-test.json"
MARKER_VERSION = 1
LOCK = ".titan-test.lock"
_REPORTS = (folders.RESULTS, folders.JUNIT, folders.SUMMARY, folders.REPORT)


@contextmanager
def hold_output_folder(out: Path) -> Iterator[None]:
    lock = FileLock(out / LOCK)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise UsageError(f"{out} is in use by another runner; wait for it, or choose another folder") from None
    except OSError as error:
        raise UsageError(f"cannot use {out} as the output folder: {error.strerror}") from None
    try:
        _refuse_foreign_reports(out)
        yield
    finally:
        lock.release()


def _refuse_foreign_reports(out: Path) -> None:
    present = [name for name in _REPORTS if (out / name).exists()]
    if present and not (out / MARKER).exists():
        try:
            load_results(out)
        except UsageError:
            raise UsageError(f"{out / present[0]} was not written by titan-test; choose another folder") from None
    _write_marker(out)


def refuse_foreign_folder(folder: Path) -> None:
    if folder.is_symlink() or folder.is_file() or (files_in(folder) and not (folder / MARKER).exists()):
        raise UsageError(f"{folder} was not written by titan-test; move it away, or choose another output folder")


def begin(folder: Path) -> None:
    """Clear what an earlier run wrote, so that nothing resumes from it."""
    remove(folder, our_files(folder))
    folder.mkdir(parents=True, exist_ok=True)
    _write_marker(folder, foreign=files_in(folder))


def end(folder: Path) -> None:
    _write_marker(folder, written=our_files(folder))


def our_files(folder: Path) -> list[str]:
    try:
        marker = json.loads((folder / MARKER).read_text(encoding="utf-8"))
    except FileNotFoundError:
        return []
    except ValueError:
        raise UsageError(f"{folder / MARKER} is damaged; remove the folder {folder}") from None
    present = files_in(folder)
    if "written" in marker:
        return sorted(set(present) & set(marker["written"]))
    # The test is running, or its runner was killed.
    return sorted(set(present) - set(marker["foreign"]))


def files_in(folder: Path) -> list[str]:
    """Relative paths. A link counts as a file and is not followed."""
    found = []
    for parent, subfolders, names in os.walk(folder):
        links = [name for name in subfolders if os.path.islink(os.path.join(parent, name))]
        found += [os.path.relpath(os.path.join(parent, name), folder) for name in (*names, *links)]
    return [name for name in found if name != MARKER]


def remove(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
    for parent, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):
            os.rmdir(parent)


def set_aside(folder: Path, attempt: int) -> Path:
    """Move a failed attempt's files out of the way of the next one."""
    target = folder / folders.ATTEMPTS / str(attempt)
    for name in our_files(folder):
        if Path(name).parts[0] != folders.ATTEMPTS:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).rename(target / name)
    remove(folder, [])
    return target


def _write_marker(folder: Path, **lists: list[str]) -> None:
    write_atomically(folder / MARKER, json.dumps({"version": MARKER_VERSION, **lists}))
