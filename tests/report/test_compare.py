import pytest

from tests.report.sample import compiled, every_kind, steps, trained, write_output
from torchtitan_lite.cli.main import main
from torchtitan_lite.compare.runs import compare_runs
from torchtitan_lite.results.model import RunResult, StoredCheck


def base(status="passed", **changes):
    metrics = {"compile": compiled(), "collectives_per_step": 8, "peak_memory_mb": 100.0, "seconds": 10.0}
    return trained("t", status, **(metrics | changes))


def changes(old, new, **run):
    found = compare_runs(RunResult(tests=[old]), RunResult(tests=[new], **run)).changes
    return {change.metric: change.effect for change in found}


def nudged(quantity, factor):
    values = steps()
    setattr(values[6], quantity, factor and getattr(values[6], quantity) * factor)
    return values


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (base(), {}),
        (base("failed"), {"status": "regression"}),
        (base("timeout"), {"status": "regression"}),
        (base("xfailed"), {"status": "regression"}),
        (base("interrupted"), {"status": "regression"}),
        (base("flaky"), {"status": "note"}),
        (base("skipped", steps=[], compile=None), {"status": "note"}),
        (base(steps=nudged("loss", 1 + 5e-6)), {}),
        (base(steps=nudged("loss", 1 + 2e-5)), {"loss": "regression"}),
        (base(steps=nudged("grad_norm", 2)), {"grad_norm": "regression"}),
        (base(steps=nudged("lr", 0.5)), {"lr": "regression"}),
        (base(steps=nudged("loss", None)), {"loss": "regression"}),
        (base(steps=steps(9)), {"steps": "regression"}),
        (base(compile=compiled(recompiles=2)), {"recompiles": "regression"}),
        (base(compile=compiled(graph_breaks=0)), {"graph breaks": "improvement"}),
        (base(compile=None), {"compiled": "note"}),
        (base(collectives_per_step=9), {"collectives per step": "regression"}),
        (base(seconds=11.0), {}),
        (base(seconds=50.0, peak_memory_mb=200.0), {"time": "note", "peak memory": "note"}),
        (base(checks=[StoredCheck(name="matches", passed=None)]), {"check matches": "note"}),
    ],
)
def test_only_repeatable_metrics_are_regressions(new, expected):
    assert changes(base(), new) == expected


def test_a_fix_is_not_a_regression_although_the_numerics_change():
    expected = {"status": "improvement", "loss": "note", "grad_norm": "note"}
    assert changes(base("failed", drift_from=4), base()) == expected


def test_a_test_keeps_its_own_tolerance():
    old = base()
    old.comparisons[0].series[0].tolerance = 1e-2
    assert changes(old, base(steps=nudged("loss", 1.005))) == {}


def test_metrics_from_another_kind_of_device_are_only_reported():
    assert changes(base(), base(steps=nudged("loss", 2)), device="cuda") == {"loss": "note"}
    assert changes(base(), base(steps=nudged("loss", 2), device="cuda")) == {"loss": "note"}


def test_added_and_removed_tests():
    old = RunResult(tests=[base(), trained("gone")])
    new = RunResult(tests=[base(), trained("added"), trained("added_red", "failed")])
    found = {change.test: change.effect for change in compare_runs(old, new).changes}
    assert found == {"gone": "note", "added": "note", "added_red": "regression"}


def test_the_command_exits_1_on_a_regression_and_writes_its_page(tmp_path, capsys):
    old = write_output(every_kind(), tmp_path / "old")
    assert main(["compare", str(old), str(old / "results.json")]) == 0
    assert "No regression in 10 tests" in capsys.readouterr().out

    result = every_kind()
    result.tests[0].steps = nudged("loss", 1.5)
    result.environment.torch, result.environment.device_name = "2.16.0", "another processor"
    new = write_output(result, tmp_path / "new")
    assert main(["compare", str(old), str(new)]) == 1
    output = capsys.readouterr().out
    assert "plain: loss" in output and "first differs at step 7, by 50%" in output
    assert "torch version differs: 2.13.0, then 2.16.0" in output and "device differs" in output
    assert "1 test regressed" in (new / "compare.html").read_text()


def test_a_fake_world_is_compared_only_with_another(tmp_path, capsys):
    real = write_output(RunResult(tests=[base("failed")]), tmp_path / "real")
    dry = write_output(RunResult(tests=[base(fake_world=64, steps=[])]), tmp_path / "dry")
    assert main(["compare", str(real), str(dry)]) == main(["compare", str(dry), str(real)]) == 2
    assert capsys.readouterr().err.count(f"{dry} ran under --fake-world and trained nothing") == 2
    assert main(["compare", str(dry), str(dry)]) == 0
    assert "Both ran in a fake world" in capsys.readouterr().out


def test_runs_with_nothing_to_compare_are_refused(tmp_path, capsys):
    old = write_output(every_kind(), tmp_path / "old")
    new = write_output(RunResult(tests=[base()]), tmp_path / "new")
    assert main(["compare", str(old), str(new)]) == main(["compare", str(old), str(tmp_path)]) == 2
    errors = capsys.readouterr().err
    assert "no test in common" in errors and "results.json: cannot read it" in errors
