"""Retries, expected failures, skips, secrets and --fail-fast."""

import pytest

from tests.helpers import run_suite, titan_test
from tests.runner.tiny_suite import HEAD, entry, statuses

SECRET = "hunter2-hunter2"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("statuses")
    entries = [
        entry("broken", "fail", f'env = {{ MY_API_TOKEN = "{SECRET}" }}'),
        entry("fine"),
        entry("shaky", f"fail-once {folder}/seen", "writes = ['seen']"),
        entry("known", "fail", 'xfail = "a known fault"'),
        entry("mended", "train", 'xfail = "an old fault"'),
        entry("large", "train", "ngpu = 8"),
        entry("put_off", "train", 'skip = "not today"'),
        entry("unselected"),
        entry("dependent", "train", 'matches = "unselected"'),
        entry("orphan", "train", 'matches = "broken"', 'xfail = "not for this reason"'),
    ]
    return run_suite(folder, HEAD + "".join(entries), "--retries", "1", "--exclude", "unselected")


def test_each_test_gets_its_status_and_a_failure_does_not_stop_the_rest(run):
    assert statuses(run.result) == {
        "broken": "failed",
        "fine": "passed",
        "shaky": "flaky",
        "known": "xfailed",
        "mended": "failed",
        "large": "skipped",
        "put_off": "skipped",
        "dependent": "passed",
        "orphan": "failed",
    }
    assert run.process.returncode == 1


def test_reasons_are_given(run):
    assert "marked xfail" in run["mended"].reason
    assert "needs 8 ranks" in run["large"].reason
    assert run["put_off"].reason == "not today"


def test_each_attempt_keeps_its_logs(run):
    [attempt] = run["shaky"].attempts
    assert "the first attempt" in (run.out / attempt.folder / "logs/run1/rank0.log").read_text()
    assert "the first attempt" not in (run.out / "shaky/logs/run1/rank0.log").read_text()
    assert len(run["broken"].attempts) == 1 and not run["known"].attempts


def test_a_reference_runs_though_it_was_not_selected(run):
    assert run.check("dependent", "matches").passed
    assert [reference.name for reference in run.result.references] == ["unselected"]


def test_a_secret_stays_out_of_results_and_reports(run):
    assert "planted: " in run["broken"].reason
    texts = [(run.out / name).read_text() for name in ("results.json", "junit.xml", "summary.md", "report.html")]
    assert not any(SECRET in text for text in [*texts, run.process.stdout])


def test_a_failure_prints_its_torchrun_command(run):
    assert "torchrun" in run["broken"].jobs[0].command
    assert run["broken"].jobs[0].command in run.process.stdout


def test_results_record_where_they_come_from(run):
    environment = run.result.environment
    assert environment.torch.startswith("2.") and environment.python.startswith("3.") and environment.device_name


def test_fail_fast_leaves_the_rest_unrun(tmp_path):
    entries = [
        entry("first", "fail", "ngpu = 2"),
        entry("second", f"wait-unless never {tmp_path}/pid", "writes = ['.']"),
    ]
    run = run_suite(tmp_path, HEAD + "".join(entries), "--fail-fast")
    assert statuses(run.result) == {"first": "failed", "second": "interrupted"}
    assert run.process.returncode == 1


def test_a_run_in_which_no_test_can_run_is_an_error(tmp_path):
    process = titan_test("run", tmp_path, "--test", "3d_compile", cwd=tmp_path)
    assert process.returncode == 2 and "needs 8 ranks" in process.stderr


def test_a_missing_compiler_is_named_before_any_rank_starts(tmp_path):
    process = titan_test("run", "out", "--test", "single_compile", cwd=tmp_path, env={"CXX": "no-such-compiler"})
    assert process.returncode == 2 and "C++ compiler" in process.stderr and "single_compile" in process.stderr
    assert not (tmp_path / "out" / "single_compile").exists()


def test_a_dry_run_prints_commands_and_writes_nothing(tmp_path):
    process = titan_test("run", "out", "--test", "resume_twice", "--dry-run", "--device", "cpu", cwd=tmp_path)
    assert process.stdout.count("torchrun") == 4 and process.stdout.count("stop_after_step") == 2
    assert not (tmp_path / "out").exists()


def test_a_test_that_needs_more_ranks_keeps_its_features(tmp_path):
    entries = '[[test]]\nname = "large"\nngpu = 8\ntags = ["ac"]\nresume_at = [3]\n[[test]]\nname = "small"\nngpu = 1\n'
    run = run_suite(tmp_path, f'[suite]\nconfig = "debug_model.toml"\nreference = false\n{entries}', "--ngpu", "1")
    assert run["large"].status == "skipped" and {"fsdp", "resume"} <= set(run["large"].features)
    assert "ac" not in run["large"].features
