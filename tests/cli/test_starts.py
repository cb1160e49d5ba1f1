"""The ways in which `try` and `init` start a project, and what they say when it cannot start."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.test_try import PROGRAMS, section, try_script
from tests.cli.test_try_resume import ONLY_THE_RESUME as ONLY_TRAINING
from tests.helpers import COMMAND, run_suite
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.live import LiveFolder, ModelSize
from torchtitan_lite.launch import memory
from torchtitan_lite.runner.selection import load_tests

# What is typed after `init`: the ranks, the module, and the program's arguments
COMMANDS = {
    "-m pack.train --steps 3 -- --steps 5": (2, "pack.train", "--steps 5"),
    "torchrun --standalone --nproc_per_node 8 train.py --steps 5 -m": (8, None, "--steps 5 -m"),
    "--ngpu 2 torchrun --nnodes=4 --nproc-per-node=8 -m pack.train a=1": (2, "pack.train", "a=1"),
    "torchrun --ngpu 3 --nproc-per-node gpu --rdzv-backend c10d train.py -- -x": (3, None, "-x"),
    "'MODE=fast CUDA_VISIBLE_DEVICES=0,1 torchrun --nproc_per_node=4 train.py --lr 1'": (4, None, "--lr 1"),
    "python -u -m torch.distributed.run --nproc_per_node 4 train.py": (4, None, ""),
    "python3 -m torch.distributed.launch --nproc_per_node 4 train.py": (4, None, "--local-rank={local_rank}"),
    "python -m pack.train --help": (2, "pack.train", "--help"),
    "deepspeed --include localhost:0,1,2 train.py --deepspeed": (3, None, "--local_rank={local_rank} --deepspeed"),
    "deepspeed --num_gpus=4 --no_local_rank --module pack.train": (4, "pack.train", ""),
    "--ngpu 2 accelerate launch --multi_gpu -m pack.train --multi_gpu": (2, "pack.train", "--multi_gpu"),
}
REFUSED = {
    "": "name a script",
    "torchrun --nproc_per_node 2": "name the script",
    "torchrun --nproc_per_node '$GPUS' train.py": "should be a whole number above 0, and is '$GPUS'",
    "accelerate config": "only `accelerate launch`",
    "python -c 'import train'": "put the code into a file",
    "train.sh": "is no Python script",
    "train.py --accelerate absent.yaml": "cannot read the Accelerate config",
    "train.py --lr 1": "unknown argument '--lr'",
}


@pytest.mark.parametrize("typed", COMMANDS)
def test_a_pasted_command_becomes_suite_keys(write, command, tmp_path, typed):
    write("import psutil", "pack/train.py")
    assert command("init", *shlex.split(typed))[0] == 0
    [test] = load_tests([tmp_path / "train_suite.toml"])
    assert (test.ngpu, test.program.module, " ".join(test.program.args)) == COMMANDS[typed]
    assert test.env == ({"MODE": "fast"} if "MODE" in typed else {})
    assert test.accelerate_args == (("--multi_gpu",) if "accelerate" in typed else ())
    assert not test.program.module or test.preload == ("psutil",)


@pytest.mark.parametrize("typed", REFUSED)
def test_a_command_that_cannot_be_started_is_explained(write, command, typed):
    write("torchrun train.py", "train.sh")
    code, printed = command("init", *shlex.split(typed))
    assert code == 2 and REFUSED[typed] in printed


def log(out, test, rank):
    return (out / test / f"logs/run1/rank{rank}.log").read_text()


def test_a_module_gets_its_local_rank_and_every_job_the_piped_input(tmp_path):
    words = [
        "try",
        "--device=cpu",
        "--steps=2",
        "--set=cuda_on_cpu=false",
        "--set=reference=false",
        f"--out={tmp_path}",
    ]
    words += ["deepspeed", "--module", "reports"]
    done = subprocess.run([*COMMAND, *words], cwd=PROGRAMS, input=b"x" * 150_000 + b"end\n", capture_output=True)
    assert done.returncode == 0, done.stdout
    assert b"Tested\n  - 2 ranks with DDP, in float32, on the CPU, for 2 steps\n" in done.stdout
    for test in ("two_ranks", "_references/two_ranks@replay"):
        assert "started with reports ['--local_rank=0'] 150004 end" in log(tmp_path, test, 0)
        assert "started with reports ['--local_rank=1'] 0" in log(tmp_path, test, 1)


def test_the_ranks_get_what_accelerate_would_give_them(tmp_path):
    pytest.importorskip("accelerate")
    (tmp_path / "fsdp.yaml").write_text(
        "distributed_type: FSDP\nnum_processes: 2\nfsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: true, "
        "fsdp_cpu_ram_efficient_loading: false}\n"
    )
    command = "accelerate launch --config_file fsdp.yaml --mixed_precision bf16 prepared.py"
    run = try_script(tmp_path, *ONLY_TRAINING, "--write=tests/suite.toml", *command.split())
    assert "2 ranks with FSDP2, parameters in 2 shards, in bfloat16" in section(run, "Tested"), run.process.stdout
    assert load_tests([tmp_path / "tests/suite.toml"])[0].accelerate.resolve() == tmp_path / "fsdp.yaml"


def test_a_script_that_fails_to_import_runs_once(tmp_path):
    (tmp_path / "broken.py").write_text("import absent_package\nimport torch.multiprocessing as mp\nmp.spawn(print)")
    run = try_script(tmp_path, "broken.py")
    assert run.process.returncode == 1 and "Trying" not in run.process.stdout
    assert "absent_package" in section(run, "Failed") and "make its imports work" in section(run, "Next")


def test_only_a_preload_entry_that_the_user_chose_is_warned_of(tmp_path, monkeypatch):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    (packages / "reads_rank.py").write_text("import os\nos.environ.get('RANK')")
    (tmp_path / "train.py").write_text("import reads_rank")
    suite = "[suite]\nscript = 'train.py'\nngpu = 1\nexpect = { steps = 0 }\n"
    suite += "".join(f"[[test]]\nname = '{name}'\npreload = '{name}'\n" for name in ("auto", "reads_rank"))
    monkeypatch.setattr(sys, "path", [*sys.path, str(packages)])
    run = run_suite(tmp_path, suite, env={"PYTHONPATH": str(packages)})
    assert load_tests([tmp_path / "suite.toml"])[0].preload == ("reads_rank",)
    assert not run["auto"].warnings and "reads_rank was not preloaded" in run["reads_rank"].warnings[0]


@pytest.mark.parametrize("is_filled", [False, True])
def test_a_model_that_does_not_fit_is_reported_before_the_system_kills_it(tmp_path, monkeypatch, is_filled):
    """The machine is made to seem small: 100 MB are free, and later none. Each rank's weights take 16 MB."""

    def free_bytes():
        return 0 if is_filled and len(list(Path(tmp_path).glob("outputs/**/rank*.size"))) == 2 else 100 * 10**6

    monkeypatch.setattr(memory, "free_bytes", free_bytes)
    pause = f"--set=env.PAUSE={60 if is_filled else 1}"
    run = try_script(tmp_path, "reports.py", *ONLY_TRAINING, "--set=env.SIZE=2000", pause)
    needs = "training with Adam needs about 128 MB, replay 224 MB"
    if is_filled:
        assert run["two_ranks"].diagnosis.kind == "out_of_memory" and needs in section(run, "Failed")
    else:
        assert run.process.returncode == 0 and "unlikely to fit" in run.process.stdout and needs in run.process.stdout


def test_a_rank_that_has_no_optimizer_yet_counts_in_the_estimate(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda: 50 * 10**6)
    (live := LiveFolder(JobFolders(tmp_path))).reset()
    for rank, trained in enumerate([16 * 10**6, 0]):
        live.write(f"rank{rank}.size", ModelSize(1, 16 * 10**6, trained))
    assert "training with Adam needs about 128 MB" in memory.MemoryWatch(live).warning()
