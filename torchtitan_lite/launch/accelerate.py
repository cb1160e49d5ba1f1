"""The variables that `accelerate launch` gives its ranks. Accelerate itself works them out, in a process of its own."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.launch.job import BOOT, LIBRARIES_VARIABLE

_SECONDS = 600
_ANSWER = "titan-test answer: "
# The runner places the ranks, and gives each one thread.
_OURS = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK", "LOCAL_RANK", "OMP_NUM_THREADS", "ACCELERATE_CPU_AFFINITY")


class AccelerateLaunch(NamedTuple):
    env: dict[str, str]
    ranks_per_node: int | None
    """None if neither the flags nor a config file set the number of processes."""


_known: dict[tuple[Any, ...], AccelerateLaunch] = {}
_lock = threading.Lock()


def accelerate_launch(flags: Sequence[str], config: Path | None, python: str | None, cwd: Path) -> AccelerateLaunch:
    """Raises `UsageError` with Accelerate's own complaint."""
    try:
        key = (*flags, config and config.read_bytes(), python, cwd.resolve())
    except OSError as error:
        raise UsageError(f"cannot read the Accelerate config {config}: {error.strerror}") from None
    with _lock:
        if key not in _known:
            _known[key] = _ask([*([f"--config_file={config.absolute()}"] if config else []), *flags], python, cwd)
        return _known[key]


def _ask(flags: list[str], python: str | None, cwd: Path) -> AccelerateLaunch:
    command = [python or sys.executable, BOOT, f"{__name__}:print_answer", *flags]
    env = {**os.environ, LIBRARIES_VARIABLE: ""}
    try:
        done = subprocess.run(
            command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"cannot ask Accelerate for its settings: {type(error).__name__}") from None
    _, found, answer = done.stdout.decode(errors="replace").rpartition(_ANSWER)
    if done.returncode or not found:
        lines = done.stderr.decode(errors="replace").strip().splitlines() or ["it started nothing"]
        errors = [number for number, line in enumerate(lines) if "error:" in line.lower()]
        raise UsageError(f"`accelerate launch` would fail: {' '.join(lines[errors[-1] if errors else -1 :])[:600]}")
    return AccelerateLaunch(*json.JSONDecoder().raw_decode(answer)[0])


def print_answer(*flags: str) -> None:
    """Runs Accelerate's own command, with each function that would start processes or probe a port replaced."""
    from accelerate.commands import launch
    from accelerate.utils import launch as environments

    def answer(args: Any, env: dict[str, str]) -> None:
        new = {name: value for name, value in env.items() if imported.get(name) != value and name not in _OURS}
        new = {name: value for name, value in new.items() if not name.endswith("_VISIBLE_DEVICES")}
        new.pop("PYTHONPATH", None)  # For DeepSpeed's own launcher, which one machine does not use.
        is_set = "num_processes" in getattr(args, "nondefault", ()) or has_config
        ranks = max(args.num_processes // (args.num_machines or 1), 1) if is_set and args.num_processes else None
        print(_ANSWER + json.dumps(AccelerateLaunch(new, ranks)))

    def refuse(*_: object) -> None:
        sys.exit("error: it is set up for TPUs or SageMaker, which titan-test cannot start")

    imported = dict(os.environ)
    args = launch.launch_command_parser().parse_args([*flags, "script.py"])
    has_config = bool(args.config_file) or os.path.isfile(launch.default_config_file)
    replacements: dict[str, Any] = {
        "multi_gpu_launcher": lambda args: answer(args, launch.prepare_multi_gpu_env(args)),
        "deepspeed_launcher": lambda args: answer(args, launch.prepare_deepspeed_cmd_env(args)[1]),
        "simple_launcher": lambda args: answer(args, launch.prepare_simple_launcher_cmd_env(args)[1]),
        "is_bf16_available": lambda *_: True,  # The ranks may get GPUs that this process lacks.
        **dict.fromkeys(("tpu_launcher", "tpu_pod_launcher", "sagemaker_launcher"), refuse),
    }
    with (
        mock.patch.multiple(launch, create=True, **replacements),
        mock.patch.object(environments, "is_port_in_use", lambda *_: False),
    ):
        launch.launch_command(args)
