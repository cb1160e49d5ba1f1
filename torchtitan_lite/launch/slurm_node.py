"""What runs on each node of a Slurm job."""

import ipaddress
import os
import re
import socket
import subprocess
import sys
import time

from torchtitan_lite.core.live import HEARTBEAT, STOP_REQUEST, STORE, Heartbeat, NodeState, StoreAddress
from torchtitan_lite.launch import node
from torchtitan_lite.launch.isolation.view import with_view
from torchtitan_lite.launch.job import JobSpec
from torchtitan_lite.launch.preload import import_for_forks
from torchtitan_lite.launch.supervisor import Supervisor

# NFS clients may show an old file for up to a minute.
_SILENT_SECONDS = 120.0


def enter_node(command: list[str], env: dict[str, str], spec: str) -> None:
    """submitit calls this. It starts a new interpreter, since the test may name one or set variables read at start."""
    environment = {"OMP_NUM_THREADS": "1", **os.environ, **env, node.SPEC_VARIABLE: spec}
    os.execvpe(command[0], [*command, f"{__name__}:run_node"], environment)


def run_node() -> None:
    spec = JobSpec.from_json(os.environ.pop(node.SPEC_VARIABLE))
    number, nnodes = int(os.environ["SLURM_NODEID"]), int(os.environ["SLURM_JOB_NUM_NODES"])
    name = os.environ["SLURMD_NODENAME"]
    runner_is_gone = _HeartbeatMonitor(spec)
    import_for_forks(())
    if runner_is_gone():
        sys.exit(f"titan-test: {name} sees no runner in {spec.live.path}: it has ended, or the folder is not shared")
    listener = None
    if number == 0:
        address = _node_address(name) if nnodes > 1 else node.LOOPBACK
        listener = node.listen(_address_to_bind(address))
        spec.live.write(STORE, StoreAddress(address, listener.getsockname()[1]))
    while not (STORE in spec.live.names() and (store := spec.live.read(STORE, StoreAddress))):
        if runner_is_gone() or STOP_REQUEST in spec.live.names():
            return
        time.sleep(0.05)
    with with_view(spec, os.environ, nnodes) as spec:
        supervisor = Supervisor(spec, runner_is_gone=runner_is_gone)
        spec.live.write(f"node{number}", NodeState(name))
        per_node = spec.ngpu // nnodes
        print(f"{name} runs ranks {number * per_node} to {(number + 1) * per_node - 1}", flush=True)
        node.start_ranks(supervisor, spec, range(number * per_node, (number + 1) * per_node), store, listener, nnodes)
        _store = listener and node.serve_store(listener)
        supervisor.wait()
    spec.live.write(f"node{number}", NodeState(name, done=True, terminated=supervisor.terminated))
    # The store must outlive the ranks of the other nodes.
    while _store and not (supervisor.terminated or runner_is_gone() or STOP_REQUEST in spec.live.names()):
        if all(state and state.done for state in read_nodes(spec, nnodes)):
            break
        time.sleep(0.05)
    os._exit(0)


def read_nodes(spec: JobSpec, nnodes: int) -> list[NodeState | None]:
    names = spec.live.names()
    return [spec.live.read(name, NodeState) if (name := f"node{n}") in names else None for n in range(nnodes)]


class _HeartbeatMonitor:
    """Says whether the runner is gone. It compares no clocks, as those of two machines may differ."""

    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._beat = spec.live.read(HEARTBEAT, Heartbeat)
        self._heard = time.monotonic()

    def __call__(self) -> bool:
        beat = self._spec.live.read(HEARTBEAT, Heartbeat)
        if beat and beat != self._beat:
            self._beat, self._heard = beat, time.monotonic()
        is_ours = self._beat is not None and self._beat.job_id == self._spec.job_id
        return not is_ours or time.monotonic() - self._heard > _SILENT_SECONDS


def _node_address(name: str) -> str:
    """The address under which Slurm itself reaches the node."""
    try:
        shown = subprocess.run(["scontrol", "show", "node", name], capture_output=True, text=True).stdout
    except OSError:
        shown = ""
    return match[1] if (match := re.search(r"NodeAddr=(\S+)", shown)) else socket.gethostname()


def _address_to_bind(address: str) -> str:
    """Debian resolves a machine's own name to loopback, which the other nodes cannot reach."""
    resolved = socket.gethostbyname(address)
    return "" if resolved != address and ipaddress.ip_address(resolved).is_loopback else resolved
