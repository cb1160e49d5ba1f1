import os

import pytest

from tests.report.sample import TRACEBACK, trained, write_output
from torchtitan_lite.report.artifacts import file_groups, read_logs
from torchtitan_lite.report.html import MAX_STEPS, downsample, render_html
from torchtitan_lite.results.model import RunResult


def first_log(out, text):
    test = trained("t", "failed")
    write_output(RunResult(tests=[test]), out, text)
    return read_logs([test], out)[0][0]


@pytest.mark.parametrize("before", [0, 300, 150_000, 299_990])
def test_a_long_log_keeps_its_start_its_first_error_and_its_end(tmp_path, before):
    lines = [f"line {number}" for number in range(300_000)]
    lines[before:before] = TRACEBACK.splitlines()
    log = first_log(tmp_path, "\n".join(lines) + "\n")
    shown = {part.line + at: text for part in log.parts for at, text in enumerate(part.text.split("\n"))}
    assert log.first_error == before + 1
    assert {1, before + 3, len(lines)} <= set(shown) and len(shown) < 6000
    assert all(lines[number - 1] == text for number, text in shown.items())


def test_a_log_reads_as_it_did_in_a_terminal_but_without_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up-token")
    log = first_log(tmp_path, "10%\r50%\r\x1b[32m100%\x1b[0m\r\nusing made-up-token\nredis://me:word@localhost\n")
    assert log.parts[0].text == "100%\nusing ***\nredis://me:***@localhost"


def test_only_regular_files_inside_the_output_folder_are_read(tmp_path):
    out, private = tmp_path / "out", tmp_path / "private"
    private.write_text("not for the page")
    out.mkdir()
    (out / "link").symlink_to(private)
    os.mkfifo(out / "pipe")
    test = trained("t", "failed", folder="..")
    test.jobs[0].logs = ["../private", str(private), "link", "pipe", "missing", "nul\0"]
    (logs,) = read_logs([test], out)
    assert all(log.problem and not log.parts for log in logs)
    assert [bool(group.problem) for group in file_groups(test, out)] == [True]


def test_failed_tests_get_the_log_budget_first(tmp_path):
    tests = [trained(f"t{n}") for n in range(500)] + [trained("red", "failed")]
    result = RunResult(tests=tests)
    write_output(result, tmp_path, "<a line of some length>\n" * 1500)
    logs = read_logs(tests, tmp_path)
    assert [len(log.parts[0].text) for log in logs[-1]] == [35_999, 35_999]
    assert logs[0][0].parts and not logs[499][1].parts
    assert len(render_html(result, tmp_path).encode()) < 3_500_000


def test_a_long_run_keeps_its_first_bad_step():
    test = downsample(trained("t", "failed", count=5000, drift_from=4001))
    errors = dict(zip((step.step for step in test.steps), test.comparisons[0].series[0].errors, strict=True))
    assert len(errors) <= MAX_STEPS + 10
    assert min(step for step, error in errors.items() if error > 1e-5) == 4001
    assert [step.step for step in test.comparisons[0].steps] == list(errors)
