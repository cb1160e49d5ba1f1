"""Counts the work of compiling. Runs in an interpreter of its own, and writes lines of JSON to standard output."""

import cProfile
import gc
import json
import multiprocessing
import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch

from torchtitan_lite.compat.compiler import count_instructions, find_backend
from torchtitan_lite.compile_cost import benchmarks as built_in
from torchtitan_lite.compile_cost.counts import Point, superlinear_growth
from torchtitan_lite.compile_cost.definition import CompileBenchmark
from torchtitan_lite.core.callables import load_callable
from torchtitan_lite.core.errors import UsageError, did_you_mean

Send = Callable[..., None]


def main(request_text: str) -> None:
    request = json.loads(request_text)
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # Keeps a benchmark's own output out of the replies.

        def send(**fields: Any) -> None:
            print(json.dumps(fields), file=replies, flush=True)

        try:
            benchmarks = _select(_load(request["files"]), request["names"])
            kind = _kind_of_count(request["count"])
        except UsageError as error:
            send(usage=str(error))
        else:
            send(key=f"{kind}, torch {torch.__version__}, python {sys.version_info.major}.{sys.version_info.minor}")
            _measure_each(benchmarks, kind, request["timeout"], send)


def _load(files: Sequence[str]) -> list[CompileBenchmark]:
    benchmarks = built_in.build_benchmarks()
    for file in files:
        sys.path.insert(0, os.path.dirname(file))
        try:
            added = list(load_callable(f"{file}:build_benchmarks")())
        except Exception as error:
            raise UsageError(f"{file}: build_benchmarks() gave no benchmarks: {error!r}") from None
        if not added or not all(isinstance(one, CompileBenchmark) for one in added):
            raise UsageError(f"{file}: build_benchmarks() must return a list of torchtitan_lite.CompileBenchmark")
        benchmarks += added
        ((name, times),) = Counter(one.name for one in benchmarks).most_common(1)
        if times > 1:
            raise UsageError(f"{file}: there is already a benchmark named {name!r}")
    return benchmarks


def _select(benchmarks: list[CompileBenchmark], patterns: Sequence[str]) -> list[CompileBenchmark]:
    names = [one.name for one in benchmarks]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise UsageError(f"no benchmark is named {pattern!r}{did_you_mean(pattern, names)}")
    return [one for one in benchmarks if any(fnmatchcase(one.name, pattern) for pattern in patterns or ["*"])]


def _kind_of_count(asked: str) -> str:
    if asked != "calls" and count_instructions(lambda: sum(range(1000))):
        return "instructions"
    if asked == "instructions":
        raise UsageError("--count instructions, but hardware counters do not work here; use --count calls")
    return "calls"


def _measure_each(benchmarks: Sequence[CompileBenchmark], kind: str, timeout: float, send: Send) -> None:
    """Measures each in a forked process, so that no count depends on which other benchmarks ran."""
    # No gradient: on a CUDA build, tracing a backward pass starts autograd's threads, and then no fork can run one.
    torch.compile(torch.sin, backend=CompileBenchmark.backend)(torch.ones(1))
    gc.freeze()
    for benchmark in benchmarks:
        fork = multiprocessing.get_context("fork").Process(target=_measure, args=(benchmark, kind, send))
        fork.start()
        fork.join(timeout)
        if fork.exitcode is None:
            fork.kill()
            fork.join()
            send(name=benchmark.name, error=f"it did not finish in {timeout:g} s")
        elif fork.exitcode:
            send(name=benchmark.name, error=f"its process ended with code {fork.exitcode}")


def _measure(benchmark: CompileBenchmark, kind: str, send: Send) -> None:
    points: list[Point] = []
    try:
        _compile(benchmark, benchmark.sizes[0], lambda work: work())  # Warm-up: imports and one-time caches.
        for size in benchmark.sizes:
            cost, nodes = _compile(benchmark, size, _COUNTERS[kind])
            points.append(Point(size, nodes, cost))
            if superlinear_growth(points):  # It has failed, and a larger size could take hours.
                break
    except Exception as error:
        traceback.print_exc()
        cause = getattr(error, "inner_exception", error)  # Dynamo's own first line only says that the backend raised.
        send(name=benchmark.name, error=f"{type(cause).__name__}: {cause}".strip().partition("\n")[0])
    else:
        send(name=benchmark.name, points=points)


def _compile(benchmark: CompileBenchmark, size: int, counter: Callable[..., Any]) -> tuple[Any, int]:
    """The count, and the number of nodes in the graph."""
    torch.compiler.reset()
    torch.manual_seed(0)
    function, arguments = benchmark.build(size)
    backend = find_backend(benchmark.backend)
    nodes = []

    def measuring_backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        nodes.append(sum(len(part.graph.nodes) for part in graph.modules() if isinstance(part, torch.fx.GraphModule)))
        return backend(graph, inputs)

    compiled = torch.compile(function, backend=measuring_backend, fullgraph=True, dynamic=False)
    gc.collect()
    gc.disable()  # A collection runs finalizers, at moments that do not repeat.
    count = counter(partial(_forward_and_backward, compiled, arguments))
    gc.enable()
    if not nodes:
        raise RuntimeError("nothing was compiled")
    return count, sum(nodes)


def _forward_and_backward(compiled: Callable[..., Any], arguments: Sequence[Any]) -> None:
    result = compiled(*arguments)
    outputs = result.values() if isinstance(result, dict) else result if isinstance(result, (list, tuple)) else [result]
    if sums := [one.sum() for one in outputs if isinstance(one, torch.Tensor) and one.requires_grad]:
        torch.autograd.backward(sums)


def _count_calls(work: Callable[[], object]) -> int:
    profile = cProfile.Profile(subcalls=False, builtins=False)
    profile.runcall(work)
    return sum(entry.callcount for entry in profile.getstats())


def _count_instructions(work: Callable[[], object]) -> int:
    if (count := count_instructions(work)) is None:
        raise RuntimeError("the hardware counters stopped working")
    return count


_COUNTERS = {"calls": _count_calls, "instructions": _count_instructions}

if __name__ == "__main__":
    main(sys.argv[1])
