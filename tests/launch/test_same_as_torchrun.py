"""A program sees under our launchers what it sees under plain torchrun."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.helpers import run_suite
from tests.launch.faults import PROGRAMS, entry
from torchtitan_lite.launch.environment import read_at_start

ARGUMENTS = ["--name 'two words'", "é", "'$HOME;*'"]
DIFFER_BY_JOB = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE", "SEEN", "CODE"}
OF_THE_SHELL = {"PWD", "OLDPWD", "SHLVL", "_", "PATH", "PYTEST_CURRENT_TEST"}
OURS = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TORCHINDUCTOR_", "TORCH_TRACE", "TITAN_TEST_", "PYTHONHASHSEED")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a földer")
    shutil.copytree(PROGRAMS, folder / "programs")
    (folder / "other").mkdir()
    (folder / "other" / "python").write_text(f'#!/bin/sh\nOTHER=yes exec "{sys.executable}" "$@"\n')
    (folder / "other" / "python").chmod(0o755)

    def mirror(name, env=(), ngpu=2, **settings):
        (folder / name).mkdir(exist_ok=True)
        env = {"SEEN": str(folder / name), **dict(env)}
        return entry(name, folder / "programs/mirror.py", *ARGUMENTS, ngpu=ngpu, env=env, **settings)

    as_module = mirror("module").replace(f'script = "{folder}/programs/mirror.py"', 'module = "mirror"')
    for file in ("mirror.py", "beside_mirror.py"):
        shutil.copy(PROGRAMS / file, folder)
    entries = [
        mirror("warm"),
        mirror("torchrun", {"PYTHONHASHSEED": "1"}),
        mirror("other", ngpu=1, python=str(folder / "other" / "python")),
        mirror("exit_code", {"CODE": "7"}, ngpu=1),
        entry("aborts", "forks.py", "c_exit_handler", ngpu=1, env={"PYTHONHASHSEED": "1"}),
        as_module,
    ]
    return run_suite(folder, "[suite]\nexpect = { steps = 0 }\nwrites = ['.']\n" + "".join(entries))


def seen(run, name, rank=0):
    return json.loads((run.out.parent / name / f"rank{rank}.json").read_text())


@pytest.fixture(scope="module")
def plain(run):
    """The command that the test recorded. Plain torchrun listens on every interface, so it gets its own network."""
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c"]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"], "/usr/sbin"])
    env = {**os.environ, "PATH": path}
    if not shutil.which("unshare") or subprocess.run([*isolated, "ip link set lo up"], env=env).returncode:
        pytest.skip("plain torchrun is only run in a network namespace, which needs unshare and ip")
    (run.out.parent / "plain").mkdir()
    command = run["warm"].jobs[0].command.replace(str(run.out.parent / "warm"), str(run.out.parent / "plain"))
    subprocess.run([*isolated, f"ip link set lo up && {command}"], env=env, check=True, timeout=600)
    return [seen(run, "plain", rank) for rank in (0, 1)]


@pytest.mark.parametrize("launcher", ["warm", "torchrun"])
def test_a_script_sees_the_same_start(run, plain, launcher):
    assert (run[launcher].status, run[launcher].jobs[0].launcher) == ("passed", launcher)
    assert plain[0]["same"]["argv"][1:] == ["--name", "two words", "é", "$HOME;*"]
    assert [seen(run, launcher, rank)["same"] for rank in (0, 1)] == [rank["same"] for rank in plain]


@pytest.mark.parametrize("launcher", ["warm", "torchrun"])
def test_a_script_sees_the_same_variables(run, plain, launcher):
    def comparable(env):
        kept = {name: value for name, value in env.items() if not (name in OF_THE_SHELL or name.startswith(OURS))}
        return {name: name in DIFFER_BY_JOB or value for name, value in kept.items()}

    for rank in (0, 1):
        assert comparable(seen(run, launcher, rank)["env"]) == comparable(plain[rank]["env"])


def test_a_module_runs_as_with_python_m(run):
    same, folder = seen(run, "module")["same"], run.out.parent
    assert (same["name"], same["spec"], same["is_main"]) == ("__main__", "mirror", True)
    assert (same["argv"][0], same["path"][0], same["cwd"]) == (str(folder / "mirror.py"), str(folder), str(folder))


def test_each_rank_has_its_own_random_numbers_and_the_same_under_any_launcher(run):
    draws = {name: [seen(run, name, rank)["draws"] for rank in (0, 1)] for name in ("warm", "module", "torchrun")}
    assert [len(set(generator)) for generator in zip(*draws["warm"], strict=True)] == [2, 2, 2]
    assert draws["warm"] == draws["module"] == draws["torchrun"]


def test_the_exit_code_is_the_programs(run):
    assert run["exit_code"].jobs[0].exit_codes == [7]
    assert run["exit_code"].reason.startswith("rank 0 exited with code 7 in mirror.py:")


def test_under_torchrun_a_rank_goes_through_pythons_whole_exit(run):
    assert (run["aborts"].jobs[0].launcher, run["aborts"].jobs[0].exit_codes) == ("torchrun", [-signal.SIGABRT])


def test_auto_picks_torchrun_and_says_why(run):
    assert run["warm"].warnings == []
    assert run["torchrun"].warnings == [
        "started with torchrun because it sets PYTHONHASHSEED, which Python or torch reads when it starts"
    ]
    assert "started with torchrun because it runs under another interpreter" in run["other"].warnings[0]
    assert seen(run, "other")["env"]["OTHER"] == "yes"


def test_warm_refuses_what_a_fork_cannot_give(tmp_path):
    run = run_suite(tmp_path, entry("logs", "habits.py", "none", env={"TORCH_LOGS": "dynamo"}), "--launcher", "warm")
    assert run["logs"].status == "failed"
    assert "it sets TORCH_LOGS" in run["logs"].reason and "use --launcher auto" in run["logs"].reason


def test_only_a_changed_variable_that_is_read_at_start_needs_torchrun():
    env = {
        "OMP_NUM_THREADS": "1",
        "TORCH_NCCL_BLOCKING_WAIT": "1",
        "MY_FLAG": "1",
        "LD_PRELOAD": "x",
        "TORCH_LOGS": "y",
    }
    assert read_at_start(env, {"OMP_NUM_THREADS": "1"}) == ["LD_PRELOAD", "TORCH_LOGS"]
