"""Searching the page, and moving through it with links, keys and Back, in Chromium."""

import pytest
from playwright.sync_api import expect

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
