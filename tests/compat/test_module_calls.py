"""Watching module calls changes nothing that torch.compile does."""

import functools
import importlib
import json
import subprocess
import sys

import pytest

from torchtitan_lite.compat import module_calls

PROGRAM = """
import json, sys, torch
from torch import nn
from torch._dynamo.utils import counters
from torchtitan_lite.compat.module_calls import watch_outermost_calls
from torchtitan_lite.compat.tensors import hidden_from_dynamo

class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.linear, self.breaks = nn.Linear(4, 4), breaks

    def forward(self, x):
        x = self.linear(x).sin()
        if self.breaks:
            torch._dynamo.graph_break()
        return x.cos()

def compile_each_way():
    torch._dynamo.reset()
    counters.clear()
    graphs = []
    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph.forward
    hooked, in_place, inner = Block(), Block(), nn.Sequential(Block(True), Block())
    hooked.linear.register_forward_hook(lambda module, args, output: output * 2)
    in_place.compile(backend=backend)
    for call in [
        torch.compile(hooked, backend=backend, fullgraph=True),
        in_place,
        nn.Sequential(torch.compile(nn.Linear(4, 4), backend=backend)),
        torch.compile(lambda x: inner(x) + 1, backend=backend),
    ]:
        for _ in range(2):
            call(torch.ones(2, 4))
    return graphs, dict(counters["frames"]), sum(counters["graph_break"].values())

plain, seen = compile_each_way(), []
watch_outermost_calls(hidden_from_dynamo(lambda module, *_: seen.append(type(module).__name__)), print)
print(json.dumps([plain, compile_each_way(), seen]))
"""


def test_dynamo_compiles_the_same_frames_and_graphs():
    process = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    plain, watched, seen = json.loads(process.stdout)
    assert len(plain[0]) > 4 and watched == plain
    assert seen[:6] == ["OptimizedModule"] * 2 + ["Block"] * 2 + ["Sequential"] * 2


@pytest.mark.parametrize("target", [module_calls.FETCH, module_calls.NEXT_BATCH, module_calls.FSDP_MESH_CHOSEN])
def test_an_intercepted_function_exists(target):
    assert callable(functools.reduce(getattr, target[1].split("."), importlib.import_module(target[0])))
