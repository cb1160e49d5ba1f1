"""The variables that ranks are given."""

import os
import re
from collections.abc import Mapping

from torchtitan_lite.launch.job import Job
from torchtitan_lite.simulated_gpu import COUNT_VARIABLE, LIBRARY_VARIABLE

_READ_AT_START = re.compile(
    r"(TORCH|PYTORCH_|PYTHON|AOT_|ATEN_|INDUCTOR_|TRITON_|G?OMP_|KMP_|MKL_|OPENBLAS_|DNNL_|ONEDNN_|NPY_|LD_"
    r"|MALLOC_|GLIBC_|GLOG_|LC_).*|LANG|CXX"
)
_READ_LATER = re.compile(r"TORCH_NCCL_.*|TORCH_HOME|PYTHONUNBUFFERED")
FIXED_HASH_SEEDS = "TITAN_TEST_HASH_SEEDS"
"""With this variable, ranks still hash strings differently, but each does so alike in every run."""
_MOST_HASH_SEEDS = 4
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def has_gpu_driver() -> bool:
    """Asking torch could initialise CUDA, which forks cannot use afterwards."""
    return any(map(os.path.exists, _GPU_DRIVERS))


def base_environment(extra: Mapping[str, str]) -> dict[str, str]:
    """What every job of a launcher starts from. One thread a rank is fastest, and makes sums repeatable."""
    return {"OMP_NUM_THREADS": "1", **os.environ, **extra}


def hash_group(rank: int, run: int, ngpu: int, plain_fork: bool) -> int:
    """Ranks of one group share a seed of `hash`. `run` is the job's number."""
    # Two seeds give a set of four strings the same order once in 24 runs, and four seeds once in 14,000.
    return 0 if plain_fork else (rank + run - 1) % min(max(ngpu, 2), _MOST_HASH_SEEDS)


def hash_environment(env: Mapping[str, str], group: int) -> dict[str, str]:
    """What a new interpreter needs on top of `env`. The user's own seed stays."""
    is_ours = FIXED_HASH_SEEDS in env and not env.get("PYTHONHASHSEED", "").isdecimal()
    return {"PYTHONHASHSEED": str(group + 1)} if is_ours else {}


def job_environment(job: Job) -> dict[str, str]:
    """What a job on this machine adds to the base."""
    env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **job.env, **job.runner_env}
    if job.device == "simulated":
        visible = ",".join(map(str, range(job.gpus_per_node)))
        env |= {
            COUNT_VARIABLE: str(job.gpus_per_node),
            "CUDA_VISIBLE_DEVICES": visible,
            **simulated_environment(job.device_library),
        }
    elif job.device == "cpu" or job.gpus:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(job.gpus)
        # On ROCm either of these overrides it. HIP's numbers count within ROCR's list, which stays as it is.
        if {"HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"} & {*os.environ, *job.env}:
            env["HIP_VISIBLE_DEVICES"] = ",".join(job.gpus) or "-1"
    return env


def simulated_environment(library: str | None) -> dict[str, str]:
    """What a new interpreter needs in order to have simulated GPUs."""
    return {LIBRARY_VARIABLE: library} if library else {}


def read_at_start(env: Mapping[str, str], base: Mapping[str, str]) -> list[str]:
    """The variables of `env` that have no effect in an interpreter that imported torch under `base`."""
    return sorted(
        name
        for name, value in env.items()
        if base.get(name) != value and _READ_AT_START.fullmatch(name) and not _READ_LATER.fullmatch(name)
    )
