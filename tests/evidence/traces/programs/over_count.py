"""A plain PyTorch program whose trace has a timed region that no metric counts, as CUDA graph recording once was."""

import json
import time

import torch
from torch._dynamo.utils import dynamo_timed, get_compilation_metrics

start = time.perf_counter()
torch.compile(lambda x: x.sin() @ x, backend="aot_eager")(torch.ones(4, 4, requires_grad=True)).sum().backward()
compiled = time.perf_counter()
with dynamo_timed("uncounted_region", log_pt2_compile_event=True), dynamo_timed("inner", log_pt2_compile_event=True):
    time.sleep(0.3)
region = time.perf_counter() - compiled
with dynamo_timed("CUDAGraphNode.record", log_pt2_compile_event=True):
    time.sleep(0.2)
metrics = sum(record.duration_us for record in get_compilation_metrics()) / 1e6
print(json.dumps({"metrics": metrics, "wall": compiled - start, "region": region}))
