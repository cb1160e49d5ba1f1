"""The placeholders in a job's arguments that only a rank can fill: its local rank, and the last checkpoint's path."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchtitan_lite.core.file_access import Access, written_files
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.records import CheckpointRecord

RANK_PLACEHOLDER = re.compile(r"\{(local_rank|checkpoint|checkpoint_dir)\}")


def fill_in_rank(args: Sequence[str], folders: JobFolders) -> list[str]:
    def value(match: re.Match[str]) -> str:
        if match[1] == "local_rank":
            return os.environ["LOCAL_RANK"]
        if folders.run == 1:
            return match[0]
        file = _last_checkpoint(replace(folders, run=folders.run - 1).records)
        if file is None:
            raise SystemExit(f"titan-test: job {folders.run - 1} saved no checkpoint, so {match[0]} has no value")
        return file if match[1] == "checkpoint" else os.path.dirname(file)

    return [RANK_PLACEHOLDER.sub(value, arg) for arg in args]


def _last_checkpoint(records: Path) -> str | None:
    """The largest file of the job's last save, which is the one with the optimizer's state if there are several."""
    lines = (line for file in records.glob("rank*.jsonl") for line in _json_lines(file))
    saves = [line for line in lines if line["kind"] == CheckpointRecord.kind and line["action"] == "save"]
    if not saves:
        return None
    last_step = max(save["steps_done"] for save in saves)
    last = [save for save in saves if save["steps_done"] == last_step]
    journal = sorted(Access(*line) for file in records.glob("accesses.*") for line in _json_lines(file))
    since = [access for access in journal if access.time >= min(save["time"] for save in last)]
    named = [Access(save["time"], "write", save["path"]) for save in last if save["path"]]
    renames = [access for access in journal if access.kind == "rename"]
    # A script may save into memory and write the file itself, or move the file into place.
    for paths in (written_files(named), written_files([*named, *renames]), written_files(since)):
        if files := [file for path in paths for file in _files_at(Path(path))]:
            return str(max(files, key=lambda file: (file.stat().st_size, file.stat().st_mtime_ns, file)))
    return None


def _files_at(path: Path) -> list[Path]:
    return [file for file in (path.iterdir() if path.is_dir() else [path]) if file.is_file()]


def _json_lines(file: Path) -> Iterator[Any]:
    with file.open("rb") as lines:
        yield from (json.loads(line) for line in lines if line.endswith(b"\n"))
