"""Every report counts what was not checked, says why, and shows no inconclusive test as a pass."""

from pathlib import Path

import pytest
import xmlschema
from playwright.sync_api import expect

from tests.report.sample import steps, trained, write_output, write_page
from tests.report.test_ci_formats import outcomes
from tests.report.test_compare import changes
from tests.report.test_terminal import replay
from tests.results.test_earlier_failures import run
from torchtitan_lite.cli.main import main
from torchtitan_lite.report.github import publish, render_summary
from torchtitan_lite.report.junit import render_junit
from torchtitan_lite.results.model import RunResult, Shard, StoredCheck


def lacking(name, status, why, **more):
    test = trained(name, status, **more)
    check = StoredCheck(name="replay", passed=None, detail=f"not checked: {why}", required=status == "inconclusive")
    test.checks.append(check)
    return test


def blind(name="blind", **more):
    return lacking(name, "inconclusive", "no twin", reason="replay could not be checked: no twin", **more)


def result():
    return RunResult(tests=[trained("whole"), lacking("allowed", "passed", "a custom kernel"), blind()])


def test_each_text_report_counts_and_explains(capsys):
    replay(result())
    terminal, summary, junit = capsys.readouterr().out, render_summary(result()), render_junit(result())
    for text in (terminal, summary, junit):
        assert all(part in text for part in ("2 of 8 checks not checked", "a custom kernel", "no twin"))
    for text in (terminal, summary):
        assert "1 inconclusive, 2 passed" in text and text.count(" 2 passed, 1 not checked") == 2
    assert "INCONCLUSIVE blind" in terminal and "### Inconclusive: blind" in summary


def test_ci_shows_an_error(monkeypatch, capsys):
    assert outcomes(result()) == {"whole": [], "allowed": [], "blind": [("error", "inconclusive")]}
    xmlschema.XMLSchema(Path(__file__).with_name("junit.xsd")).validate(render_junit(result()))
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    publish(result())
    [line] = capsys.readouterr().out.splitlines()
    assert line.startswith("::error ") and "title=blind inconclusive::replay could not be checked" in line


@pytest.mark.parametrize(("other", "code"), [("passed", 3), ("failed", 1), ("interrupted", 1)])
def test_a_merge_exits_3_when_nothing_failed(tmp_path, other, code):
    for index, test in enumerate([blind(), trained("other", other)], 1):
        shard = Shard(index=index, count=2, selection="same")
        write_output(RunResult(tests=[test], shard=shard), tmp_path / str(index))
    assert main(["report", str(tmp_path / "1"), str(tmp_path / "2"), "--into", str(tmp_path / "all")]) == code


def test_lost_evidence_is_a_regression():
    assert changes(trained("t"), blind("t")) == changes(blind("t"), trained("t", "failed")) == {"status": "regression"}
    assert changes(blind("t"), trained("t")) == {"status": "improvement"}
    assert changes(trained("t", "failed"), blind("t")) == {"status": "note"}
    assert changes(blind("t"), blind("t", steps=steps(drift_from=3)))["loss"] == "regression"


def test_an_inconclusive_test_stays_until_it_runs_again(tmp_path):
    run(tmp_path, "1", a="inconclusive")
    assert run(tmp_path, "2", b="passed") == {"a": "1"}
    assert run(tmp_path, "3", a="passed") == {}


def test_the_page_counts_and_explains(visit, tmp_path):
    file = write_page(result(), tmp_path)
    page = visit(file)
    expect(page.locator("h1")).to_have_text("1 inconclusive, 2 passed · 2 of 8 checks not checked")
    expect(page.get_by_role("region", name="Inconclusive tests")).to_contain_text("no twin")
    expect(page.get_by_role("row", name="allowed")).to_contain_text("2 passed 1 not checked")
    expect(visit(file, "test=blind").locator(".failure")).to_contain_text('allow_unchecked = ["replay"]')
    expect(visit(file, "test=allowed").get_by_role("region", name="Checks")).to_contain_text("a custom kernel")
