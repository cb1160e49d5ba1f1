from tests.report.sample import trained
from torchtitan_lite.results.earlier_failures import keep_earlier_failures, load_earlier_failures
from torchtitan_lite.results.model import RunResult
from torchtitan_lite.results.storage import save_results


def run(out, started_at, suite="abc", **statuses):
    """What the runner does. Returns when each earlier failure's run started, by test."""
    keep_earlier_failures(out, set(suite) - set(statuses))
    result = RunResult(started_at=started_at, tests=[trained(name, status) for name, status in statuses.items()])
    save_results(result, out)
    return {failure.test.name: failure.started_at for failure in load_earlier_failures(out, result)}


def test_a_failure_stays_until_its_test_runs_again(tmp_path):
    assert run(tmp_path, "1", a="failed", b="timeout", c="passed") == {}
    assert run(tmp_path, "2", a="failed") == {"b": "1"}
    assert run(tmp_path, "3", c="passed") == {"a": "2", "b": "1"}
    assert run(tmp_path, "4", b="passed") == {"a": "2"}
    assert run(tmp_path, "5", a="passed") == {}
    assert [path.name for path in tmp_path.iterdir()] == ["results.json"]


def test_a_failure_goes_when_its_test_leaves_the_suite(tmp_path):
    run(tmp_path, "1", a="failed", b="failed")
    assert run(tmp_path, "2", suite="bc", c="passed") == {"b": "1"}


def test_a_file_that_is_not_ours_is_left_alone(tmp_path):
    run(tmp_path, "1", a="failed")
    file = tmp_path / "earlier_failures.json"
    file.write_text("my notes")
    assert run(tmp_path, "2", b="passed") == {} and file.read_text() == "my notes"
