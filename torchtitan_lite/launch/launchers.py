"""Chooses how jobs are started."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Literal

from torchtitan_lite.launch.environment import base_environment
from torchtitan_lite.launch.job import Job, JobControl, JobOutcome, Launcher
from torchtitan_lite.launch.slurm import SlurmLauncher
from torchtitan_lite.launch.torchrun import TorchrunLauncher
from torchtitan_lite.launch.warm import WarmLauncher

LauncherKind = Literal["auto", "warm", "torchrun", "slurm"]
_NOTHING: Mapping[str, Any] = MappingProxyType({})


def open_launcher(
    kind: LauncherKind,
    preload: Sequence[str] = (),
    server_env: Mapping[str, str] = _NOTHING,
    slurm: Mapping[str, str | int] = _NOTHING,
) -> Launcher:
    """Return at once; a warm server imports torch and `preload` in the background.

    Every job starts from the present environment plus `server_env`. `slurm` wins over a job's own resources.
    """
    env = base_environment(server_env)
    if kind == "slurm":
        return SlurmLauncher(server_env, slurm)
    if kind == "torchrun":
        return TorchrunLauncher(env)
    warm = WarmLauncher(preload, env)
    return warm if kind == "warm" else _AutoLauncher(warm, TorchrunLauncher(env))


class _AutoLauncher:
    def __init__(self, warm: WarmLauncher, torchrun: TorchrunLauncher) -> None:
        self._warm = warm
        self._torchrun = torchrun

    def run(self, job: Job, control: JobControl) -> JobOutcome:
        obstacle = self._warm.obstacle(job)
        if obstacle is None:
            return self._warm.run(job, control)
        outcome = self._torchrun.run(job, control)
        return replace(outcome, warnings=(f"started with torchrun because {obstacle}", *outcome.warnings))

    def close(self) -> None:
        self._warm.close()
