import os
import textwrap

import pytest

from tests.report.sample import TRACEBACK, trained, write_output
from torchtitan_lite.report.artifacts import file_groups, read_logs
from torchtitan_lite.report.html import MAX_STEPS, downsample, render_html
from torchtitan_lite.results.model import Diagnosis, RunResult


def first_log(out, text, **fields):
    test = trained("t", "failed", **fields)
    write_output(RunResult(tests=[test]), out, text)
    return read_logs([test], out)[0][0]


@pytest.mark.parametrize("before", [0, 300, 150_000, 299_990])
def test_a_long_log_keeps_its_start_its_exception_and_its_end(tmp_path, before):
    lines = [f"line {number}" for number in range(300_000)]
    lines[before:before] = TRACEBACK.splitlines()
    log = first_log(tmp_path, "\n".join(lines) + "\n")
    shown = {part.line + at: text for part in log.parts for at, text in enumerate(part.text.split("\n"))}
    assert log.error_line == before + 3
    assert {1, before + 3, len(lines)} <= set(shown) and len(shown) < 6000
    assert all(lines[number - 1] == text for number, text in shown.items())


CHAINED = f"{TRACEBACK}\nDuring handling of the above exception, another exception occurred:\n\n"
KEY_ERROR = TRACEBACK.replace("ValueError: no such batch", "KeyError: 'x'")


@pytest.mark.parametrize(
    ("text", "diagnosed", "expected"),
    [
        (textwrap.indent(TRACEBACK, "[rank1]: "), None, "[rank1]: ValueError: no such batch"),
        (CHAINED + KEY_ERROR, None, "KeyError: 'x'"),
        (TRACEBACK + KEY_ERROR, None, "ValueError: no such batch"),
        (TRACEBACK + "carrying on\n" + KEY_ERROR, KEY_ERROR, "KeyError: 'x'"),
        (TRACEBACK.replace("ValueError: no such batch", "KeyboardInterrupt"), None, "KeyboardInterrupt"),
        (TRACEBACK.replace("batch", "batch\nin two lines"), None, "ValueError: no such batch"),
        ("ok\nFatal Python error: Aborted\n", KEY_ERROR, "Fatal Python error: Aborted"),
    ],
)
def test_a_log_opens_at_the_exception(tmp_path, text, diagnosed, expected):
    log = first_log(tmp_path, text, diagnosis=Diagnosis(kind="crash", summary="", first_error=diagnosed))
    assert text.split("\n")[log.error_line - 1] == expected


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


def test_a_long_test_keeps_its_spikes_its_jobs_and_its_few_measured_steps():
    test = trained("t", count=5000)
    test.steps[1234].grad_norm = 99.0
    test.steps[99].metrics = {"validation_loss": 1.0}
    for step in test.steps[3001:]:
        step.job = 2
    series = test.comparisons[0].series[2]
    series.errors, series.tolerances = [None] * 5000, [float(index) for index in range(5000)]
    series.errors[1:3] = [0.5, 0.25]
    small = downsample(test)
    numbers, series = [step.step for step in small.steps], small.comparisons[0].series[2]
    assert {100, 1235, 3001, 3002} <= set(numbers)
    assert series.errors[:4] == [None, 0.5, 0.25, None] and series.tolerances == [number - 1 for number in numbers]


def test_a_long_run_keeps_its_first_bad_step():
    test = downsample(trained("t", "failed", count=5000, drift_from=4001))
    errors = dict(zip((step.step for step in test.steps), test.comparisons[0].series[0].errors, strict=True))
    assert len(errors) <= MAX_STEPS + 10
    assert min(step for step, error in errors.items() if error > 1e-5) == 4001
    assert [step.step for step in test.comparisons[0].steps] == list(errors)
