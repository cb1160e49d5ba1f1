from pathlib import Path

import pytest

from tests.helpers import titan_test
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.results.storage import load_results
from torchtitan_lite.runner.machine import choose_devices
from torchtitan_lite.runner.options import RunOptions

OUT = Path("out")


def test_with_no_gpu_auto_takes_the_cpu_and_says_so():
    devices = choose_devices(RunOptions(OUT), [])
    assert devices.kind == "cpu" and "No GPU found" in devices.notice


def test_with_too_few_gpus_it_stops_and_offers_both_ways_out():
    with pytest.raises(UsageError, match="use --ngpu 2 or --device cpu"):
        choose_devices(RunOptions(OUT, ngpu=4), ["H100"] * 2)


def test_cuda_is_refused_without_a_gpu():
    with pytest.raises(UsageError, match="sees no GPU"):
        choose_devices(RunOptions(OUT, device="cuda"), [])


def test_the_pool_lies_within_the_users_set(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3,7")
    assert choose_devices(RunOptions(OUT, ngpu=2), ["H100"] * 3).pool == ("5", "3")


@pytest.mark.parametrize(
    "ngpu", [pytest.param(count, marks=pytest.mark.gpu(count=count)) for count in (1, 4)], ids="{}gpu".format
)
def test_the_matrix_passes_on_gpus(tmp_path, ngpu):
    process = titan_test("run", "out", "--device", "cuda", "--ngpu", ngpu, cwd=tmp_path, timeout=3600)
    assert process.returncode == 0, process.stdout
    result = load_results(tmp_path / "out")
    assert result.device == "cuda"
    assert all(test.peak_memory_mb for test in result.tests if test.steps)
