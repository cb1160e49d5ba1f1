"""Starts the worker under conditions that make its counts repeat, and reads its answers."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torchtitan_lite.core.errors import UsageError

_REPEATABLE = {
    "PYTHONHASHSEED": "0",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
    "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0",
}
_ADDS_WORK = ("TORCH_TRACE", "TORCH_LOGS", "TORCH_COMPILE_DEBUG")


class Point(NamedTuple):
    size: int
    nodes: int
    cost: int


@dataclass(frozen=True)
class Measurement:
    name: str
    points: list[Point]
    error: str | None = None


@contextmanager
def measure(
    files: Sequence[Path], names: Sequence[str], count: str, timeout: float
) -> Iterator[tuple[str, Iterator[Measurement]]]:
    """The key that the counts belong under, and each benchmark's as it finishes."""
    request = {"files": [str(file.absolute()) for file in files], "names": names, "count": count, "timeout": timeout}
    command = [sys.executable, "-m", "torchtitan_lite.compile_cost.worker", json.dumps(request)]
    env = {name: value for name, value in os.environ.items() if name not in _ADDS_WORK} | _REPEATABLE
    with tempfile.TemporaryDirectory(prefix="titan-test-cost-", ignore_cleanup_errors=True) as cache:
        env["TORCHINDUCTOR_CACHE_DIR"] = cache
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, start_new_session=True) as worker:
            try:
                answers = _answers(worker)
                key = next(answers)["key"]
                yield key, map(_measurement, answers)
            finally:
                if worker.poll() is None:
                    with suppress(ProcessLookupError):
                        os.killpg(worker.pid, signal.SIGKILL)


def _answers(worker: "subprocess.Popen[bytes]") -> Iterator[dict[str, Any]]:
    answer = None
    for line in worker.stdout or ():
        answer = json.loads(line)
        if "usage" in answer:
            raise UsageError(answer["usage"])
        yield answer
    if worker.wait() or answer is None:
        raise UsageError(f"the process that counts ended early, with code {worker.returncode}; see its output above")


def _measurement(answer: dict[str, Any]) -> Measurement:
    return Measurement(answer["name"], [Point(*point) for point in answer.get("points", [])], answer.get("error"))
