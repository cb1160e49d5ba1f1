"""The warm server: it imports torch once, and forks for each request.

A request is a socket, passed over the server's own socket. The fork reads one line of JSON from it: a `JobSpec`, or a
list of warm-up functions. For a job it answers with one line, supervises the ranks, and closes the socket when they
are gone. For a warm-up it calls the functions, and then becomes a server on that socket.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import pkgutil
import signal
import socket
import sys
from collections.abc import Iterator
from functools import partial

from torchtitan_lite.core.live import StoreAddress
from torchtitan_lite.launch import node
from torchtitan_lite.launch.job import JobSpec
from torchtitan_lite.launch.supervisor import Supervisor, fork

# The first optimizer imports the compiler, and torch.distributed imports the rest on first use.
_ALWAYS = ("torch", "torch._dynamo", "numpy.random", "torchtitan_lite.probe.install")


def main(descriptor: str, *preload: str) -> None:
    import_for_forks(preload)
    _serve(socket.socket(fileno=int(descriptor)), [])
    atexit._run_exitfuncs()
    os._exit(0)


def import_for_forks(preload: tuple[str, ...]) -> None:
    gc.disable()  # Imports create almost no garbage.
    for name in (*_ALWAYS, *preload):
        # A job that needs the module will show the error in its own log.
        with _without_starting_cuda(), contextlib.suppress(Exception):
            importlib.import_module(name)
    _freeze()


@contextlib.contextmanager
def _without_starting_cuda() -> Iterator[None]:
    """By default, asking whether CUDA is available starts the driver, which no fork can use afterwards."""
    was_set = "PYTORCH_NVML_BASED_CUDA_CHECK" in os.environ
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]


def _freeze() -> None:
    import torch

    if torch.cuda.is_initialized() or torch.distributed.is_initialized():
        sys.exit("titan-test: a preloaded module started CUDA or a process group, which forks cannot share")
    gc.freeze()  # Otherwise a fork's first collection would copy every page.
    gc.enable()


def _serve(requests: socket.socket, warnings: list[str]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError):
        while descriptors := socket.recv_fds(requests, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as request:
                request.set_inheritable(False)
                fork(partial(_handle_request, request, requests, warnings))


def _handle_request(request: socket.socket, requests: socket.socket, warnings: list[str]) -> None:
    requests.close()
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    line = node.read_line(request)
    if not line:
        return
    message = json.loads(line)
    if "warm_up" in message:
        _serve(request, _warm_up(message["warm_up"]))
        return
    spec = JobSpec(**message)
    node.write_line(request, json.dumps({"warnings": warnings}))
    supervisor = Supervisor(spec, request)
    listener = node.listen()
    node.start_ranks(supervisor, spec, StoreAddress(*listener.getsockname()), listener, node=0, nnodes=1)
    _store = node.serve_store(listener)  # It starts a thread, so it comes after the forks.
    supervisor.wait()
    request.close()  # The runner need not wait while the system frees this process's memory.
    os._exit(0)


def _warm_up(functions: list[str]) -> list[str]:
    warnings = []
    for name in functions:
        try:
            with _without_starting_cuda():
                pkgutil.resolve_name(name)()
        except Exception as error:
            warnings.append(f"the warm-up {name} failed, so this job may have been slower: {error!r:.300}")
    gc.collect()
    _freeze()
    return warnings
