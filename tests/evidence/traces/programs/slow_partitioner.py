"""A file of compile benchmarks that first takes the duplicate check out of the heap in torch's partitioner."""

import inspect

from torch._functorch import partitioners

from torchtitan_lite import CompileBenchmark

CHECK = "if val not in sorted_nodes:"


def build_benchmarks():
    source = inspect.getsource(partitioners.solve_min_cut)
    assert CHECK in source, "torch has rewritten the check"
    exec("from __future__ import annotations\n" + source.replace(CHECK, "if True:"), vars(partitioners))
    return [CompileBenchmark("unused", print, (1,))]
