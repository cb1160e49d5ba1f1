"""The processes of a job under torchrun: a keeper, torchrun below it, and a keeper of its own above each rank."""

import json
import os
import socket
from dataclasses import replace

from torchtitan_lite.launch import node, processes
from torchtitan_lite.launch.keeper import Keeper
from torchtitan_lite.launch.lines import read_line, write_line
from torchtitan_lite.launch.rank import run_rank
from torchtitan_lite.launch.spec import JobSpec

_BOOT = os.path.join(os.path.dirname(__file__), "boot.py")
_SPEC = "TITAN_TEST_JOB"


def keep_torchrun(descriptor: str, python: str) -> None:
    lifeline = socket.socket(fileno=int(descriptor))
    spec = JobSpec.from_json(read_line(lifeline))
    write_line(lifeline, json.dumps({"warnings": []}))
    # Only the ranks should write a compile trace.
    for_ranks = {name: value for name, value in spec.env.items() if name == "TORCH_TRACE"}
    env = {**os.environ, **spec.env, _SPEC: replace(spec, env=for_ranks).to_json()}
    env.pop("TORCH_TRACE", None)

    def start() -> None:
        path = os.path.abspath(python)
        os.chdir(spec.cwd)
        os.execve(path, [path, "-u", _BOOT, f"{__name__}:run_torchrun"], env)

    keeper = Keeper(spec, lifeline)
    keeper.start("torchrun", start)
    keeper.keep()


def run_torchrun() -> None:
    """torchrun's store would listen on every interface, but it shares one that this process already serves."""
    from torch.distributed.run import main

    spec = JobSpec.from_json(os.environ[_SPEC])
    listener = node.listen()
    address, port = listener.getsockname()
    _store = node.serve_store(listener)
    flags = {
        "nproc-per-node": spec.ngpu,
        "master-addr": address,
        "master-port": port,
        "rdzv-id": spec.run_id,
        "log-dir": spec.live.path / "torchrun",  # By default it leaves a temporary folder behind.
    }
    main([*(f"--{name}={value}" for name, value in flags.items()), _BOOT, f"{__name__}:keep_rank"])


def keep_rank() -> int:
    processes.die_with(os.getppid())
    spec = JobSpec.from_json(os.environ.pop(_SPEC))
    name = f"rank{os.environ['RANK']}"
    keeper = Keeper(spec)
    keeper.start(name, lambda: run_rank(spec, {}))
    # When one rank fails, torchrun ends the others at once. The watchdog needs to question them first.
    keeper.keep(on_sigterm=lambda: None)
    code = keeper.exit_codes[name]
    return code if code >= 0 else 128 - code
