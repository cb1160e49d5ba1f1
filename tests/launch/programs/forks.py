"""Shows what a fork could hide: `forks.py MODE`. It prints what the test asks about as its last line."""

import ctypes
import json
import os
import sys
import threading

import torch

mode = sys.argv[1]
seen = {"hash": hash("a string"), "preloaded": [name for name in sys.modules if name.startswith("library_")]}
stop = threading.Event()


def multiply():
    while not stop.is_set():
        torch.ones(200, 200).matrix_power(2)


if mode in ("daemon_in_torch", "joined_daemon"):
    thread = threading.Thread(target=multiply, daemon=True)
    thread.start()
if mode == "idle_daemon":
    threading.Thread(target=stop.wait, daemon=True).start()
if mode == "progress_bar":
    import tqdm

    monitor = tqdm.tqdm(total=1).monitor
    monitor.was_killed.set = lambda: None  # Otherwise the thread may end just before the rank looks for threads.
if mode in ("idle_daemon", "progress_bar"):
    libc = ctypes.CDLL(None)
    libc.strdup.restype = ctypes.c_void_p
    libc.__cxa_atexit(libc.puts, ctypes.c_void_p(libc.strdup(b"the C exit handlers ran")), None)
if mode == "c_exit_handler":
    libc = ctypes.CDLL(None)
    libc.__cxa_atexit(libc.abort, None, None)
if mode == "library":
    import library_sound

    seen["setting"] = library_sound.SETTING
    seen["has_wrapper"] = library_sound.clip_grad_norm_ is torch.nn.utils.clip_grad_norm_
if mode == "slow_library":
    import library_slow  # noqa: F401

weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], lr=0.1)
if int(os.environ["WORLD_SIZE"]) > 1:
    torch.distributed.init_process_group("gloo")
for _ in range(2):
    optimizer.zero_grad()
    weight.square().sum().backward()
    if torch.distributed.is_initialized():
        torch.distributed.all_reduce(weight.grad)
    optimizer.step()
if mode == "joined_daemon":
    stop.set()
    thread.join()
print(json.dumps(seen))
