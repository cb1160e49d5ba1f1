"""Every report lays out the same fields of a finding, and no message contradicts itself."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.report.sample import HOSTILE, trained, with_update_error, write_page
from tests.report.test_terminal import replay
from torchtitan_lite.compare.layers import FirstWrongLayer
from torchtitan_lite.compare.steps import which_parameters
from torchtitan_lite.core.text import see, share, times
from torchtitan_lite.pytest_plugin.session import _explain
from torchtitan_lite.report import wording
from torchtitan_lite.report.github import publish, render_summary
from torchtitan_lite.report.junit import render_junit
from torchtitan_lite.report.terminal import TerminalReporter
from torchtitan_lite.results import events
from torchtitan_lite.results.model import Finding, Lint, Place, RunResult, StoredCheck

FIELDS = ["the average was lost", "step 5", "rank 1", "(Linear)", "src/train.py:40 (loads it)", "one", "two", "save it"]


def failure(root, text=None):
    def place(line, role):
        return Place(file="src/train.py", path=f"{root}/src/train.py", line=line, role=role)

    cause = Finding(
        what=text or "the average was lost",
        check="restored",
        step=5,
        ranks=[1],
        module="0",
        module_class="Linear",
        place=place(40, "loads it"),
        evidence=[text or "fact one", f"fact two {see('_references/t@taped')}"],
        fix=text or "save it",
    )
    others = [
        Finding(what="the update differs", check="resume", step=5, evidence=["a repeated fact"]),
        Finding(what="the ranks share samples", check="lint:same_data", place=place(7, ""), fix="shard them"),
        Finding(what="one seed", check="lint:same_seed", level="warning", place=place(9, ""), fix="add the rank"),
    ]
    lints = [Lint(id=one.lint, detail=one.text) for one in others[1:]]
    return trained("t", "failed", reason=cause.reason, findings=[cause, *others], lints=lints)


def test_each_report_has_every_field(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    result = RunResult(tests=[failure(tmp_path)])
    replay(result)
    for text in (capsys.readouterr().out, render_summary(result), render_junit(result), _explain(result.tests[0])):
        plain = text.replace("\\", "")
        assert all(part in plain for part in (*FIELDS, "module `0`", "titan-test explain restored")), text
        assert "the update differs (step 5)" in plain and "a repeated fact" not in plain
        assert all(part in plain for part in ("the ranks share samples", "src/train.py:7", "shard them"))


def test_a_lint_that_warns_has_its_line(tmp_path, capsys):
    result = RunResult(tests=[failure(tmp_path)])
    replay(result)
    for text in (capsys.readouterr().out, render_summary(result).replace("\\", ""), render_junit(result)):
        assert "src/train.py:9" in text and "add the rank" in text


def test_paths_can_be_opened_from_where_the_user_stands(tmp_path, monkeypatch, capsys):
    (tmp_path / "src").mkdir()
    monkeypatch.chdir(tmp_path / "src")
    replay(RunResult(tests=[failure(tmp_path)]))
    output = capsys.readouterr().out
    assert "(Linear), train.py:40" in output and "(see out/_references/t@taped)" in output


@pytest.mark.parametrize(
    ("checkout", "places"),
    [
        ("", ["src/train.py,line=40", "src/train.py,line=7", "src/train.py,line=9"]),
        ("other", ["suites/suite.toml,line=12"]),
    ],
)
def test_annotations_stand_on_the_scripts_lines_if_those_are_in_the_checkout(
    tmp_path, monkeypatch, capsys, checkout, places
):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path / checkout))
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    publish(RunResult(tests=[failure(tmp_path)]))
    lines = capsys.readouterr().out.splitlines()
    levels = ["error", "error", "warning"]
    assert [line.partition(",title")[0] for line in lines] == [
        f"::{a} file={b}" for a, b in zip(levels, places, strict=False)
    ]
    assert all(part in lines[0] for part in FIELDS)


def test_the_page_shows_the_fields_as_text(visit, tmp_path):
    hostile = failure(tmp_path, HOSTILE).model_copy(update={"name": "hostile"})
    file = write_page(RunResult(tests=[failure(tmp_path), hostile]), tmp_path)
    expect(visit(file).locator(".failure").first).to_contain_text("Fix: save it")
    page = visit(file, "test=t")
    expect(page.locator(".failure > .finding dt")).to_have_text(["where", "evidence", "fix"])
    for part in FIELDS:
        expect(page.locator(".failure")).to_contain_text(part)
    expect(page.get_by_role("region", name="Lints")).to_contain_text("src/train.py:9")
    page = visit(file, "test=hostile")
    expect(page.locator(".failure > .finding")).to_contain_text("<script>window.ran=1</script>")
    assert page.evaluate("window.ran") is None


def test_a_reason_is_the_cause_and_its_step():
    assert Finding(what="it broke", step=5, evidence=["a"], fix="b").reason == "it broke (step 5)"
    assert Finding(what="step 5 repeats", step=5, check="lint:repeated_data").reason == "repeated_data: step 5 repeats"


@pytest.mark.parametrize(
    ("differing", "others", "text"),
    [
        ("0.weight 0.bias 2.weight", "scale", "every parameter differs except scale"),
        ("0.weight 2.weight", "0.bias 2.bias scale", "2 of 5 parameters differ: 0.weight and 2.weight"),
        ("h.0.ln.bias h.1.ln.bias", "h.0.fc.bias h.1.fc.bias", "only h.*.ln.bias differs (2 of 4 parameters)"),
        ("0.weight", "0.bias", "only 0.weight differs"),
    ],
)
def test_the_parameters_that_differ_are_told_from_the_others(differing, others, text):
    assert which_parameters(differing.split(), f"{differing} {others}".split()) == text


def test_numbers_that_differ_do_not_look_equal():
    assert [times(factor) for factor in (2.0, 0.5, 1.0004, 0.9999991)] == [
        "2 times",
        "0.5 times",
        "1.0004 times",
        "0.9999991 times",
    ]
    assert (share(0.10004, 0.1), share(0.1, 0.10004), share(0.0077), share(1.0), share(3e-9)) == (
        "10.004%",
        "10%",
        "0.77%",
        "100%",
        "3e-07%",
    )


def test_a_module_with_a_number_for_a_name_is_called_a_module():
    assert FirstWrongLayer("0", "backward").note.endswith("is in module `0`")


def test_an_error_in_the_table_has_its_own_tolerance():
    assert wording.max_error_text(with_update_error()) == "~0.0038% at step 6 (0.1% allowed)"


def test_the_counts_of_checks_add_up():
    test = trained("t", checks=[StoredCheck(name="a", passed=one) for one in [True] * 11 + [False, False, None]])
    assert wording.check_count(test) == "11 passed, 2 failed, 1 not checked"
    assert wording.unchecked_count([test]) == "1 of 14 checks not checked"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t@perturbation", "look for leaks"),
        ("t@taped-2", "for a comparison with one rank"),
        ("t@taped.float64.one_rank2", "one rank on the recorded samples, in float64, with other arguments"),
        ("t@old@again", "the old side again"),
        ("plain", "(reference, 2 ranks)"),
    ],
)
def test_a_derived_job_says_what_it_is_for(capsys, name, text):
    with TerminalReporter() as report:
        report(events.RunStarted(Path("out"), "cpu", 1))
        report(events.JobsStarted(name, 2, is_reference=True))
    assert text in capsys.readouterr().out
