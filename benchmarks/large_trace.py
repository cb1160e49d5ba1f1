"""Time and memory of the trace readers by size: `python -m benchmarks.large_trace [MB...]`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from tests.helpers import COMMAND

_EVENT = (
    '{"ph": "X", "cat": "cpu_op", "name": "aten::op%d", "pid": 1, "tid": 1, "ts": %d.125, "dur": %d.5, '
    '"args": {"External id": %d, "Record function id": 0, "Ev Idx": %d}},\n'
)


def profile_pieces() -> Iterator[str]:
    """Operators nested four deep."""
    yield '{"traceEvents": [\n'
    for number in count():
        call, depth = divmod(number, 4)
        yield _EVENT % (number % 97, 20 * call + depth, 16 - 3 * depth, number, number)


def compile_pieces() -> Iterator[str]:
    """Spans with payloads of a usual size."""
    for number in count():
        span = {"name": "dynamo", "ph": "BE"[number % 2], "ts": 1e15 + 10 * number, "args": {"note": "x" * 400}}
        header = {"chromium_event": {}, "frame_id": number // 2000, "frame_compile_id": 0}
        yield f"V0101 00:00:00.000000 1 torch/_dynamo/utils.py:1] {json.dumps(header)}\n\t{json.dumps(span)}\n"


def write(path: Path, pieces: Iterator[str], megabytes: int, ending: str) -> None:
    with path.open("w") as file:
        size = 0
        while size < megabytes * 1e6:
            size += file.write(next(pieces))
        file.write(ending)


def main(sizes: list[int]) -> None:
    print("| Reader | Trace, MB | Seconds | Seconds a GB | Peak memory, MB |\n|---|---|---|---|---|")
    for command, pieces, ending in [
        ("profile", profile_pieces, '{"ph": "M"}]}'),
        ("compile-trace", compile_pieces, ""),
    ]:
        for megabytes in sizes:
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder, "trace"), pieces(), megabytes, ending)
                start = time.perf_counter()
                reader = subprocess.Popen([*COMMAND, command, path], stdout=subprocess.DEVNULL)
                _, status, usage = os.wait4(reader.pid, 0)
                seconds = time.perf_counter() - start
            if status:
                sys.exit(f"titan-test {command} failed")
            cells = f"{seconds:.1f} | {1000 * seconds / megabytes:.0f} | {usage.ru_maxrss / 1000:.0f}"
            print(f"| `{command}` | {megabytes} | {cells} |", flush=True)


if __name__ == "__main__":
    main([int(arg) for arg in sys.argv[1:]] or [250, 1000])
