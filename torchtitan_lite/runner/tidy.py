"""Tidy: after a verdict, deletes what a pass does not need and makes a failure's traces easy to open."""

from collections import Counter

from torchtitan_lite.core import folders
from torchtitan_lite.core.manifest import Manifest
from torchtitan_lite.evidence.traces.files import write_tlparse_pages
from torchtitan_lite.launch.isolation import changes
from torchtitan_lite.launch.isolation.policy import Policy
from torchtitan_lite.results.model import Status
from torchtitan_lite.results.output_folder import OwnedFolder, remove_tree

_KINDS = {
    folders.LOGS,
    folders.RECORDS,
    folders.COMPILE_TRACE,
    folders.PROFILE_TRACE,
    folders.TENSORBOARD,
    folders.CHECKPOINT,
    folders.ATTEMPTS,
    folders.CHANGED_FILES,
}


def tidy(folder: OwnedFolder, manifest: Manifest, status: Status) -> dict[str, int]:
    """Returns the sizes of what stays."""
    if status in ("failed", "timeout", "xfailed"):
        write_tlparse_pages(folder.path)
    elif status in ("passed", "flaky") and not manifest.keeps_checkpoints:
        kinds = _artifact_kinds(folder, manifest)
        folder.remove_own(name for name, kind in kinds.items() if kind == folders.CHECKPOINT)
    return artifact_sizes(folder, manifest)


def discard_changes(folder: OwnedFolder, isolation: Policy, keeps_files: bool) -> None:
    """End the test's own view of the files. What it wrote below its working directory may stay in its folder."""
    try:
        if keeps_files and (kept := changes.keep(isolation, folder.path / folders.CHANGED_FILES)):
            folder.add_own(kept)
    finally:
        remove_tree(folder.store)


def artifact_sizes(folder: OwnedFolder, manifest: Manifest) -> dict[str, int]:
    """Bytes by kind, of the files that appeared while the test ran."""
    sizes: Counter[str] = Counter()
    for name, kind in _artifact_kinds(folder, manifest).items():
        sizes[kind] += (folder.path / name).lstat().st_size
    return dict(sizes)


def _artifact_kinds(folder: OwnedFolder, manifest: Manifest) -> dict[str, str]:
    checkpoint_prefixes = tuple(f"{path}/" for path in manifest.checkpoint_folders)
    kinds = {}
    for name in folder.files():
        top = name.partition("/")[0]
        kinds[name] = top if top in _KINDS else folders.CHECKPOINT if name.startswith(checkpoint_prefixes) else "other"
    return kinds
