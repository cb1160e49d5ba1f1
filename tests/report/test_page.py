"""The pages in Chromium, on synthetic results with cases that are rare in real runs."""

import math
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from tests.report.sample import HOSTILE, TRACEBACK, every_kind, hostile, trained, write_output
from torchtitan_lite.cli.main import main
from torchtitan_lite.report.files import write_reports
from torchtitan_lite.results.model import Divergence, RunResult

VIEWS = [f"view={name}" for name in ("tests", "coverage", "timeline", "artifacts")]


def write_page(result, out, log="step done\n"):
    assert write_reports(result, write_output(result, out, log)) == []
    return out / "report.html"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return write_page(every_kind(), tmp_path_factory.mktemp("sample"))


def listed(page):
    return page.locator("tbody a")


@pytest.mark.parametrize("width", [1200, 360])
def test_every_view_is_drawn_and_fits_the_window(visit, report, width):
    visit(report).set_viewport_size({"width": width, "height": 800})
    for address in [*VIEWS, *(f"test={test.name}" for test in every_kind().tests)]:
        page = visit(report, address)
        assert page.locator(".undrawn, #without-script").count() == 0, address
        assert page.evaluate("document.documentElement.scrollWidth") <= width, address


def test_search_filter_and_sorting(visit, report):
    page = visit(report)
    page.get_by_role("searchbox").fill("SMOKE")
    expect(listed(page)).to_have_text(["plain"])
    page.get_by_role("searchbox").fill("rank 1")
    expect(listed(page)).to_have_text(["crashes", "hangs"])
    page.get_by_role("searchbox").fill("")
    page.get_by_role("button", name="passed 3").click()
    expect(listed(page)).to_have_text(["plain", "pipeline", "compiles"])
    page.get_by_role("button", name="Time", exact=True).click()
    expect(listed(page).first).to_have_text("compiles")


def test_coverage_names_a_feature_that_no_passing_test_has(visit, report):
    expect(visit(report, "view=coverage").locator(".coverage .notice")).to_have_text("No passing test covers tp.")


def test_keyboard_navigation(visit, report):
    page = visit(report)
    heading = page.locator("h1")
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(heading).to_have_text("diverges failed")
    expect(heading).to_be_focused()
    for key, name in [("j", "crashes"), ("j", "hangs"), ("k", "crashes"), ("Escape", "2 failed")]:
        page.keyboard.press(key)
        expect(heading).to_contain_text(name)
    page.keyboard.type("/known")
    expect(listed(page)).to_have_text(["known"])
    page.go_back()
    expect(heading).to_contain_text("crashes")


def test_the_theme_follows_the_system_until_it_is_switched(visit, report):
    page = visit(report, "test=plain")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 23)")
    page.get_by_role("button", name="Light theme").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")


def test_a_long_log_opens_at_its_first_error(visit, tmp_path):
    log = "before\n" * 500 + TRACEBACK + "after\n" * 500
    page = visit(write_page(RunResult(tests=[trained("t", "failed")]), tmp_path, log), "test=t")
    page.get_by_role("link", name="Logs", exact=True).click()
    expect(page.locator(".first-error")).to_have_attribute("data-line", "501")
    expect(page.locator(".first-error")).to_be_in_viewport()


def test_a_non_finite_error_is_not_shown_as_no_difference(visit, tmp_path):
    test = trained("t", "failed", reason="it must be exact", divergence=Divergence(step=9, quantity="lr"))
    test.comparisons[0].series[2].errors[8:] = [math.inf, math.nan]
    page = visit(write_page(RunResult(tests=[test]), tmp_path), "test=t")
    expect(page.locator(".charts.small figcaption").last).to_have_text("lr tolerance 0")
    expect(page.locator("main")).not_to_contain_text("No difference")
    expect(visit(tmp_path / "report.html").locator("thead")).not_to_contain_text("Max error")


def test_markup_stays_text(visit, tmp_path):
    report = write_page(hostile(), tmp_path, HOSTILE)
    changed = hostile()
    changed.tests[0].steps[3].loss = 0.5
    main(["compare", str(write_output(changed, tmp_path / "<b>old")), str(tmp_path)])
    test_address = urlencode({"test": HOSTILE})
    for file, address in [(tmp_path / "compare.html", ""), *((report, one) for one in [*VIEWS, test_address])]:
        page = visit(file, address)
        assert page.evaluate("[window.ran, document.images.length]") == [None, 0]
        expect(page.locator("main")).to_contain_text("</script><script>window.ran=1</script><img src=x")
    expect(page.locator(".log")).to_contain_text("<img src=x onerror=window.ran=1>")


def test_data_that_cannot_be_drawn_breaks_only_its_own_panel(visit, report, tmp_path):
    damaged = tmp_path / "report.html"
    damaged.write_text(report.read_text().replace('"ops":[', '"ops":7,"lost":['))
    page = visit(damaged, "test=pipeline")
    expect(page.locator("section:has(.undrawn) h2")).to_have_text(["Profile"])
    expect(page.locator("canvas")).to_have_count(4)


def test_a_viewer_that_blocks_scripts_still_shows_each_failure(browser, report):
    with browser.new_page(java_script_enabled=False) as page:
        page.goto(report.as_uri())
        expect(page.locator(".failure h2")).to_have_text(["failed diverges", "timeout hangs", "failed crashes"])
        expect(page.locator(".failure").nth(1)).to_contain_text("rank 1 is stuck in load_batch")


def test_the_comparison_draws_the_curves_that_changed(visit, report, tmp_path):
    result = every_kind()
    result.tests[1] = trained("pipeline", drift_from=6)
    assert main(["compare", str(report.parent), str(write_output(result, tmp_path))]) == 1
    page = visit(tmp_path / "compare.html")
    expect(page.get_by_role("region", name="Regressions")).to_contain_text("first differs at step 6")
    expect(page.locator("section:has(canvas) h2")).to_have_text(["pipeline"])
