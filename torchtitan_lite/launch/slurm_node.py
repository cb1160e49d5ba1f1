"""What runs on each node of a Slurm job."""

import ipaddress
import os
import re
import socket
import subprocess
import sys
import time

from torchtitan_lite.core.live import HEARTBEAT, STOP_REQUEST
from torchtitan_lite.launch import node
from torchtitan_lite.launch.keeper import Keeper
from torchtitan_lite.launch.server import import_for_forks
from torchtitan_lite.launch.spec import JobSpec

_SPEC = "TITAN_TEST_JOB"
# Above the minute for which NFS clients may show an old file.
_SILENT_SECONDS = 120.0


def enter_node(command: list[str], env: dict[str, str], spec: str) -> None:
    """submitit calls this. A new interpreter follows, since the test may name one or set what one reads at start."""
    environment = {"OMP_NUM_THREADS": "1", **os.environ, **env, _SPEC: spec}
    os.execvpe(command[0], [*command, f"{__name__}:run_node"], environment)


def run_node() -> None:
    spec = JobSpec.from_json(os.environ.pop(_SPEC))
    number, nnodes = int(os.environ["SLURM_NODEID"]), int(os.environ["SLURM_JOB_NUM_NODES"])
    name = os.environ["SLURMD_NODENAME"]
    abandoned = _Heartbeat(spec)
    import_for_forks(())
    if abandoned():
        sys.exit(f"titan-test: {name} sees no runner in {spec.live.path}: it has ended, or the folder is not shared")
    listener = None
    if number == 0:
        address = _node_address(name) if nnodes > 1 else node.LOOPBACK
        listener = node.listen(_address_to_bind(address))
        spec.live.write("master", address=address, port=listener.getsockname()[1])
    while "master" not in spec.live.names():
        if abandoned() or STOP_REQUEST in spec.live.names():
            return
        time.sleep(0.05)
    master = spec.live.read("master")
    keeper = Keeper(spec, abandoned=abandoned)
    spec.live.write(f"node{number}", name=name)
    per_node = spec.ngpu // nnodes
    print(f"{name} runs ranks {number * per_node} to {(number + 1) * per_node - 1}", flush=True)
    node.start_ranks(keeper, spec, (master["address"], master["port"]), listener, number, nnodes)
    _store = listener and node.serve_store(listener)
    keeper.keep()
    spec.live.write(f"node{number}", name=name, done=True, told_to_stop=keeper.cut_off)
    # The store has to serve the other nodes' ranks to their end.
    while _store and not (keeper.cut_off or abandoned() or STOP_REQUEST in spec.live.names()):
        if all(spec.live.read(f"node{other}").get("done") for other in range(nnodes)):
            break
        time.sleep(0.05)
    os._exit(0)


class _Heartbeat:
    """Says whether the runner is gone. It compares no clocks, as those of two machines may differ."""

    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._beat = spec.live.read(HEARTBEAT)
        self._heard = time.monotonic()

    def __call__(self) -> bool:
        beat = self._spec.live.read(HEARTBEAT)
        if beat and beat != self._beat:
            self._beat, self._heard = beat, time.monotonic()
        return self._beat.get("run_id") != self._spec.run_id or time.monotonic() - self._heard > _SILENT_SECONDS


def _node_address(name: str) -> str:
    """The address under which Slurm itself reaches the node."""
    try:
        shown = subprocess.run(["scontrol", "show", "node", name], capture_output=True, text=True).stdout
    except OSError:
        shown = ""
    return match[1] if (match := re.search(r"NodeAddr=(\S+)", shown)) else socket.gethostname()


def _address_to_bind(address: str) -> str:
    """Debian resolves a machine's own name to loopback, and that says nothing of where the other nodes will knock."""
    resolved = socket.gethostbyname(address)
    return "" if resolved != address and ipaddress.ip_address(resolved).is_loopback else resolved
