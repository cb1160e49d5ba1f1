"""Watching module calls and the autograd engine changes nothing that torch.compile does."""

import json
import subprocess
import sys

PROGRAM = """
import json, sys, threading, torch
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from pathlib import Path
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.probe.calls import CallTracker
from torchtitan_lite.probe.context import Instrument, ProbeContext, ProbeSettings
from torchtitan_lite.probe.loop import Tracker
from torchtitan_lite.probe.patches import apply_patches

class Watcher(Instrument):
    def before_call(self, call):
        seen.append(type(call.model.module()).__name__)

    def before_backward(self, backward):
        passes.append(backward.loss)

class Second(Instrument):
    def on_module_call(self, original, module, /, *args, **kwargs):
        threading.get_ident()  # Dynamo cannot trace it.
        return original(module, *args, **kwargs)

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
    recomputed = checkpoint_wrapper(Block())
    recomputed.compile(backend=backend, fullgraph=True)
    for call in [
        torch.compile(hooked, backend=backend, fullgraph=True),
        in_place,
        nn.Sequential(torch.compile(nn.Linear(4, 4), backend=backend)),
        torch.compile(lambda x: inner(x) + 1, backend=backend),
        torch.compile(lambda x: (0 * inner(x).sum() + 3).backward(), backend=backend),
        recomputed,
    ]:
        for _ in range(2):
            call(torch.ones(2, 4))
    return graphs, dict(counters["frames"]), sum(counters["graph_break"].values())

compile_each_way()  # torch 2.11 counts more frames the first time.
plain, seen, passes = compile_each_way(), [], []
context = ProbeContext(ProbeSettings(), JobFolders(Path()), "cpu")
context.add(Watcher(context))
apply_patches([CallTracker(context), Second(context), Tracker(context)])
print(json.dumps([plain, compile_each_way(), seen, passes]))
"""


def test_dynamo_compiles_the_same_frames_and_graphs():
    process = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    plain, watched, seen, passes = json.loads(process.stdout)
    assert len(plain[0]) > 4 and watched == plain
    assert seen[:6] == ["OptimizedModule"] * 2 + ["Block"] * 2 + ["Sequential"] * 2
    assert passes == [3, 3], "a backward pass inside a compiled function is seen"
