"""A healthy training loop with one awkward habit: `habits.py HABIT [FILE]`. It knows nothing of the runner."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

habit = sys.argv[1]
file = Path(sys.argv[2]) if len(sys.argv) > 2 else None
rank = int(os.environ["RANK"])
LONG = 20


def escape():
    """A grandchild whose parent is gone, in a session of its own, that ignores SIGTERM."""
    script = "trap '' TERM HUP; sleep 3600 >/dev/null 2>&1 & echo $!"
    pid = int(subprocess.check_output(["sh", "-c", script], start_new_session=True))
    with file.open("a") as escaped:
        print(pid, psutil.Process(pid).create_time(), file=escaped)


def wait():
    print("waiting", flush=True)
    while not (file and file.with_suffix(".go").exists()):
        time.sleep(0.1)


def list_sockets():
    """Those of this rank and of all that the runner has put above it."""
    chain = [psutil.Process(), *psutil.Process().parents()]
    launched = [process for process in chain if any("boot.py" in arg for arg in process.cmdline())]
    sockets = [[socket.laddr.ip, socket.status] for process in launched for socket in process.net_connections("inet")]
    print(json.dumps(sockets))


def slow_compiler(graph, _inputs):
    time.sleep(LONG)
    return graph


def write_slowly():
    time.sleep(1)
    file.write_bytes(bytes(2**21))
    return int, ()


class Slice:
    def __reduce__(self):
        return write_slowly()


def evaluate():
    model = torch.nn.TransformerEncoderLayer(64, 4).eval()
    end = time.monotonic() + LONG
    while time.monotonic() < end:
        model(torch.ones(64, 8, 64))


def starve():
    """Computes without a sign of progress, on a core that another process takes nine tenths of."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as rival:
        os.nice(10)
        end = time.monotonic() + LONG
        while time.monotonic() < end:
            pass
        rival.kill()


def leak():
    token = os.environ["HUB_TOKEN"]
    os.write(1, f"logging in with {token[:5]}".encode())
    time.sleep(0.3)
    os.write(1, f"{token[5:]}\n".encode())
    raise PermissionError(f"{token} was refused")


def flood():
    print("the first line")
    for _ in range(1024):
        os.write(1, (b"x" * 1023 + b"\n") * 1024)
    print(f"the last line; the supervisor's peak is {peak_kibibytes(os.getppid()) - supervisor_peak} KiB higher")


def peak_kibibytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def die_of_cuda_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB")


def stray_bytes():
    os.write(1, b"before \xff\xfe\x00\x1b[31m\xc3 after\n")
    os._exit(3)


def kill_supervisor():
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(3600)


supervisor_peak = peak_kibibytes(os.getppid())
HABITS = {
    "none": lambda: None,
    "escape": escape,
    "escape_and_wait": lambda: (escape(), wait()),
    "wait": wait,
    "sockets": list_sockets,
    "long_compile": lambda: torch.compile(lambda x: x + 1, backend=slow_compiler)(torch.ones(1)),
    "long_checkpoint": lambda: torch.save([Slice() for _ in range(LONG)], os.devnull),
    "long_evaluation": evaluate,
    "starved": starve if rank == 0 else lambda: None,
    "leak": leak,
    "flood": flood,
    "cuda_memory": die_of_cuda_memory,
    "stray_bytes": stray_bytes,
    "kill_supervisor": kill_supervisor,
}

dist.init_process_group("gloo")
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], lr=0.1)
for step in range({"quiet": LONG, "endless": 10**6}.get(habit, 3)):
    if habit in ("quiet", "endless"):
        time.sleep(1 if habit == "quiet" else 0.2)
    elif step == 1:
        HABITS[habit]()
    optimizer.zero_grad()
    weight.square().sum().backward()
    dist.all_reduce(weight.grad)
    optimizer.step()
dist.destroy_process_group()
