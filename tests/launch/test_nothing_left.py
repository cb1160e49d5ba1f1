"""Processes, ports, temporary files and logs."""

import contextlib
import ipaddress
import json
import re
import subprocess

import psutil
import pytest

from tests.helpers import run_suite
from tests.launch.faults import entry
from tests.launch.running import Running, is_alive, wait_until
from torchtitan_lite.launch.supervisor import LOG_HEAD_BYTES, LOG_TAIL_BYTES

SECRET = "hunter2-0123456789"
# Under `auto`, this sends a test to torchrun.
LAUNCHERS = {"warm": {}, "torchrun": {"PYTHONHASHSEED": "1"}}


@pytest.fixture(scope="module")
def bystander():
    with subprocess.Popen(["sleep", "3600"]) as process:
        yield process
        process.kill()


@pytest.fixture(scope="module")
def run(tmp_path_factory, bystander):
    folder = tmp_path_factory.mktemp("nothing_left")
    (folder / "tmp").mkdir()
    entries = [
        entry(f"{habit}_{launcher}", "habits.py", habit, folder / f"{launcher}.pids", ngpu=ngpu, env=env, writes=["."])
        for habit, ngpu in [("sockets", 2), ("escape", 1)]
        for launcher, env in LAUNCHERS.items()
    ]
    entries += [entry(habit, "habits.py", habit, ngpu=1) for habit in ("flood", "stray_bytes", "kill_supervisor")]
    entries.append(entry("leak", "habits.py", "leak", ngpu=1, env={"HUB_TOKEN": SECRET}))
    return run_suite(folder, "".join(entries), "--jobs", 3, env={"TMPDIR": str(folder / "tmp")})


def log(run, name, rank=0):
    return (run.out / run[name].jobs[0].logs[rank]).read_bytes()


def escaped(file):
    """The processes of the file that still exist. A new process under the same id is not one of them."""
    found = []
    for pid, created in map(str.split, file.read_text().splitlines()):
        with contextlib.suppress(psutil.NoSuchProcess):
            if abs((process := psutil.Process(int(pid))).create_time() - float(created)) < 2:
                found.append(process)
    return found


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_an_escaped_descendant_is_killed_and_the_test_warned(run, launcher):
    test, pids = run[f"escape_{launcher}"], run.out.parent / f"{launcher}.pids"
    assert (test.status, test.jobs[0].launcher) == ("passed", launcher)
    assert f"left processes behind, which were killed: sleep (pid {pids.read_text().split()[0]})" in test.warnings[-1]
    assert escaped(pids) == []


def test_a_process_that_is_not_ours_lives_on(run, bystander):
    assert bystander.poll() is None


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_every_socket_is_on_loopback(run, launcher):
    assert run[f"sockets_{launcher}"].jobs[0].launcher == launcher
    for rank in (0, 1):
        sockets = json.loads(log(run, f"sockets_{launcher}", rank).splitlines()[-1])
        # Gloo listens in each rank. A warm fork has the store above it only on the server of rank 0.
        is_below_the_store = rank == 0 or launcher == "torchrun"
        assert sum(status == "LISTEN" for _, status in sockets) >= 1 + is_below_the_store, sockets
        addresses = [ipaddress.ip_address(address.removeprefix("::ffff:")) for address, _ in sockets]
        assert all(address.is_loopback for address in addresses), sockets


def test_no_temporary_file_is_left(run):
    assert list((run.out.parent / "tmp").iterdir()) == []


def test_a_gigabyte_of_output_keeps_its_ends_in_bounded_memory_and_disk(run):
    text = log(run, "flood")
    assert run["flood"].status == "passed"
    assert len(text) < LOG_HEAD_BYTES + LOG_TAIL_BYTES + 3 * 2**20
    assert b"the first line\n" in text[:1000]
    assert re.search(rb"\[titan-test: 1,0\d\d,\d\d\d,\d\d\d bytes of output left out\]", text)
    assert int(re.search(rb"the last line; the supervisor's peak is (\d+) KiB", text[-1000:])[1]) < 100 * 1024


def test_invalid_bytes_stay_in_the_log_and_spoil_no_report(run):
    assert b"before \xff\xfe\x00" in log(run, "stray_bytes")
    assert run["stray_bytes"].reason.startswith("rank 0 exited with code 3")
    assert "before ��" in run["stray_bytes"].reason
    assert "stray_bytes" in (run.out / "junit.xml").read_text(encoding="utf-8")


def test_a_secret_is_in_no_file_and_not_on_the_terminal(run):
    assert "*** was refused" in run["leak"].reason
    assert b"logging in with ***\n" in log(run, "leak")
    assert 'HUB_TOKEN="$HUB_TOKEN"' in run["leak"].jobs[0].command
    assert SECRET not in run.process.stdout + run.process.stderr
    assert [file for file in run.out.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()] == []


def test_the_loss_of_our_own_process_blames_no_rank(run):
    assert (run["kill_supervisor"].diagnosis.kind, run["kill_supervisor"].culprit_ranks) == ("infrastructure", [])


def test_a_killed_runner_takes_everything_with_it(tmp_path):
    pids = tmp_path / "pids"
    suite = "".join(
        entry(name, "habits.py", "escape_and_wait", pids, ngpu=1, env=env, writes=["."])
        for name, env in LAUNCHERS.items()
    )
    with Running(tmp_path, suite, "--jobs", 2) as running:
        for name in LAUNCHERS:
            running.wait_for_log(name, "waiting")
        processes = running.descendants()
        assert len(escaped(pids)) == 2 and set(escaped(pids)) < set(processes)
        running.process.kill()
    wait_until(lambda: not any(map(is_alive, processes)), "the runner's descendants to end")


def test_a_dead_warm_server_is_replaced(tmp_path):
    suite = entry("first", "habits.py", "wait", tmp_path / "gate", ngpu=2, writes=["."]) + entry(
        "second", "habits.py", "none", ngpu=1
    )
    with Running(tmp_path, suite, "--launcher", "warm", "--jobs", 1) as running:
        running.wait_for_log("first", "waiting")
        assert not (running.out / "second" / "logs").exists()
        children = psutil.Process(running.process.pid).children()
        servers = [child for child in children if "launch.server:main" in " ".join(child.cmdline())]
        assert len(servers) == 2
        for server in servers:
            server.kill()
        (tmp_path / "gate.go").touch()
        run = running.finish()
    assert [(test.status, test.warnings) for test in run.result.tests] == [("passed", [])] * 2


def test_a_late_gloo_worker_does_not_deadlock_the_end_of_a_job(tmp_path):
    run = run_suite(tmp_path, "".join(entry(f"late{number}", "late_worker.py", ngpu=2) for number in range(3)))
    assert [test.status for test in run.result.tests] == ["passed"] * 3
