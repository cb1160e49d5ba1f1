"""What the CUDA path relies on, as far as it can be tried without a GPU. Some tests need a CUDA build of torch."""

import inspect
import mmap
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from torchtitan_lite.compat import c10d, compiler
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.live import LiveFolder
from torchtitan_lite.launch.preload import _without_starting_cuda

TORCH = Path(torch.__file__).parent
needs_cuda_build = pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a CUDA build of torch")


def test_every_nccl_backend_has_a_name_that_we_know():
    headers = (TORCH / "include/torch/csrc/distributed/c10d").rglob("*NCCL*.hpp")
    pattern = r'(?:kBackendName|NCCL_BACKEND_NAME) = "(.*)"'
    names = {name for header in headers for name in re.findall(pattern, header.read_text())}
    assert names and names <= {*c10d.COUNTED_BACKENDS, "nccl-lazy"}


@needs_cuda_build
def test_nccls_flight_recorder_can_be_read():
    assert c10d.recorded_collectives(["nccl2" if hasattr(dist, "ProcessGroupNCCL2") else "nccl"]) == []
    if hasattr(dist, "ProcessGroupNCCL2"):
        assert b"version" in c10d._flight_record("nccl2")


@needs_cuda_build
def test_nccl_logs_a_timeout_in_words_that_we_match():
    with (
        (TORCH / "lib/libtorch_cuda.so").open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as library,
    ):
        text = b"Aborting process on rank " if hasattr(dist, "ProcessGroupNCCL2") else b"Watchdog caught collective"
        assert library.find(text) >= 0


@pytest.mark.parametrize(
    ("line", "lost_a_peer"),
    [
        ("[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5)", True),
        ("[TC] Aborting process on rank 0 due to timeout - collective operation timed out", True),
        ("free(): invalid pointer", False),
    ],
)
def test_a_rank_that_nccl_aborts_for_waiting_is_not_the_cause(tmp_path, line, lost_a_peer):
    folders = JobFolders(tmp_path)
    (live := LiveFolder(folders)).reset()
    (live.path / "rank0.stack").write_text("Fatal Python error: Aborted\n")
    folders.logs.mkdir(parents=True)
    folders.log(0).write_text(line + "\n")
    [rank] = live.ranks(1)
    assert (rank.failed, rank.lost_a_peer) == (True, lost_a_peer)


def test_the_local_autotune_cache_is_not_remote():
    from torch._inductor.runtime.autotune_cache import LocalAutotuneCache

    args = ["an id"] if inspect.signature(LocalAutotuneCache).parameters else []
    assert not compiler.is_remote(LocalAutotuneCache(*args))


def test_the_warm_server_can_count_mig_devices_without_the_driver(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-0a1b,MIG-2c3d")
    monkeypatch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: 1)
    assert torch.cuda._device_count_nvml() == -1, "torch would now ask the driver"
    with _without_starting_cuda():
        assert torch.cuda._device_count_nvml() == 1
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "MIG-0a1b,MIG-2c3d"


SWITCHES = """
import torch
from torchtitan_lite.compat.precision import pin_full_precision
backends = torch.backends
assert backends.cudnn.conv.fp32_precision == "tf32"
pin_full_precision()
for switch in [
    'torch.set_float32_matmul_precision("high")',
    'torch.set_float32_matmul_precision("medium")',
    "backends.cuda.matmul.allow_tf32 = True",
    "backends.cudnn.allow_tf32 = True",
    "backends.cudnn.benchmark = True",
    "backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True).__enter__()",
    'backends.fp32_precision = "tf32"',
    'backends.cuda.matmul.fp32_precision = "tf32"',
    'backends.cudnn.fp32_precision = "tf32"',
    'backends.cudnn.conv.fp32_precision = "tf32"',
]:
    exec(switch)
    kinds = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    assert {kind.fp32_precision for kind in kinds} <= {"ieee", "none"}, switch
    assert not (backends.cudnn.benchmark or backends.cudnn.allow_tf32 or backends.cuda.matmul.allow_tf32), switch
"""


def test_no_switch_turns_tf32_back_on():
    process = subprocess.run([sys.executable, "-c", SWITCHES], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
