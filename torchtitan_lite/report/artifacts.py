"""Links from the page to the files of a test."""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from torchtitan_lite.core import folders
from torchtitan_lite.results.model import TestResult

MOST_FILES = 16
MISSING = "not in this copy of the output folder"

# The title of each kind, and how to open it.
KINDS = {
    folders.PROFILE_TRACE: ("Profiler traces", "Open one in Perfetto (ui.perfetto.dev), or from the output folder:"),
    folders.COMPILE_TRACE: ("Compile traces", "Open one with tlparse, from the output folder:"),
    folders.TENSORBOARD: ("TensorBoard", "Open them from the output folder:"),
    folders.CHECKPOINT: ("Checkpoints", ""),
    folders.ATTEMPTS: ("Earlier attempts", ""),
}
VIEWERS = {folders.PROFILE_TRACE: "titan-test profile", folders.COMPILE_TRACE: "tlparse"}


@dataclass
class FileGroup:
    title: str
    path: str
    hint: str = ""
    files: list[str] = field(default_factory=list)
    has_more: bool = False
    command: str = ""
    problem: str = ""


def inside(out: Path, relative: str) -> Path | None:
    """The real path of a file that results.json names, unless that lies outside the output folder."""
    try:
        root, path = os.path.realpath(out), os.path.realpath(os.path.join(out, relative))
    except ValueError:
        return None
    return Path(path) if path.startswith(os.path.join(root, "")) and not os.path.isabs(relative) else None


def file_groups(test: TestResult, out: Path) -> list[FileGroup]:
    if not test.folder:
        return []
    folder = inside(out, test.folder)
    if folder is None or not os.path.isdir(folder):
        return [FileGroup("Folder", test.folder, problem=MISSING)]
    groups = []
    for kind, (title, hint) in KINDS.items():
        path = f"{test.folder}/{kind}"
        if files := _first_files(folder / kind):
            groups.append(_group(FileGroup(title, path, hint), kind, files))
        elif test.artifact_bytes.get(kind):
            groups.append(FileGroup(title, path, problem=MISSING))
    groups.append(FileGroup("Folder", test.folder))
    references = {one.folder: one.reference for one in test.comparisons if one.folder and inside(out, one.folder)}
    return groups + [FileGroup(f"Reference: {name}", path) for path, name in references.items()]


def _group(group: FileGroup, kind: str, files: list[str]) -> FileGroup:
    if kind != folders.CHECKPOINT:
        group.files, group.has_more = files[:MOST_FILES], len(files) > MOST_FILES
    if kind == folders.TENSORBOARD:
        group.command = f"tensorboard --logdir {shlex.quote(group.path)}"
    elif kind in VIEWERS:
        group.command = f"{VIEWERS[kind]} {shlex.quote(f'{group.path}/{files[0]}')}"
    return group


def _first_files(folder: Path) -> list[str]:
    found: list[str] = []
    for parent, subfolders, names in os.walk(folder) if not os.path.islink(folder) else ():
        subfolders.sort()
        found += [Path(parent, name).relative_to(folder).as_posix() for name in sorted(names) if name[0] != "."]
        if len(found) > MOST_FILES:
            break
    return found
