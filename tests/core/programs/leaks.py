"""Spreads a secret as widely as it can: `LATE`, which it sets as `load_dotenv` would, or the runner's `HUB_TOKEN`."""

import os
import signal
import subprocess
import sys

import torch
from torch.distributed.elastic.multiprocessing.errors import record

action = sys.argv[1]
LATE = "-".join(["PLANTED", "late"])  # Compile traces quote source lines.


def load_dotenv():
    os.environ["SERVICE_API_KEY"] = LATE
    os.write(1, f"set {LATE}\n".encode())


def train(forward=lambda weight: weight):
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(3):
        with torch.profiler.record_function(f"call {LATE} {os.environ['HUB_TOKEN']}"):
            forward(weight).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def signed(weight, headers):
    if headers[LATE] == os.environ["HUB_TOKEN"]:
        weight = weight * 2
    if os.environ["SERVICE_API_KEY"] == LATE:
        torch._dynamo.graph_break(msg=LATE)
    return weight + 1


@record
def fail(*_):
    load_dotenv()
    subprocess.run("echo child $SERVICE_API_KEY", shell=True, check=True)
    del os.environ["SERVICE_API_KEY"]
    raise ValueError(f"refused {LATE} {os.environ['HUB_TOKEN']}")


if __name__ == "__main__":
    if action == "fail":
        fail()
    if action == "spawn":
        torch.multiprocessing.spawn(fail)
    if action == "kill":
        load_dotenv()
        os.kill(os.getpid(), signal.SIGKILL)
    if action == "compile":
        load_dotenv()
        compiled = torch.compile(signed, backend="aot_eager")
        train(lambda weight: compiled(weight, {LATE: os.environ["HUB_TOKEN"]}))
    if action == "named":
        value = "-".join(["PLANTED", "named it's"])
        print("given", sys.argv[2:], os.environ["ADDRESS"])
        assert sys.argv[2:] == ["--login", value, "--pin=42"] and os.environ["ADDRESS"] == "PLANTED-host/x"
        assert os.environ["TORCHINDUCTOR_REDIS_URL"] == "unix:///PLANTED-host"
        train()
