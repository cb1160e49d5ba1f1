"""The faults of `programs/faulty.py`, planted in rank 1, and what a diagnosis has to say about each."""

import json
from pathlib import Path
from typing import NamedTuple

PROGRAMS = Path(__file__).with_name("programs")
STALL_SECONDS = 8


class Expected(NamedTuple):
    status: str
    kind: str
    culprits: list[int]
    text: str


FAULTS = {
    "sleep": Expected("timeout", "hang", [1], "rank 1 never reached all_reduce #5: it is stuck in faulty.py:"),
    "spin": Expected("timeout", "hang", [1], "ranks 0, 2 and 3 wait in all_reduce #5"),
    "spin_in_module": Expected("timeout", "hang", [1], "rank 1 never reached all_reduce #5: it is stuck in faulty.py:"),
    "nccl_timeout": Expected("failed", "hang", [1], "rank 1 never reached all_reduce #5: it is stuck in faulty.py:"),
    "hold_gil": Expected("timeout", "hang", [1], "rank 1 never reached all_reduce #5: it is stuck in faulty.py:"),
    "stop": Expected("timeout", "hang", [1], "it is stopped by a signal in faulty.py:"),
    "raise": Expected("failed", "crash", [1], "rank 1 raised ValueError in faulty.py:"),
    "segfault": Expected("failed", "crash", [1], "rank 1 was killed by SIGSEGV in faulty.py:"),
    "kill": Expected("failed", "crash", [1], "rank 1 was killed by SIGKILL"),
    "exit_0": Expected(
        "failed", "crash", [1], "rank 1 never reached all_reduce #5: it exited with code 0 in faulty.py"
    ),
    "hard_exit_0": Expected("failed", "crash", [1], "rank 1 never reached all_reduce #5: it exited with code 0"),
    "out_of_memory": Expected("failed", "out_of_memory", [1], "rank 1 ran out of memory"),
    "extra": Expected("failed", "mismatch", [1], "rank 1 added a collective in step 3"),
    "extra_at_end": Expected("failed", "mismatch", [1], "but ranks 0, 2 and 3 finished without it"),
    "missing": Expected("failed", "mismatch", [1], "rank 1 skipped a collective in step 3"),
    "size": Expected("failed", "mismatch", [1], "rank 1 called all_reduce on 1,000 float elements"),
    "message_size": Expected("failed", "mismatch", [0, 1], "rank 0 sent 256 bytes, but rank 1 expected 16"),
    "pipeline_sleep": Expected("timeout", "hang", [1], "rank 1 never reached"),
    "pipeline_deadlock": Expected("timeout", "deadlock", [0, 1], "rank 1 waits for rank 0 in recv #3"),
    "start_up": Expected("timeout", "hang", [1], "rank 1 never reached init_process_group: it is stuck in faulty.py:"),
    "teardown": Expected("timeout", "hang", [1], "rank 1 does not finish: it is stuck in faulty.py:"),
    "teardown_thread": Expected("timeout", "hang", [1], "it is waiting for a thread that does not end"),
    "all_sleep": Expected("timeout", "hang", [], "the evidence does not show which rank is at fault"),
    "all_raise": Expected("failed", "crash", [0, 1, 2, 3], "ranks 0-3 raised ValueError"),
}


def entry(name, program, *args, **settings):
    """A `[[test]]` table that runs one of the programs. JSON's scalars and arrays are TOML's too."""
    keys = {"name": name, "script": str(PROGRAMS / program), "args": list(map(str, args)), **settings}
    return "[[test]]\n" + "".join(f"{key} = {_toml(value)}\n" for key, value in keys.items())


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def fault_entry(fault, name=None, **settings):
    # A job that is expected to crash gets a limit that no busy machine can reach.
    hangs = FAULTS[fault].status == "timeout"
    return entry(name or fault, "faulty.py", fault, stall_timeout=STALL_SECONDS if hangs else 300, **settings)
