"""A small training loop with one planted fault: `faulty.py FAULT [RANK]`. It knows nothing of the runner."""

import atexit
import ctypes
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist

fault = sys.argv[1]
guilty = int(sys.argv[2]) if len(sys.argv) > 2 else 1
rank = int(os.environ["RANK"])


def planted(name):
    return fault == name and rank == guilty


def abort_as_nccls_watchdog_does():
    os.write(2, f"[Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5)\n".encode())
    ctypes.CDLL(None).abort()


class Spinning(torch.nn.Module):
    def forward(self):
        while True:
            torch.ones(1).sum()


def misbehave():
    if planted("sleep"):
        time.sleep(3600)
    if fault == "nccl_timeout":
        if rank == guilty:
            time.sleep(3600)
        threading.Timer(4, abort_as_nccls_watchdog_does).start()
    if planted("spin_in_module"):
        Spinning()()
    if planted("spin"):
        while True:
            pass
    if planted("hold_gil"):
        ctypes.PyDLL(None).sleep(3600)
        ctypes.PyDLL(None).sleep(3600)
    if planted("stop"):
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(3600)
    if planted("raise") or fault == "all_raise":
        raise ValueError("the batch is empty")
    if planted("segfault"):
        ctypes.string_at(0)
    if planted("kill"):
        os.kill(os.getpid(), signal.SIGKILL)
    if planted("exit_0"):
        sys.exit(0)
    if planted("hard_exit_0"):
        os._exit(0)
    if planted("out_of_memory"):
        torch.empty(2**58, dtype=torch.uint8)
    if planted("extra"):
        dist.all_reduce(torch.ones(1))
    if fault == "all_sleep":
        time.sleep(3600)


def pass_activations(step):
    partner = rank ^ 1
    in_pair = step == 3 and guilty in (rank, partner)
    if fault == "pipeline_deadlock" and in_pair:
        dist.recv(torch.ones(4), partner)
    elif rank % 2 == 0:
        dist.send(torch.ones(64 if fault == "message_size" and in_pair else 4), partner)
    else:
        if step == 3 and planted("pipeline_sleep"):
            time.sleep(3600)
        dist.recv(torch.ones(4), partner)


if planted("start_up"):
    time.sleep(3600)
dist.init_process_group("gloo")
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], lr=0.1)
for step in range(1, 6):
    if step == 3:
        misbehave()
    if fault in ("pipeline_deadlock", "pipeline_sleep", "message_size"):
        pass_activations(step)
    optimizer.zero_grad()
    loss = weight.square().sum()
    loss.backward()
    dist.all_reduce(weight.grad)
    if not (step == 3 and planted("missing")):
        dist.all_reduce(torch.ones(1000 if step == 3 and planted("size") else 1))
    optimizer.step()
if planted("extra_at_end"):
    dist.all_reduce(torch.ones(1))
if planted("teardown"):
    atexit.register(lambda: time.sleep(3600))
if planted("teardown_thread"):
    threading.Thread(target=time.sleep, args=(3600,)).start()
dist.destroy_process_group()
