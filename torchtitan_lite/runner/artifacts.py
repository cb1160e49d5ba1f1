"""Keeps a finished test's folder small, and says what is in it."""

import gzip
from collections import Counter
from pathlib import Path

from torchtitan_lite.core import folders
from torchtitan_lite.results import output_folder
from torchtitan_lite.runner.plan import Work

_KINDS = {
    folders.LOGS,
    folders.RECORDS,
    folders.COMPILE_TRACE,
    folders.PROFILE_TRACE,
    folders.TENSORBOARD,
    folders.CHECKPOINT,
    folders.ATTEMPTS,
}


def compress_records(folder: Path) -> None:
    for path in (folder / folders.RECORDS).glob("run*/rank*.jsonl"):
        path.with_suffix(".jsonl.gz").write_bytes(gzip.compress(path.read_bytes(), compresslevel=3))
        path.unlink()


def sizes_by_kind(work: Work) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for name, kind in _kinds(work).items():
        sizes[kind] += (work.folder / name).lstat().st_size
    return dict(sizes)


def drop_checkpoints(work: Work) -> None:
    output_folder.remove(work.folder, [name for name, kind in _kinds(work).items() if kind == folders.CHECKPOINT])


def _kinds(work: Work) -> dict[str, str]:
    checkpoints = {run.checkpoint_folder for run in work.runs if run.saves} - {work.folder}
    kinds = {}
    for name in output_folder.our_files(work.folder):
        top = name.partition("/")[0]
        in_checkpoint = any((work.folder / name).is_relative_to(folder) for folder in checkpoints)
        kinds[name] = top if top in _KINDS else folders.CHECKPOINT if in_checkpoint else "other"
    return kinds
