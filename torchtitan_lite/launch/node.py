"""Starts a job's ranks on one machine, with the variables and the store that torchrun would give them."""

import os
import socket
from functools import partial

from torchtitan_lite.launch.keeper import Keeper
from torchtitan_lite.launch.rank import run_rank
from torchtitan_lite.launch.spec import JobSpec

LOOPBACK = "127.0.0.1"


def listen(address: str = LOOPBACK) -> socket.socket:
    """The system picks the port and we hold it from then on, so no other job can take it."""
    return socket.create_server((address, 0), backlog=socket.SOMAXCONN)


def serve_store(listener: socket.socket) -> object:
    """The store lives as long as the result. Another `TCPStore` of this process on that port shares it."""
    from torch.distributed import TCPStore

    address, port = listener.getsockname()
    return TCPStore(
        address, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


def start_ranks(
    keeper: Keeper, spec: JobSpec, master: tuple[str, int], listener: socket.socket | None, node: int, nnodes: int
) -> None:
    def rank_main(env: dict[str, str]) -> int:
        if listener:
            listener.close()
        return run_rank(spec, env)

    per_node = spec.ngpu // nnodes
    for local_rank in range(per_node):
        rank = node * per_node + local_rank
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
            "MASTER_ADDR": master[0],
            "MASTER_PORT": master[1],
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            "TORCHELASTIC_RUN_ID": spec.run_id,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
            "TORCHELASTIC_ERROR_FILE": spec.live.path / f"rank{rank}.elastic.json",
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": {**os.environ, **spec.env}.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
        }
        keeper.start(f"rank{rank}", partial(rank_main, {name: str(value) for name, value in env.items()}))
