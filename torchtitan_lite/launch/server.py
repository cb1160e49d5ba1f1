"""The warm server: it imports torch once, and forks for each request.

A request is a socket, passed over the server's own socket. The fork reads one message from it.

- For a job, the message has a `JobSpec` and the ranks to start. The fork answers with `Ready`, and the runner with the
  store's port. The fork then supervises the ranks, and sends `DONE` when they are gone.
- Otherwise the message is a `Preparation`. The fork carries it out, and then serves that socket.
"""

import atexit
import os
import signal
import socket
from functools import partial

from torchtitan_lite.launch import node
from torchtitan_lite.launch.job import JobSpec
from torchtitan_lite.launch.preload import Preloaded, Preparation, import_for_forks, preload_in_child
from torchtitan_lite.launch.supervisor import Supervisor, fork


def main(descriptor: str, *imports: str) -> None:
    import_for_forks(imports)
    _serve(socket.socket(fileno=int(descriptor)), Preloaded())
    atexit._run_exitfuncs()
    os._exit(0)


def _serve(requests: socket.socket, preloaded: Preloaded) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptor := _next_request(requests):
        with socket.socket(fileno=descriptor) as request:
            request.set_inheritable(False)
            fork(partial(_handle_request, request, requests, preloaded))


def _next_request(requests: socket.socket) -> int | None:
    try:
        return next(iter(socket.recv_fds(requests, 1, 1)[1]), None)
    except ConnectionError:
        return None


def _handle_request(request: socket.socket, requests: socket.socket, preloaded: Preloaded) -> None:
    requests.close()
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message = node.receive(request)
    if isinstance(message, Preparation):
        preload_in_child(message, preloaded, partial(_serve, request))
    elif message:
        spec = message["spec"]
        refusal = preloaded.conflict({name: spec.env[name] for name in message["test_variables"]})
        _run_job(request, spec, message["ranks"], preloaded.warnings, refusal)


def _run_job(connection: socket.socket, spec: JobSpec, ranks: list[int], warnings: list[str], refusal: str) -> None:
    listener = node.listen() if 0 in ranks else None
    store = node.handshake(connection, node.Ready(listener.getsockname()[1] if listener else 0, warnings, refusal))
    if store is None:
        return
    supervisor = Supervisor(spec, connection)
    node.start_ranks(supervisor, spec, ranks, store, listener)
    _store = listener and node.serve_store(listener)  # It starts a thread, so it comes after the forks.
    supervisor.wait()
    node.send(connection, node.DONE)
    node.receive(connection)  # The store must outlive the other supervisors' ranks.
    os._exit(0)
