"""Real Redis servers on loopback, healthy, stopped, frozen or slow."""

import signal
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

LOOPBACK = "127.0.0.1"
PASSWORD = "planted-redis-password"


def url(port):
    return f"redis://:{PASSWORD}@{LOOPBACK}:{port}/0"


@contextmanager
def redis_server(folder):
    """Yields the process and its port."""
    with socket.socket() as free:
        free.bind((LOOPBACK, 0))
        port = free.getsockname()[1]
    command = ["redis-server", "--bind", LOOPBACK, "--port", str(port), "--requirepass", PASSWORD, "--save", ""]
    # In a session of its own, so that a SIGCONT for the tests' process group does not wake a frozen server.
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            assert any("ready to accept" in line.lower() for line in process.stdout), "redis-server did not start"
            yield process, port
        finally:
            process.kill()


@contextmanager
def stopped_server(folder):
    with redis_server(folder) as (_, port):
        pass
    with socket.socket() as holder:  # It refuses connections, and keeps the port from any other program.
        holder.bind((LOOPBACK, port))
        yield port


@contextmanager
def frozen_server(folder):
    with redis_server(folder) as (process, port):
        process.send_signal(signal.SIGSTOP)
        yield port


@contextmanager
def slow_server(folder, delay):
    """A server behind a relay that delays each GET."""

    def relay(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if b"\r\nGET\r\n" in data[:20]:
                    time.sleep(delay)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((LOOPBACK, port)) as server:
                threading.Thread(target=relay, args=(server, self.request), daemon=True).start()
                relay(self.request, server)

    with redis_server(folder) as (_, port), socketserver.ThreadingTCPServer((LOOPBACK, 0), Relay) as front:
        front.daemon_threads = True
        threading.Thread(target=front.serve_forever, daemon=True).start()
        try:
            yield front.server_address[1]
        finally:
            front.shutdown()
