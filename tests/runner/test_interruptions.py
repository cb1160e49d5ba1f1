"""Whatever ends a run, no finished test is lost."""

import contextlib
import os
import signal
import subprocess

import psutil
import pytest

from tests.helpers import COMMAND, run_tests, titan_test
from tests.launch.running import is_alive, wait_until
from tests.runner.tiny_suite import HEAD, entry, statuses
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.report.files import write_reports
from torchtitan_lite.results.model import RunResult, TestResult
from torchtitan_lite.results.storage import load_results, save_results


@pytest.fixture
def halfway(tmp_path, request):
    """A runner with one test passed and one in the middle of its job, and that job's process."""
    # Set either way, because the runner would inherit an ignored SIGHUP from a pytest under nohup.
    hangup = getattr(request, "param", "--default-signal=HUP")

    def has_a_verdict():
        with contextlib.suppress(UsageError):
            return statuses(load_results(tmp_path / "out")).get("quick") == "passed"

    pid_file = tmp_path / "pid"
    (tmp_path / "suite.toml").write_text(
        HEAD + entry("quick") + entry("slow", f"wait-unless go {pid_file}", "writes = ['.']")
    )
    earlier = RunResult(tests=[TestResult(name=name, status="passed") for name in ("quick", "slow")])
    (tmp_path / "out").mkdir()
    save_results(earlier.model_copy(update={"tests": earlier.tests[1:]}), tmp_path / "out")
    write_reports(earlier, tmp_path / "out")
    words = ["run", "out", "--suite", "suite.toml", "--device", "cpu"]
    with subprocess.Popen(["env", hangup, *COMMAND, *words], cwd=tmp_path, stdout=subprocess.DEVNULL) as runner:
        try:
            wait_until(lambda: has_a_verdict() and pid_file.exists() and pid_file.read_text(), "the second job")
            yield runner, psutil.Process(int(pid_file.read_text()))
        finally:
            runner.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_ranks_and_writes_all_reports(halfway, tmp_path, number):
    runner, rank = halfway
    runner.send_signal(number)
    assert runner.wait(120) == 130
    assert not is_alive(rank)
    assert statuses(load_results(tmp_path / "out")) == {"quick": "passed", "slow": "interrupted"}
    assert all("slow" in (tmp_path / "out" / name).read_text() for name in ("junit.xml", "summary.md", "report.html"))


@pytest.mark.parametrize("halfway", ["--ignore-signal=HUP"], indirect=True)
def test_under_nohup_a_closed_terminal_does_not_stop_the_run(halfway, tmp_path):
    runner, _ = halfway
    runner.send_signal(signal.SIGHUP)
    (tmp_path / "go").touch()
    assert runner.wait(120) == 0
    assert statuses(load_results(tmp_path / "out")) == {"quick": "passed", "slow": "passed"}


def test_after_kill_9_last_failed_picks_up_what_never_ran(halfway, tmp_path):
    runner, rank = halfway
    second = titan_test("run", "out", "--suite", "suite.toml", "--device", "cpu", cwd=tmp_path)
    assert second.returncode == 2 and "in use by another runner" in second.stderr

    runner.kill()
    wait_until(lambda: not is_alive(rank), "the rank to end")
    assert statuses(load_results(tmp_path / "out")) == {"quick": "passed", "slow": "interrupted"}

    assert 'errors="2"' in (tmp_path / "out/junit.xml").read_text()
    assert "2 passed" not in (tmp_path / "out/summary.md").read_text()
    assert "was killed" in (tmp_path / "out/summary.md").read_text()
    assert (tmp_path / "out/slow/logs/run1/rank0.log").exists()
    (tmp_path / "out/slow/notes.txt").write_text("mine")

    (tmp_path / "go").touch()
    again = run_tests(tmp_path / "out", "--suite", "suite.toml", "--last-failed", cwd=tmp_path)
    assert statuses(again.result) == {"slow": "passed"}
    assert (tmp_path / "out/_moved/slow/1/notes.txt").read_text() == "mine"
    assert not (tmp_path / "out/_running").exists()
    last = titan_test("run", "out", "--suite", "suite.toml", "--last-failed", cwd=tmp_path)
    assert last.returncode == 0 and "Nothing to run" in last.stdout


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_a_full_disk_loses_no_finished_test(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "fill.py").write_text(
        "import contextlib, os, pathlib, time\n"
        # A job does not see the runner's files, but its supervisor does.
        "results = pathlib.Path(f'/proc/{os.getppid()}/cwd/disk/out/results.json')\n"
        "while '\"passed\"' not in results.read_text():\n"
        "    time.sleep(0.05)\n"
        "with contextlib.suppress(OSError):\n"
        "    pathlib.Path('disk/ballast').write_bytes(bytes(4_000_000))\n"
        "pathlib.Path('disk/out/fills/model.txt').write_text('the next line to write is not at fault')\n"
    )
    (tmp_path / "a.toml").write_text(HEAD + entry("quick"))
    (tmp_path / "b.toml").write_text('[suite]\nscript = "fill.py"\nngpu = 1\n' + entry("fills"))
    script = 'mount -t tmpfs -o size=2m none disk && "$@"; status=$?; cp disk/out/results.json .; exit $status'
    words = ["run", "disk/out", "--suite", "a.toml", "--suite", "b.toml", "--device", "cpu"]
    process = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, "sh", *COMMAND, *words], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 1 and "Traceback" not in process.stderr, process.stderr
    assert "No space left on device" in process.stdout
    assert "fill.py:" not in process.stdout
    assert statuses(load_results(tmp_path))["quick"] == "passed"


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
@pytest.mark.parametrize("free_bytes", [0, 4096])
def test_a_disk_that_is_full_at_the_start_gives_a_plain_error(tmp_path, free_bytes):
    (tmp_path / "disk").mkdir()
    (tmp_path / "a.toml").write_text(HEAD + entry("quick"))
    script = f'mount -t tmpfs -o size=64k none disk && head -c {65536 - free_bytes} /dev/zero > disk/ballast && "$@"'
    args = ["run", "disk/out", "--suite", "a.toml", "--device", "cpu"]
    process = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, "sh", *COMMAND, *args], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 2 and "No space left on device" in process.stderr and "Traceback" not in process.stderr
