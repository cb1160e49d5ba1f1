"""Searching the page, and moving through it with links, keys and Back, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.report.sample import trained, write_page
from torchtitan_lite.results.model import RunResult

DARK, LIGHT = "rgb(15, 18, 23)", "rgb(246, 247, 249)"


def listed(page):
    return page.locator("tbody a")


def test_an_address_names_a_test(visit, report):
    for address, name in [
        ("fsdp+cp", "fsdp+cp"),
        ("fsdp%2Bcp", "fsdp+cp"),
        ("on%20gpu", "on gpu"),
        ("on+gpu", "on gpu"),
    ]:
        expect(visit(report, f"test={address}").locator("h1")).to_contain_text(f"{name} passed")
    page = visit(report, "test=nope%&sort=nope&status=nope&view=nope")
    expect(page.get_by_role("alert")).to_have_text('This report has no test named "nope%".')
    expect(listed(page)).to_have_count(20)


def test_an_address_that_names_a_tab_opens_below_the_failures(visit, report):
    expect(visit(report, "view=coverage").get_by_role("navigation", name="Views of the run")).to_be_in_viewport()


def test_a_search_matches_the_start_of_words(visit, report):
    page = visit(report)
    for text, names in [
        ("SMOKE", ["plain"]),
        ("rank 1", ["crashes", "hangs"]),
        ("pp", ["pipeline"]),
        ("skip", ["large"]),
        ("error", ["crashes"]),
        ("+cp", ["fsdp+cp"]),
        ("timed out", ["hangs"]),
        ("lint same", ["linted"]),
        ("float8", ["hsdp_with_tensor_parallel_and_float8"]),
    ]:
        page.get_by_role("searchbox").fill(text)
        expect(listed(page)).to_have_text(names)


def test_typing_keeps_the_sort_and_next_follows_the_list(visit, report):
    page = visit(report)
    page.get_by_role("button", name="Test", exact=True).click()
    page.get_by_role("searchbox").fill("compile")
    expect(listed(page)).to_have_text(["compiles", "hsdp_with_tensor_parallel_and_compile"])
    page.get_by_role("button", name="Test").click()
    listed(page).first.click()
    expect(page.locator("h1")).to_contain_text("hsdp_with")
    page.get_by_role("link", name="Next").click()
    expect(page.locator("h1")).to_have_text("compiles passed")
    expect(page.get_by_role("link", name="Next")).to_have_count(0)
    page.keyboard.press("k")
    expect(page.locator("h1")).to_contain_text("hsdp_with")


def test_keyboard_navigation(visit, report):
    page = visit(report)
    heading = page.locator("h1")
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(heading).to_have_text("diverges failed")
    expect(heading).to_be_focused()
    for key, name in [("j", "crashes"), ("j", "replayed"), ("k", "crashes"), ("Escape", "4 failed")]:
        page.keyboard.press(key)
        expect(heading).to_contain_text(name)
    page.keyboard.type("/known")
    expect(listed(page)).to_have_text(["known"])
    page.go_back()
    expect(heading).to_contain_text("crashes")


def test_back_undoes_a_change_of_tab_but_not_of_theme(visit, report):
    page = visit(report)
    page.get_by_role("link", name="Coverage").click()
    page.get_by_role("button", name="Dark theme").click()
    page.go_back()
    expect(page.locator(".tabs [aria-current]")).to_have_text("Tests")
    expect(page.locator("body")).to_have_css("background-color", DARK)


def test_back_from_a_log_restores_the_view(visit, report):
    page = visit(report)
    page.get_by_role("button", name="Dark theme").click()
    page.get_by_role("button", name="passed 11").click()
    page.get_by_role("searchbox").fill("pp")
    listed(page).click()
    page.get_by_role("button", name="Show all").click()
    page.get_by_role("region", name="Logs").get_by_role("button", name="rank 1").click()
    link = page.get_by_role("link", name="rank1.log")
    link.scroll_into_view_if_needed()
    top = page.evaluate("scrollY")
    assert top > 500
    visit.opened.add((report.parent / "pipeline/logs/run1/rank1.log").as_uri())
    link.click()
    expect(page.locator("body")).to_have_text("step done")
    page.go_back()
    expect(page.get_by_role("region", name="Logs").get_by_role("button", pressed=True)).to_have_text("rank 1")
    expect(link).to_be_in_viewport()
    assert page.evaluate("scrollY") == pytest.approx(top, abs=2)
    expect(page.locator("body")).to_have_css("background-color", DARK)
    page.get_by_role("link", name="Overview").click()
    expect(page.get_by_role("searchbox")).to_have_value("pp")
    expect(page.get_by_role("button", pressed=True)).to_have_text("passed 11")


def test_the_theme_follows_the_system_until_it_is_switched(visit, report):
    page = visit(report, "test=plain")
    marker = page.locator(".u-series", has_text="this test").first.locator(".u-marker")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", DARK)
    expect(marker).to_have_css("border-top-color", "rgb(92, 151, 245)")
    page.get_by_role("button", name="Light theme").click()
    expect(page.locator("body")).to_have_css("background-color", LIGHT)
    expect(marker).to_have_css("border-top-color", "rgb(47, 111, 223)")


@pytest.fixture(scope="module")
def long_report(tmp_path_factory):
    tests = [
        trained(f"test{number}", features=["a_feature_with_a_long_name", f"f{number % 5}"]) for number in range(90)
    ]
    return write_page(RunResult(tests=tests), tmp_path_factory.mktemp("long"))


@pytest.mark.parametrize("way_back", ["Escape", "history"])
def test_coming_back_to_coverage_finds_the_focused_test_where_it_was(visit, long_report, way_back):
    page = visit(long_report, "view=coverage")
    link = page.get_by_role("link", name="test70", exact=True)
    link.scroll_into_view_if_needed()
    before = link.bounding_box()["y"]
    link.click()
    page.keyboard.press("Escape") if way_back == "Escape" else page.go_back()
    expect(link).to_be_focused()
    expect(link).to_be_in_viewport()
    assert link.bounding_box()["y"] == pytest.approx(before, abs=2)


def test_shift_tab_keeps_the_focus_below_the_sticky_header(visit, long_report):
    page = visit(long_report, "view=coverage")
    page.get_by_role("link", name="test80", exact=True).focus()
    for _ in range(45):
        page.keyboard.press("Shift+Tab")
        header = page.locator("thead").bounding_box()
        assert page.locator(":focus").bounding_box()["y"] >= header["y"] + header["height"] - 1


def test_zooming_a_profile_keeps_the_time_in_the_middle(visit, report):
    page = visit(report, "test=pipeline")
    middle = "pane => (pane.scrollLeft + pane.clientWidth / 2) / pane.scrollWidth"
    page.get_by_role("button", name="4\N{MULTIPLICATION SIGN}").click()
    page.locator(".ranks .scroll").evaluate("pane => { pane.scrollLeft = pane.scrollWidth * 0.6 }")
    before = page.locator(".ranks .scroll").evaluate(middle)
    page.get_by_role("button", name="16\N{MULTIPLICATION SIGN}").click()
    assert page.locator(".ranks .scroll").evaluate(middle) == pytest.approx(before, abs=0.02) and before > 0.6
