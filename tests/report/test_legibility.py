"""What a reader sees in Chromium: no hidden column, no broken word, and labels that say one thing."""

import pytest
from playwright.sync_api import expect

from tests.report.sample import every_kind, linted, trained, write_page
from tests.report.test_page import panel
from torchtitan_lite.cli.main import main
from torchtitan_lite.results.model import Change, ChangedLines, Divergence, OldSide, RunResult, StoredCheck

NARROW = {"width": 375, "height": 700}
HIDDEN_CELLS = """cells => cells
    .filter(cell => cell.checkVisibility() && cell.getBoundingClientRect().right > innerWidth)
    .map(cell => cell.textContent)"""
LABEL = "cell => getComputedStyle(cell, '::before').content"
LINES = """link => {
    const lines = new Map(), range = new Range(), texts = document.createTreeWalker(link, NodeFilter.SHOW_TEXT);
    for (let text; (text = texts.nextNode());) for (let at = 0; at < text.length; at++) {
        range.setStart(text, at), range.setEnd(text, at + 1);
        const { top } = [...range.getClientRects()].at(-1);
        lines.set(top, (lines.get(top) ?? "") + text.data[at]);
    }
    return [...lines.values()];
}"""
# The words that charts draw on their canvases, in order.
DRAWN_TEXTS = """() => {
    const texts = [];
    for (const { ctx } of openCharts) ctx.fillText = (text) => texts.push(String(text));
    repaintCharts();
    return new Promise((done) => requestAnimationFrame(() => done(texts)));
}"""


@pytest.mark.parametrize("name", ["diverges", "replayed", "hangs", "pipeline"])
def test_a_narrow_window_shows_every_column_of_a_test_with_its_title(visit, report, name):
    page = visit(report, f"test={name}")
    page.set_viewport_size(NARROW)
    assert page.locator("td").evaluate_all(HIDDEN_CELLS) == []
    assert "Tolerance" in page.locator("td[data-label=Tolerance]").first.evaluate(LABEL)


def test_a_narrow_comparison_shows_every_value_and_no_empty_one(visit, tmp_path):
    for name in ("old", "new"):
        write_page(every_kind(), tmp_path / name)
    assert main(["compare", str(tmp_path / "old"), str(tmp_path / "new")]) == 0
    page = visit(tmp_path / "new" / "compare.html")
    page.set_viewport_size(NARROW)
    assert page.locator("td").evaluate_all(HIDDEN_CELLS) == []
    assert "Last loss" in page.locator("#pairs td.number").first.evaluate(LABEL)
    expect(page.locator("#pairs tr", has_text="large").locator("td.number:visible")).to_have_count(0)


@pytest.mark.parametrize("view", ["coverage", "timeline", "artifacts"])
def test_a_long_name_breaks_between_its_words(visit, report, view):
    page = visit(report, f"view={view}")
    page.set_viewport_size(NARROW)
    *lines, _ = page.get_by_role("link", name="hsdp_with_tensor_parallel_and_compile").evaluate(LINES)
    assert lines and all(line.endswith("_") for line in lines)


def test_a_narrow_explanation_keeps_the_titles_of_its_table(visit, tmp_path):
    test = linted()
    test.lints[0].id = "not_learning"
    page = visit(write_page(RunResult(tests=[test]), tmp_path), "test=linted")
    page.set_viewport_size(NARROW)
    page.get_by_text("About not_learning").click()
    cell = page.locator(".manual td").nth(1)
    assert cell.get_attribute("data-label") in cell.evaluate(LABEL)


def test_only_the_tests_own_first_bad_step_is_called_that(visit, tmp_path):
    test = trained("t", "failed", drift_from=4, divergence=Divergence(step=3, quantity="weights"))
    texts = visit(write_page(RunResult(tests=[test]), tmp_path), "test=t").evaluate(DRAWN_TEXTS)
    assert {text for text in texts if "step" in text} == {"first bad step: 3", "over tolerance at step 4"}
    assert "1%" in texts and not {"1e0%", "1e-1%", "1e-2%"} & set(texts)


def test_the_checks_name_their_experiments_and_those_without_a_verdict_come_before_the_passes(visit, tmp_path):
    test = trained("t")
    test.checks += [StoredCheck(name=name, passed=True) for name in ("loss", "lint:future_leak")]
    test.checks.append(StoredCheck(name="replay", passed=None, steps=[(1, 1)]))
    rows = panel(visit(write_page(RunResult(tests=[test]), tmp_path), "test=t"), "Checks").locator("tbody tr")
    assert [row.locator("> td").all_inner_texts()[1:4] for row in rows.all()] == [
        ["replay", "", "step 1"],
        ["matches", "against one rank", ""],
        ["loss", "against one rank", ""],
        ["lint:future_leak", "perturbation", ""],
        ["trained", "", ""],
    ]


def test_a_mark_is_explained_without_a_stutter_and_a_cached_failure_never_passed(visit, tmp_path):
    test = trained("t", "failed", device="simulated", cached=True)
    notes = visit(write_page(RunResult(tests=[test]), tmp_path), "test=t").locator("h1 ~ p.muted").all_inner_texts()
    assert notes[1] == "Ran on simulated GPUs, not on real ones"
    assert notes[0].startswith("cached: ") and "passed" not in notes[0]


def test_a_diff_loses_only_its_common_indent(visit, tmp_path):
    lines = ChangedLines(file="model.py", line=7, removed=["        x = 1"], added=["        if y:", "          x = 2"])
    test = trained("t", "failed", change=Change(verdict="changed", step=2, lines=[lines]))
    page = visit(write_page(RunResult(tests=[test], against=OldSide(label="main")), tmp_path), "test=t")
    assert page.locator(".diff div").all_text_contents() == ["\N{MINUS SIGN} x = 1", "+ if y:", "+   x = 2"]
