"""A warm fork hides no bug that torchrun would show, preloads only what is safe, and follows a script's own workers."""

import json
import os
import socket

import pytest

from tests.helpers import run_suite
from tests.launch.faults import STALL_SECONDS, entry

LIBRARIES = {
    "library_sound": "import os\nfrom torch.nn.utils import clip_grad_norm_\nSETTING = os.environ.get('SETTING')",
    "library_thread": "import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()",
    "library_rank": "import os\nRANK = os.environ.get('RANK', '0')",
    "library_group": "import torch.distributed as d\n"
    "d.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1)",
    "library_exit": "import os\nos._exit(3)",
    "library_slow": "import time\nend = time.process_time() + 1\nwhile time.process_time() < end:\n    import sys\n"
    "    sys.modules[f'filler_{int(time.process_time() * 50)}'] = sys",
}
UNSAFE = {
    "library_thread": "it starts a thread",
    "library_rank": "it reads RANK",
    "library_group": "it starts CUDA or a process group",
    "library_exit": "importing it ended the process",
    "library_absent": "importing it raised ModuleNotFoundError",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forks")
    (installed := folder / "site-packages").mkdir()
    for name, source in LIBRARIES.items():
        (installed / f"{name}.py").write_text(source)

    def spawning(name, method, fault="none", **settings):
        return entry(name, "spawning.py", method, fault, "{output_dir}", ngpu=1, **settings)

    taken = socket.create_server(("127.0.0.1", 0))
    fixed = {"FIXED_PORT": str(taken.getsockname()[1])}
    entries = [
        entry("neighbours", "forks.py", "plain", ngpu=5),
        entry("two_jobs", "forks.py", ngpu=1, runs=[["plain"], ["plain"]]),
        *(entry(mode, "forks.py", mode, ngpu=1) for mode in ("daemon_in_torch", "joined_daemon", "idle_daemon")),
        entry("preload", "forks.py", "library", ngpu=1, preload=["library_sound"]),
        entry("preload_with_env", "forks.py", "library", ngpu=1, preload=["library_sound"], env={"SETTING": "on"}),
        entry("unsafe", "forks.py", "plain", ngpu=1, preload=[*UNSAFE, "library_sound"]),
        entry("slow_import", "forks.py", "slow_library", ngpu=2, runs=[[], []]),
        entry("progress_bar", "forks.py", "progress_bar", ngpu=1),
        spawning("one_rank", "none"),
        spawning("spawned", "spawn", matches="one_rank"),
        spawning("forked", "fork", matches="one_rank"),
        *(spawning(fault, "fork", fault, matches="one_rank") for fault in ("summed", "raise", "unjoined")),
        spawning("fixed_port", "fork", "fixed_port", matches="one_rank", env=fixed),
        spawning("stopped", "fork", "stopped", max_steps=2),
        spawning("hang", "fork", "hang", stall_timeout=STALL_SECONDS),
    ]
    env = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": with_python_path(installed)}
    with taken:
        return run_suite(folder, "".join(entries), "--launcher", "warm", "--jobs", 3, "--ngpu", 5, env=env)


def with_python_path(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def seen(run, test, rank=0, job=0):
    lines = (run.out / run[test].jobs[job].logs[rank]).read_text().splitlines()
    return json.loads(next(line for line in lines if line.startswith("{")))


def test_four_ranks_have_four_hash_seeds_and_the_fifth_differs_from_its_neighbour(run):
    assert run["neighbours"].status == "passed", run["neighbours"].reason
    hashes = [seen(run, "neighbours", rank)["hash"] for rank in range(5)]
    assert len(set(hashes[:4])) == 4 and hashes[4] != hashes[3]


def test_successive_jobs_hash_strings_differently(run):
    assert seen(run, "two_jobs", job=0)["hash"] != seen(run, "two_jobs", job=1)["hash"]


def test_a_script_that_aborts_as_it_exits_fails(run):
    assert (run["daemon_in_torch"].status, run["daemon_in_torch"].culprit_ranks) == ("failed", [0])
    assert "after its program had ended" in run["daemon_in_torch"].reason


@pytest.mark.parametrize("test", ["joined_daemon", "idle_daemon"])
def test_a_harmless_daemon_thread_passes(run, test):
    assert run[test].status == "passed", run[test].reason


@pytest.mark.parametrize(("test", "is_whole"), [("idle_daemon", True), ("progress_bar", False)])
def test_a_thread_costs_the_whole_shutdown_unless_it_is_a_progress_bars(run, test, is_whole):
    assert run[test].status == "passed", run[test].reason
    assert ("the C exit handlers ran" in (run.out / run[test].jobs[0].logs[0]).read_text()) == is_whole


def test_a_preloaded_module_is_there_before_the_script_and_only_for_its_tests(run):
    assert (seen(run, "preload")["preloaded"], run["preload"].warnings) == (["library_sound"], [])
    assert seen(run, "neighbours")["preloaded"] == []


def test_a_preloaded_module_gets_the_probes_wrappers(run):
    assert seen(run, "preload")["has_wrapper"]


def test_a_module_that_reads_the_tests_variable_is_imported_in_the_rank(run):
    assert seen(run, "preload_with_env")["setting"] == "on"
    assert "it sets SETTING, which library_sound reads" in run["preload_with_env"].warnings[0]


def test_a_module_that_forks_cannot_share_is_left_out_with_the_reason(run):
    assert (run["unsafe"].status, seen(run, "unsafe")["preloaded"]) == ("passed", ["library_sound"])
    for warning, (module, reason) in zip(run["unsafe"].warnings, UNSAFE.items(), strict=True):
        assert warning.startswith(f"{module} was not preloaded, because {reason}")


def test_an_import_that_is_slow_over_all_ranks_is_suggested_for_preload(run):
    [suggestion] = [warning for warning in run.result.warnings if "preload" in warning]
    assert 'preload = ["library_slow"]' in suggestion


@pytest.mark.parametrize("test", ["spawned", "forked", "unjoined", "fixed_port"])
def test_a_scripts_own_workers_are_the_ranks(run, test):
    assert (run[test].status, len(run[test].steps), run[test].warnings) == ("passed", 3, []), run[test].reason
    assert run.check(test, "matches").passed and run.check(test, "replicas").passed


def test_max_steps_ends_the_workers_and_their_parent(run):
    assert (run["stopped"].status, len(run["stopped"].steps)) == ("passed", 2), run["stopped"].reason


def test_workers_that_do_not_train_are_not_the_ranks(run):
    assert (run["one_rank"].status, len(run["one_rank"].steps)) == ("passed", 3), run["one_rank"].reason


def test_a_wrong_gradient_in_workers_is_found(run):
    assert (run["summed"].status, run["summed"].divergence.step) == ("failed", 1)


def test_a_worker_that_fails_is_named(run):
    assert run["raise"].reason.startswith("rank 1 raised ValueError in spawning.py:")
    assert run["hang"].reason.startswith("rank 1 never reached all_reduce #3: it is stuck in spawning.py:")
    assert [(run[test].culprit_ranks, run[test].warnings) for test in ("raise", "hang")] == [([1], [])] * 2
