"""The registry of launchers. Each is imported only when it is opened, so that the command line starts quickly."""

import pkgutil
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torchtitan_lite.launch.job import Launcher

LAUNCHERS = {
    "auto": "torchtitan_lite.launch.local:AutoLauncher",
    "warm": "torchtitan_lite.launch.local:WarmLauncher",
    "torchrun": "torchtitan_lite.launch.local:TorchrunLauncher",
    "slurm": "torchtitan_lite.launch.slurm:SlurmLauncher",
}
"""Each class is constructed from `LauncherSettings`, and follows the `Launcher` protocol."""

_EMPTY: Mapping[str, Any] = MappingProxyType({})


class LauncherSettings(NamedTuple):
    preload: Sequence[str]
    """Modules that a warm server imports, besides torch."""
    env: Mapping[str, str]
    """Variables that every job gets, on top of the runner's environment."""
    slurm: Mapping[str, str | int]
    """They override a job's own Slurm resources."""
    device_libraries: Sequence[str | None] = (None,)
    """Each `Job.device_library` to start a warm server for at once."""


def open_launcher(
    kind: str,
    preload: Sequence[str] = (),
    server_env: Mapping[str, str] = _EMPTY,
    slurm: Mapping[str, str | int] = _EMPTY,
    device_libraries: Sequence[str | None] = (None,),
) -> "Launcher":
    """Returns at once. A warm server does its imports in the background."""
    return pkgutil.resolve_name(LAUNCHERS[kind])(LauncherSettings(preload, server_env, slurm, device_libraries))
