"""What this machine has, found without importing torch into the runner."""

import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from torchtitan_lite.core.devices import Device
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.text import plural
from torchtitan_lite.launch.environment import has_gpu_driver
from torchtitan_lite.launch.scheduler import visible_gpus
from torchtitan_lite.results.model import Environment
from torchtitan_lite.runner.options import RunOptions

_LIST_GPUS = "import torch\nfor i in range(torch.cuda.device_count()): print(torch.cuda.get_device_name(i))"


@dataclass(frozen=True)
class Devices:
    kind: Device
    pool: tuple[str, ...] | None = None
    """None where the runner hands out no GPUs: on the CPU, and under Slurm."""
    name: str = ""
    notice: str | None = None

    @property
    def most_gpus(self) -> int | None:
        """A test that needs more than this runs on the CPU."""
        return len(self.pool) if self.pool else None


def find_devices(options: RunOptions) -> Devices:
    return choose_devices(options, [] if options.device in ("cpu", "simulated") else find_gpus())


def choose_devices(options: RunOptions, gpu_names: list[str]) -> Devices:
    if options.device == "cpu" or options.device == "simulated":
        return Devices(options.device, name=_cpu_name())
    if options.launcher == "slurm" and (options.device == "cuda" or gpu_names):
        return Devices("cuda")
    if not gpu_names:
        if options.device == "cuda":
            raise UsageError("--device cuda, but torch sees no GPU; use --device cpu")
        return Devices("cpu", name=_cpu_name(), notice="No GPU found: the ranks run on the CPU.")
    count, notice = len(gpu_names), None
    if count < options.ngpu:
        seen = f"--ngpu is {options.ngpu}, but torch sees {plural(count, 'GPU')}"
        if options.device == "cuda":
            raise UsageError(f"{seen}; use --ngpu {count}, or --device auto to run larger tests on the CPU")
        notice = f"{seen}: tests with more ranks run on the CPU, and so do their references."
    return Devices("cuda", tuple(allowed_gpus(min(count, options.ngpu))), gpu_names[0], notice)


def allowed_gpus(count: int) -> list[str]:
    return visible_gpus(os.environ, count, rocm=not os.path.exists("/dev/nvidiactl"))


def find_gpus() -> list[str]:
    """The names of the GPUs that torch may use."""
    if not has_gpu_driver() or not allowed_gpus(1):
        return []
    answer = subprocess.run([sys.executable, "-c", _LIST_GPUS], capture_output=True, text=True, errors="replace")
    if answer.returncode:
        raise UsageError(f"torch could not list the GPUs; use --device cpu to go on\n{answer.stderr[-1000:]}")
    return answer.stdout.splitlines()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def default_jobs(options: RunOptions, devices: Devices) -> int:
    if options.launcher == "slurm":
        return 8
    # Ranks wait for each other, so it takes more jobs than fill the cores to keep them busy.
    on_cpu = max(1, usable_cores() // options.ngpu) + 2
    on_gpus = len(devices.pool or ())
    return on_gpus if on_gpus >= options.ngpu else on_gpus + on_cpu


def describe_environment(devices: Devices, project: Path) -> Environment:
    return Environment(
        torchtitan_lite=_version("torchtitan-lite"),
        torch=_version("torch"),
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        device_name=devices.name,
        commit=_commit(project),
    )


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return ""


def _cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text(errors="replace").splitlines()
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "CPU")
    return f"{name}, {usable_cores()} cores"


def _commit(project: Path) -> str | None:
    try:
        answer = subprocess.run(["git", "rev-parse", "HEAD"], cwd=project, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return answer.stdout.strip() if answer.returncode == 0 else None
