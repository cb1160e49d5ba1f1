import json
import shutil
from pathlib import Path

import pytest

from tests.checks.folders import TestFolder
from tests.helpers import DEBUG_MODEL, titan_test
from torchtitan_lite.cli.main import main
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.launch.environment import job_environment
from torchtitan_lite.launch.job import Job
from torchtitan_lite.launch.scheduler import visible_gpus
from torchtitan_lite.report.wording import headline
from torchtitan_lite.results.storage import load_results
from torchtitan_lite.runner.machine import choose_devices
from torchtitan_lite.runner.options import RunOptions
from torchtitan_lite.runner.plan import build_jobs, plan_tests, refuse_what_cannot_run
from torchtitan_lite.runner.run import Runner
from torchtitan_lite.runner.selection import Criteria, load_tests, select

OUT = Path("out")


def test_with_no_gpu_auto_takes_the_cpu_and_says_so():
    devices = choose_devices(RunOptions(OUT), [])
    assert devices.kind == "cpu" and "No GPU found" in devices.notice


def test_with_too_few_gpus_cuda_stops_and_offers_both_ways_out():
    with pytest.raises(UsageError, match="use --ngpu 2, or --device auto"):
        choose_devices(RunOptions(OUT, ngpu=4, device="cuda"), ["H100"] * 2)


@pytest.fixture(scope="module")
def one_gpu(tmp_path_factory):
    """The runner is told of one GPU. The ranks find none, as with a driver that is too old."""
    folder = tmp_path_factory.mktemp("one_gpu")
    tests = {"one": "ngpu = 1", "two": 'ngpu = 2\nmatches = "one"', "small": 'ngpu = 1\nmatches = "two"'}
    entries = "".join(f'[[test]]\nname = "{name}"\n{keys}\n' for name, keys in tests.items())
    (folder / "suite.toml").write_text(
        f'[suite]\nmodule = "torchtitan_lite.doctor.program"\nargs = ["correct"]\n{entries}'
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torchtitan_lite.runner.machine.find_gpus", lambda: ["H100"])
        patch.setenv("CUDA_VISIBLE_DEVICES", "1023")
        with Runner(RunOptions(folder / "out")) as runner:
            return folder / "out", runner.run(select(load_tests([folder / "suite.toml"]), Criteria()))


def test_what_does_not_fit_runs_on_the_cpu_with_its_references(one_gpu):
    out, result = one_gpu
    manifests = {path.parents[1].name: json.loads(path.read_text()) for path in out.rglob("manifest.json")}
    given = {name: (one["device"], [link["folder"] for link in one["references"]]) for name, one in manifests.items()}
    assert given == {
        "one": ("cuda", []),
        "two": ("cpu", ["_references/one@cpu"]),
        "small": ("cpu", ["two"]),
        "one@cpu": ("cpu", []),
    }
    assert [test.status for test in result.tests] == ["passed"] * 3


def test_the_device_is_the_one_that_the_ranks_used(one_gpu, tmp_path):
    out, result = one_gpu
    assert (result.tests[0].device, headline(result).partition(";")[0][-7:]) == ("cpu", " on cpu")
    assert [check.passed for check in result.tests[0].checks if check.name == "device"] == [None]

    folder = TestFolder(shutil.copytree(out, tmp_path / "out"), "one")
    folder.edit_json("manifest.json", lambda manifest: manifest.update(requires_device=True))
    assert folder.judge().reason.startswith("the test was to run on GPUs, but rank 0 used none")
    folder.edit_records("device", lambda record: record.update(types=["cpu", "cuda"]))
    on_gpu = folder.judge()
    assert (on_gpu.status, on_gpu.device) == ("passed", "cuda")
    assert "on cuda and cpu;" in headline(result.model_copy(update={"tests": [on_gpu, result.tests[1]]}))


def test_tf32_is_named_when_it_widens_the_tolerances(one_gpu, tmp_path):
    folder = TestFolder(shutil.copytree(one_gpu[0], tmp_path / "out"), "one")
    assert not any("TF32" in warning for warning in folder.judge().warnings)
    folder.edit_records("graph", lambda record: record.update(tf32=["matmul"]))
    assert any("set deterministic = true" in warning for warning in folder.judge().warnings)


def test_the_built_in_trainer_gets_a_reference_on_each_device(tmp_path):
    entries = "".join(f'[[test]]\nname = "ranks{count}"\nngpu = {count}\n' for count in (2, 4))
    (tmp_path / "suite.toml").write_text(f'[suite]\nconfig = "{DEBUG_MODEL}"\n{entries}')
    fits, too_large, *references = plan_tests(select(load_tests([tmp_path / "suite.toml"]), Criteria()), OUT, "cuda", 2)
    assert [(test.device, test.gpus_needed) for test in (fits, too_large)] == [("cuda", 2), ("cpu", 0)]
    assert [test.references["matches"].device for test in (fits, too_large)] == ["cuda", "cpu"]
    assert len({reference.folder for reference in references}) == 2


def test_the_variable_decides_how_many_real_gpus_a_job_gets(load):
    entries = "".join(f'[[test]]\nname = "{n}"\nngpu = 1\nenv.TITAN_TEST_CUDA_DEVICES = {n}\n' for n in (2, 3))
    tests = plan_tests(select(load(entries, 'script = "train.py"'), Criteria()), OUT.absolute(), "cuda", 2)
    assert [(test.device, test.gpus_needed) for test in tests] == [("cuda", 2), ("cpu", 0)]
    assert build_jobs(tests[0], RunOptions(OUT))[0].gpus_per_node == 2
    with pytest.raises(UsageError, match="needs 3 GPUs, and --ngpu is 2"):
        refuse_what_cannot_run(tests, RunOptions(OUT.absolute(), ngpu=2, device="cuda"))


@pytest.mark.parametrize("value", ["0", '"0,1"', '""', "1.5", "9999"])
def test_the_variable_must_be_a_number_of_gpus(load, value):
    with pytest.raises(UsageError, match="TITAN_TEST_CUDA_DEVICES is the number of GPUs"):
        load(f'[[test]]\nname = "t"\nenv.TITAN_TEST_CUDA_DEVICES = {value}', 'script = "train.py"')


@pytest.mark.parametrize(("device", "gpus", "visible"), [("cuda", ("3",), "3"), ("cpu", (), "-1")])
@pytest.mark.parametrize("variable", ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"])
def test_on_rocm_a_job_sees_only_its_own_gpus(monkeypatch, variable, device, gpus, visible):
    monkeypatch.setenv(variable, "2,3")
    job = Job("test", JobFolders(OUT), OUT, 1, module="train", device=device, gpus=gpus)
    assert job_environment(job)["HIP_VISIBLE_DEVICES"] == visible


def test_on_rocm_the_pool_lies_within_hips_set():
    env = {"HIP_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "0"}
    assert (visible_gpus(env, 4, rocm=True), visible_gpus(env, 4)) == (["2", "3"], ["0"])


@pytest.mark.parametrize(("ngpu", "code"), [(2, 1), (1, 0)])
def test_fail_on_skip_refuses_a_lack_of_ranks_but_not_a_declared_skip(tmp_path, capsys, ngpu, code):
    entries = f'[[test]]\nname = "declared"\nskip = "broken"\nngpu = 2\n[[test]]\nname = "other"\nngpu = {ngpu}\n'
    entries += 'skip = "also broken"\n' if ngpu == 1 else ""
    (tmp_path / "suite.toml").write_text(f'[suite]\nmodule = "json"\n{entries}')
    args = [
        "run",
        tmp_path / "out",
        "--suite",
        tmp_path / "suite.toml",
        "--device",
        "cpu",
        "--ngpu",
        1,
        "--shard",
        "1/1",
    ]
    assert main(list(map(str, args))) == 0
    assert main([*map(str, args), "--fail-on-skip"]) == code
    expected = "--fail-on-skip: other was skipped: needs 2 ranks, and --ngpu is 1\n"
    assert capsys.readouterr().err == (expected if code else "")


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
