import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.report.sample import every_view, write_page

THREE_FRAMES = "async () => { for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame) }"


@pytest.fixture(scope="session")
def report(tmp_path_factory):
    return write_page(every_view(), tmp_path_factory.mktemp("sample"))


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("needs Chromium: apt-get install chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens pages from disk, and fails the test on any console message, script error or request for anything else.

    Add a file to `visit.opened` before following a link to it.
    """
    page = browser.new_page(viewport={"width": 1200, "height": 800}, offline=True)
    page.set_default_timeout(120_000)  # A first page starts slowly while other tests keep the cores busy.
    opened, requests, complaints = set(), set(), []
    page.on("request", lambda request: requests.add(request.url.partition("#")[0]))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error.message))

    def visit(file, address=""):
        opened.add(file.as_uri())
        page.goto(f"{file.as_uri()}#{address}")
        page.evaluate(THREE_FRAMES)  # Charts are drawn once their width is known.
        return page

    visit.opened = opened
    yield visit
    page.close()
    assert (complaints, requests) == ([], opened)
