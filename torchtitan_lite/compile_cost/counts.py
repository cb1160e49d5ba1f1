"""Compile-cost counts: measuring them in a worker process, storing the expected ones, and comparing the two."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.files import read_text, write_atomically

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
_DEBUG_VARIABLES = ("TORCH_TRACE", "TORCH_LOGS", "TORCH_COMPILE_DEBUG")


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
    """Yields the counts' key in the expected file, and each benchmark's measurement as it finishes."""
    request = {"files": [str(file.absolute()) for file in files], "names": names, "count": count, "timeout": timeout}
    command = [sys.executable, "-m", "torchtitan_lite.compile_cost.worker", json.dumps(request)]
    env = {name: value for name, value in os.environ.items() if name not in _DEBUG_VARIABLES} | _REPEATABLE
    with tempfile.TemporaryDirectory(prefix="titan-test-cost-", ignore_cleanup_errors=True) as cache:
        env["TORCHINDUCTOR_CACHE_DIR"] = cache
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, start_new_session=True) as worker:
            try:
                replies = _replies(worker)
                key = next(replies)["key"]
                yield key, map(_measurement, replies)
            finally:
                if worker.poll() is None:
                    with suppress(ProcessLookupError):
                        os.killpg(worker.pid, signal.SIGKILL)


def _replies(worker: "subprocess.Popen[bytes]") -> Iterator[dict[str, Any]]:
    reply = None
    for line in worker.stdout or ():
        reply = json.loads(line)
        if "usage" in reply:
            raise UsageError(reply["usage"])
        yield reply
    if worker.wait() or reply is None:
        raise UsageError(f"the measuring process ended early, with code {worker.returncode}; see its output above")


def _measurement(reply: dict[str, Any]) -> Measurement:
    return Measurement(reply["name"], [Point(*point) for point in reply.get("points", [])], reply.get("error"))


class Expected(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1]
    margin: float = Field(default=0.02, ge=0, allow_inf_nan=False)
    """The fraction by which a count may exceed the expected one."""
    counts: dict[str, dict[str, dict[int, PositiveInt]]] = {}
    """By kind of count and versions, then by benchmark, then by size."""


def load_expected(path: Path) -> Expected:
    try:
        return Expected.model_validate_json(read_text(path))
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{part}: " for part in first["loc"])
        raise UsageError(f"{path}: not a file of expected counts: {where}{first['msg']}") from None


def save_expected(path: Path, expected: Expected) -> None:
    try:
        write_atomically(path, expected.model_dump_json(indent=2) + "\n")
    except OSError as error:
        raise UsageError(f"{path}: cannot write it: {error.strerror or error}") from None


MAX_GROWTH = 1.5
"""How many times as much a node may cost in a larger graph."""


def over_expected(points: Sequence[Point], expected: Mapping[int, int], margin: float) -> list[str]:
    return [
        f"size {point.size} counts {point.cost / expected[point.size] - 1:.1%} more than expected, "
        f"beyond the margin of {margin:.1%}"
        for point in points
        if point.size in expected and point.cost > expected[point.size] * (1 + margin)
    ]


def superlinear_growth(points: Sequence[Point]) -> list[str]:
    """Compares what the added nodes cost from one size to the next, so that fixed costs hide nothing."""
    cheapest = points[0].cost / points[0].nodes
    for smaller, larger in pairwise(points):
        if larger.nodes <= smaller.nodes:
            return [f"the graph of size {larger.size} is no larger than that of size {smaller.size}"]
        per_node = (larger.cost - smaller.cost) / (larger.nodes - smaller.nodes)
        if per_node > MAX_GROWTH * cheapest:
            return [
                f"the count grows faster than the graph: a node added between sizes {smaller.size} and {larger.size} "
                f"costs {per_node / cheapest:.1f} times as much as an earlier one, and the limit is {MAX_GROWTH}"
            ]
        cheapest = min(cheapest, per_node) if per_node > 0 else cheapest
    return []
