"""What the doctor can see without a job: torch, the GPUs, shared memory and disk."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from torchtitan_lite.core.text import one_line, size
from torchtitan_lite.doctor import Row, ok, problem
from torchtitan_lite.launch.isolation.policy import Policy
from torchtitan_lite.launch.isolation.view import open_view

OLDEST_TORCH = (2, 11)
# Docker's default is 64 MB, which NCCL and data loader workers run out of.
_MIN_SHARED_MEMORY = 256e6
_MIN_DISK = 1e9
_ISOLATION_LEVELS = {
    "overlay": "each test has its own view of the files, and the kernel protects the originals",
    "landlock": "each test runs in a mirror of its working directory, and the kernel refuses other writes",
    "python": "only Python's own writes are refused, so a subprocess or a native library can change your files",
}

_ASK_TORCH = """
import json, torch, warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
print(json.dumps({
    "version": torch.__version__,
    "toolkit": torch.version.hip and f"ROCm {torch.version.hip}" or torch.version.cuda and f"CUDA {torch.version.cuda}",
    "has_distributed": torch.distributed.is_available(),
    "gpus": [torch.cuda.get_device_name(index) for index in range(count)],
    "warning": " ".join(str(warning.message) for warning in caught),
}))
"""


@dataclass(frozen=True)
class Torch:
    version: str
    toolkit: str | None
    """Such as "CUDA 13.0". None for a CPU build."""
    has_distributed: bool
    gpus: list[str]
    warning: str
    """What torch said when it looked for GPUs."""


def ask_torch() -> Torch | Row:
    """In another process, since the runner never imports torch."""
    fix = "reinstall torch"
    try:
        answer = subprocess.run(
            [sys.executable, "-c", _ASK_TORCH], capture_output=True, text=True, errors="replace", timeout=600
        )
    except subprocess.TimeoutExpired:
        return problem("torch", "importing it and listing the GPUs did not finish", "check the GPU driver")
    if answer.returncode:
        return problem("torch", one_line(answer.stderr.strip().rpartition("\n")[2]) or "importing it crashed", fix)
    return Torch(**json.loads(answer.stdout.splitlines()[-1]))


def installation_row() -> Row:
    try:
        version = metadata.version("torchtitan-lite")
    except metadata.PackageNotFoundError:
        version = "from a source folder"
    return ok("titan-test", f"{version}, Python {platform.python_version()}, {platform.platform()}")


def torch_row(torch: Torch) -> Row:
    detail = f"{torch.version}, built for {torch.toolkit or 'the CPU'}"
    if tuple(map(int, re.findall(r"\d+", torch.version)[:2])) < OLDEST_TORCH:
        return problem("torch", detail, f"install torch {'.'.join(map(str, OLDEST_TORCH))} or later")
    if not torch.has_distributed:
        return problem("torch", f"{detail}, without torch.distributed", "install an official build for Linux")
    return ok("torch", detail)


def gpu_row(torch: Torch, device: str, has_driver: bool, are_hidden: bool) -> Row:
    """`are_hidden` says that the user's `CUDA_VISIBLE_DEVICES` allows no GPU."""
    if torch.gpus:
        names = ", ".join(f"{torch.gpus.count(name)} x {name}" for name in dict.fromkeys(torch.gpus))
        return ok("GPUs", names + _driver_version())
    if device in ("cpu", "simulated") or (device == "auto" and (are_hidden or not has_driver)):
        return ok("GPUs", "none in use, so ranks run on the CPU")
    if are_hidden:
        return problem("GPUs", "CUDA_VISIBLE_DEVICES hides every GPU", "unset it, or use --device cpu")
    if not has_driver:
        return problem(
            "GPUs", "there is no GPU driver", "install one, start the container with GPUs, or use --device cpu"
        )
    if not torch.toolkit:
        return problem(
            "GPUs", "there is a GPU driver, but torch is a CPU build", "install a CUDA or ROCm build of torch"
        )
    detail = f"torch cannot use the driver{_driver_version()}: {one_line(torch.warning, 300) or 'it sees no GPU'}"
    return problem("GPUs", detail, f"install a driver for {torch.toolkit}, or a build of torch for this driver")


def _driver_version() -> str:
    file = Path("/proc/driver/nvidia/version")
    found = re.search(r"\d+\.\d+(\.\d+)?", file.read_text(errors="replace")) if file.exists() else None
    return f" (driver {found[0]})" if found else ""


def isolation_row(folder: Path) -> Row:
    """Tries it in the user's folder, since the level depends on the file system too."""
    cwd = os.path.realpath(folder)
    with tempfile.TemporaryDirectory(prefix=".titan-test-", dir=cwd if os.access(cwd, os.W_OK) else None) as out:
        own, staging, store = (tempfile.mkdtemp(dir=out) for _ in range(3))
        with open_view(Policy(cwd, out, own, staging, store, [], [], [], []), os.environ) as view:
            reason = view.problem and f". There is no overlay here: {view.problem}"
    return ok("isolation", f"{view.level}: {_ISOLATION_LEVELS[view.level]}{reason}")


def space_rows(out: Path, shared_memory: Path = Path("/dev/shm")) -> Iterator[Row]:
    for subject, folder, needed, fix in [
        ("shared memory", shared_memory, _MIN_SHARED_MEMORY, "enlarge it, in Docker with --shm-size=1g"),
        ("disk", out, _MIN_DISK, "free some space, or put output folders on another disk"),
    ]:
        free = shutil.disk_usage(folder).free if folder.exists() else 0
        detail = f"{size(free)} free in {folder}"
        yield ok(subject, detail) if free >= needed else problem(subject, f"{detail}, less than {size(needed)}", fix)
