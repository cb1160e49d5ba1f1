"""Writes what a program can see of how it was started into the folder `$SEEN`, and exits with `$CODE`."""

import atexit
import json
import os
import random
import signal
import sys

import beside_mirror
import numpy
import torch
import torch.distributed as dist

rank = os.environ["RANK"]
main = sys.modules["__main__"]
same_everywhere = {
    "name": __name__,
    "file": __file__,
    "is_main": vars(main) is globals(),
    "spec": __spec__ and __spec__.name,
    "argv": sys.argv,
    "path": sys.path,
    "cwd": os.getcwd(),
    "neighbour": beside_mirror.__file__,
    "threads": torch.get_num_threads(),
    "unbuffered": sys.stdout.write_through,
    "signals": [repr(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)],
    "had_group": dist.is_initialized(),
}
draws = [random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item()]
# It is never closed: Python does that at exit, after the exit handlers.
seen = open(os.path.join(os.environ["SEEN"], f"rank{rank}.json"), "w")  # noqa: SIM115
atexit.register(lambda: json.dump({"same": same_everywhere, "env": dict(os.environ), "draws": draws}, seen))
dist.init_process_group("gloo")
dist.barrier()
dist.destroy_process_group()
sys.exit(int(os.environ.get("CODE", "0")))
