"""An interrupted save never replaces a good checkpoint, and old checkpoints still load."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import DEBUG_MODEL, run_suite
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.trainer.checkpoint_folder import MANIFEST, CheckpointFolder

SUITE = f"""
[suite]
config = '{DEBUG_MODEL}'
ngpu = 2
reference = false
args = ["--training.steps 4 --checkpoint.enable_checkpoint --checkpoint.interval 2 --checkpoint.keep_latest_k 1"]

[[test]]
name = "uninterrupted"

[[test]]
name = "killed"
hooks = ["hooks.py:die_in_the_second_save"]
"""
HOOKS = """
import os, signal
from torch.distributed.checkpoint import FileSystemWriter

def die_in_the_second_save(info):
    if info.step == 3:
        FileSystemWriter.finish = lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL)
"""
VERSION_1 = """{"step": 2, "weights_only": false, "dtype": "float32", "device": "cpu", "data_position": 16,
"layout": {"pp": 1, "dp_replicate": 1, "dp_shard": 2, "cp": 1, "tp": 1}, "schedule_position": 2, "version": 1}"""


def test_a_job_killed_while_it_saves_resumes_under_its_plain_torchrun_command(tmp_path):
    (tmp_path / "hooks.py").write_text(HOOKS)
    run = run_suite(tmp_path, SUITE)
    folder = run.out / "killed" / "checkpoint"
    assert run["uninterrupted"].status == "passed", run["uninterrupted"].reason
    assert run["killed"].status == "failed" and "SIGKILL" in run["killed"].reason, run["killed"].reason
    assert sorted(os.listdir(folder)) == ["step-2", "step-4.partial"]

    env = {**os.environ, "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    again = subprocess.run(run["killed"].jobs[0].command, shell=True, env=env, capture_output=True, text=True)
    assert again.returncode == 0, again.stderr
    assert "Resuming from" in again.stdout and "step 2  loss" not in again.stdout
    assert f"step 4  loss {run['uninterrupted'].steps[-1].loss:.6f}" in again.stdout
    assert os.listdir(folder) == ["step-4"]


def test_a_checkpoint_that_was_being_replaced_is_restored(tmp_path):
    for name in ("step-2.replaced", "step-2.partial"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "origin").write_text(name)
    CheckpointFolder(tmp_path).recover()
    assert os.listdir(tmp_path) == ["step-2"]
    assert (tmp_path / "step-2" / "origin").read_text() == "step-2.replaced"


def test_a_manifest_of_version_1_opens_and_a_later_one_is_refused(tmp_path):
    (tmp_path / "step-2").mkdir()
    (file := tmp_path / "step-2" / MANIFEST).write_text(VERSION_1)
    assert CheckpointFolder(tmp_path).manifest(2).data_position == 16
    file.write_text(VERSION_1.replace('"version": 1', '"version": 99'))
    with pytest.raises(UsageError, match="version 99"):
        CheckpointFolder(tmp_path).manifest(2)


def test_a_checkpoint_of_release_0_1_0_resumes_to_the_losses_of_that_release(tmp_path):
    """That release saved step 2 of this same command, and then logged these two losses."""
    here = Path(__file__).parent
    shutil.unpack_archive(here / "checkpoint_0.1.0.tar.xz", tmp_path)
    args = (
        "--training.steps 4 --training.seq_len 16 --training.warmup_steps 3 --optimizer.lr 0.05 --model.dropout 0.1 "
        "--metrics.log_freq 1 --checkpoint.enable_checkpoint --checkpoint.interval 2 --job.dump_folder ."
    )
    command = [sys.executable, here / "programs" / "tiny_llama.py", *args.split()]
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    losses = {int(step): float(loss) for step, loss in re.findall(r"step (\d)  loss (\S+)", process.stdout)}
    assert losses == pytest.approx({3: 5.777861, 4: 5.654845}, rel=1e-5)
