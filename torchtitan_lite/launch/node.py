"""The processes that start a job's ranks on one machine: what all launchers share, and what runs around torchrun."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from torchtitan_lite.core.live import StoreAddress
from torchtitan_lite.launch.environment import hash_environment, hash_group
from torchtitan_lite.launch.isolation import guard
from torchtitan_lite.launch.isolation.view import View, enter
from torchtitan_lite.launch.job import BOOT, JobSpec
from torchtitan_lite.launch.rank import run_rank
from torchtitan_lite.launch.supervisor import Supervisor, die_with

LOOPBACK = "127.0.0.1"
SPEC_VARIABLE = "TITAN_TEST_JOB"
DONE = "done"
"""A local supervisor's last message to the runner: its ranks are gone."""


@dataclass(frozen=True)
class Ready:
    """A local supervisor's first message to the runner."""

    store_port: int = 0
    """Set by the supervisor of rank 0."""
    warnings: list[str] = field(default_factory=list)
    refusal: str = ""
    """Why the preloaded modules do not suit this job."""


def handshake(connection: socket.socket, ready: Ready) -> StoreAddress | None:
    """Wait until all of the job's supervisors are ready. None when the runner has withdrawn the job."""
    send(connection, ready)
    port = receive(connection)
    return StoreAddress(LOOPBACK, port) if port is not None else None


def listen(address: str = LOOPBACK) -> socket.socket:
    """The system picks the port, and the socket stays open so that no other job can take it."""
    return socket.create_server((address, 0), backlog=socket.SOMAXCONN)


def serve_store(listener: socket.socket) -> object:
    """The store lives as long as the result. Another `TCPStore` of this process on that port shares it."""
    from torch.distributed import TCPStore

    address, port = listener.getsockname()
    return TCPStore(
        address, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


def start_ranks(
    supervisor: Supervisor,
    spec: JobSpec,
    ranks: Iterable[int],
    store: StoreAddress,
    listener: socket.socket | None,
    nnodes: int = 1,
) -> None:
    """Each rank gets the variables that torchrun would give it."""

    def rank_main(env: dict[str, str]) -> int:
        if listener:
            listener.close()
        return run_rank(_isolate(spec), env)

    per_node = spec.ngpu // nnodes
    for rank in ranks:
        node, local_rank = divmod(rank, per_node)
        env = {
            "RANK": rank,
            "LOCAL_RANK": local_rank,
            "GROUP_RANK": node,
            "ROLE_RANK": rank,
            "ROLE_NAME": "default",
            "WORLD_SIZE": spec.ngpu,
            "LOCAL_WORLD_SIZE": per_node,
            "GROUP_WORLD_SIZE": nnodes,
            "ROLE_WORLD_SIZE": spec.ngpu,
            "MASTER_ADDR": store.host,
            "MASTER_PORT": store.port,
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            "TORCHELASTIC_RUN_ID": spec.job_id,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": {**os.environ, **spec.env}.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
        }
        supervisor.start(f"rank{rank}", partial(rank_main, {name: str(value) for name, value in env.items()}))


def _isolate(spec: JobSpec) -> JobSpec:
    """Put this rank into the job's view of the files. Returns the spec with the paths that hold there."""
    if spec.view is None:
        return spec
    view = View.of(spec.view)
    below = os.path.relpath(os.path.realpath(spec.test_dir), view.policy.staging)  # A setup's jobs have a subfolder.
    test_dir = os.path.normpath(os.path.join(view.staging, below))
    enter(view)
    guard.install(view)
    return replace(spec, test_dir=test_dir, cwd=spec.cwd if view.cwd == view.policy.cwd else view.cwd)


def supervise_torchrun(descriptor: str, python: str) -> None:
    """The process tree is: this supervisor, torchrun, one supervisor for each rank, the ranks."""
    connection = socket.socket(fileno=int(descriptor))
    spec = receive(connection)
    if spec is None or handshake(connection, Ready()) is None:
        return
    # Only the ranks should write a compile trace.
    for_ranks = {name: value for name, value in spec.env.items() if name == "TORCH_TRACE"}
    env = {**os.environ, **spec.env, SPEC_VARIABLE: replace(spec, env=for_ranks).to_json()}
    env.pop("TORCH_TRACE", None)

    def start() -> None:
        path = os.path.abspath(python)
        os.chdir(spec.cwd)
        os.execve(path, [path, "-u", BOOT, f"{__name__}:run_torchrun"], env)

    supervisor = Supervisor(spec, connection)
    supervisor.start("torchrun", start)
    supervisor.wait()
    send(connection, DONE)


def run_torchrun() -> None:
    """torchrun's store would listen on every interface, but it shares one that this process already serves."""
    from torch.distributed.run import main

    spec = JobSpec.from_json(os.environ[SPEC_VARIABLE])
    listener = listen()
    address, port = listener.getsockname()
    _store = serve_store(listener)
    flags = {
        "nproc-per-node": spec.ngpu,
        "master-addr": address,
        "master-port": port,
        "rdzv-id": spec.job_id,
        "log-dir": spec.live.path / "torchrun",  # By default it leaves a temporary folder behind.
    }
    main([*(f"--{name}={value}" for name, value in flags.items()), BOOT, f"{__name__}:supervise_rank"])


def supervise_rank() -> int:
    die_with(os.getppid())
    spec = JobSpec.from_json(os.environ[SPEC_VARIABLE])
    group = hash_group(int(os.environ["RANK"]), spec.job_number, spec.ngpu, spec.plain_fork)
    if seed := hash_environment(os.environ, group):  # torchrun gives all ranks the same variables.
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**os.environ, **seed})
    del os.environ[SPEC_VARIABLE]
    name = f"rank{os.environ['RANK']}"
    supervisor = Supervisor(spec)
    supervisor.start(name, lambda: run_rank(_isolate(spec), {}, full_exit=True))
    # When one rank fails, torchrun ends the others at once. The watchdog needs their snapshots first.
    supervisor.wait(on_sigterm=lambda: None)
    code = supervisor.exit_codes[name]
    return code if code >= 0 else 128 - code


def send(connection: socket.socket, message: Any) -> None:
    """If the other side is gone, the next `receive` shows it."""
    with contextlib.suppress(OSError), Connection(os.dup(connection.fileno())) as channel:
        channel.send(message)


def receive(connection: socket.socket) -> Any:
    """The next message, or None once the other side is gone. Both sides run the runner's interpreter."""
    with contextlib.suppress(OSError, EOFError), Connection(os.dup(connection.fileno())) as channel:
        return channel.recv()
    return None
