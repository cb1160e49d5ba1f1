import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.report.sample import HOSTILE, every_kind, hostile, linted, replayed, trained, with_experts, with_update_error
from torchtitan_lite.report.terminal import TerminalReporter
from torchtitan_lite.results import events
from torchtitan_lite.results.model import Diagnosis, RunResult

ROOT = Path(__file__).parents[2]
REPLAY = [sys.executable, "-c", "from tests.report.test_terminal import *; replay(every_kind())"]
COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def replay(result, verbose=False, line="a rank's line"):
    with TerminalReporter(verbose) as report:
        report(events.RunStarted(Path("out"), "cpu", len(result.tests)))
        for test in result.tests:
            report(events.JobsStarted(test.name, test.ngpu))
            report(events.JobProgressed(test.name, "backward", 3))
            report(events.RankOutput(test.name, 1, line))
            report(events.JobsEnded(test.name))
            report(events.TestJudged(test))
        report(events.RunFinished(Path("out"), result))


def in_terminal(**env):
    reader, writer = pty.openpty()
    with subprocess.Popen(REPLAY, stdout=writer, cwd=ROOT, env={"TERM": "xterm", "COLUMNS": "100", **env}) as process:
        os.close(writer)
        output = b""
        with open(reader, "rb", buffering=0) as terminal, pytest.raises(OSError):  # Linux ends a pty with EIO.
            while chunk := terminal.read(4096):
                output += chunk
    assert process.returncode == 0
    return output.decode()


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)


def test_a_pipe_gets_plain_lines_that_end_with_each_failure(capsys):
    replay(every_kind())
    output = capsys.readouterr().out
    assert "\x1b" not in output and "a rank's line" not in output
    assert "start   plain (2 ranks)\npassed  [ 1/10] plain (2.5 s)\n" in output
    assert "artifacts  257 kB: records 240 kB, logs 16.0 kB, references 900 B" in output
    assert (
        "TIMEOUT hangs\n"
        "  cause     rank 1 is stuck in load_batch\n"
        "  where     rank 1\n"
        "  folder    out/hangs\n"
        "  torchrun  torchrun --nproc_per_node 2 hangs.py\n"
        "  rerun     titan-test run out --suite suites/suite.toml --test hangs\n"
    ) in output
    assert output.splitlines()[-1].startswith("2 failed, 1 timed out, 1 interrupted, 1 flaky, 3 passed")


def test_a_narrow_window_loses_columns_but_no_command_is_broken(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "36")
    result = every_kind()
    replay(result)
    output = capsys.readouterr().out
    table = output[output.index("\nstatus ") : output.index("\nartifacts")].strip().splitlines()
    assert table[0].split() == ["status", "test", "time", "ranks"]
    assert len(table) == 11 and max(map(len, table)) <= 36
    assert f" {result.tests[3].rerun}\n" in output


def test_lints_marks_and_errors(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "140")
    tests = [linted(), replayed(), with_update_error(), trained("reused", cached=True, cuda_on_cpu=True)]
    replay(RunResult(tests=tests))
    output = capsys.readouterr().out
    assert (
        "lint    linted: same_data: ranks 0 and 1 train on the same samples (step 2)" in output
        and output.count("same samples") == 1
    )
    assert "titan-test explain ID says more about same_data" in output
    assert "  where     step 2, module `layers.3.attention`\n" in output
    assert "worst difference from a reference" in output and re.search(
        r"fsdp\+cp .* ~0.0038% at step 6 \(0.1% allowed\)", output
    )
    assert "reused (cached, cuda_on_cpu)" in output and output.endswith("on cpu, 1 cached; 1 lint\n")


def test_what_was_observed_the_validation_loss_and_the_expert_loads(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    replay(RunResult(tests=[with_experts()]))
    assert re.search(
        r"validation loss +expert loads +observed\n.* 3.7500 +10% to 40% +fsdp2, 2 shards", capsys.readouterr().out
    )


def test_text_cannot_drive_the_terminal_or_the_ci_runner(capsys):
    replay(hostile(), verbose=True, line=HOSTILE)
    output = capsys.readouterr().out
    assert "[bold red]" in output and "rank 1] ::error::forged" in output
    assert not re.search(r"[\x00\x07\x1b\u202e]|^\s*::|##\[", output, re.M)


def test_a_terminal_shows_live_progress_and_restores_the_cursor():
    output = in_terminal()
    assert COLOUR.search(output) and "start " not in output
    assert "-------------------- 0/10" in output
    assert output.rindex("\x1b[?25h") > output.rindex("\x1b[?25l")


def test_no_color_and_ci_leave_a_terminal_plain():
    assert not COLOUR.search(in_terminal(NO_COLOR="1"))
    assert "\x1b" not in in_terminal(NO_COLOR="1", CI="true")


def test_the_run_survives_a_closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    finished = subprocess.run(REPLAY, stdout=writer, stderr=subprocess.PIPE, cwd=ROOT)
    os.close(writer)
    assert (finished.returncode, finished.stderr) == (0, b"")


def test_a_long_traceback_is_cut_at_a_frame_and_printed_once(capsys):
    frames = "".join(f'  File "f{n}.py", line 1, in f\n    call()\n    ~~~~^^\n' for n in range(9))
    crash = Diagnosis(kind="crash", summary="it raised", first_error=f"Traceback:\n{frames}Error: a\nin two lines\n")
    replay(RunResult(tests=[trained(name, "failed", diagnosis=crash) for name in ("first", "second")]))
    output = capsys.readouterr().out
    assert 'error       File "f7.py"' in output and "^" not in output
    assert output.count("in two lines") == 1 and "error     same as in first" in output
