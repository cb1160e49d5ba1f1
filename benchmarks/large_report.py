"""How long the page of a large run takes to open in headless Chromium.

    python benchmarks/large_report.py OUT [--tests 1000]

OUT is the output folder of a real run. Its tests, with their logs, are repeated to make up the count.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from torchtitan_lite.core.text import size
from torchtitan_lite.report.html import render_html
from torchtitan_lite.results.model import RunResult
from torchtitan_lite.results.storage import load_results

LIMIT_SECONDS = 2.0
REPEATS = 5
# By the second frame, the first has been laid out and painted.
PAINTED = "async () => { for (let frame = 0; frame < 2; frame++) await new Promise(requestAnimationFrame) }"
VIEWS = ("view=coverage", "view=timeline", "view=artifacts")


def repeated(result: RunResult, count: int) -> RunResult:
    tests = []
    for index, test in enumerate(islice(cycle(result.tests), count)):
        lap = index // len(result.tests)
        started = None if test.started is None else test.started + lap * result.seconds
        tests.append(test.model_copy(update={"name": f"{test.name}_{lap}", "started": started}))
    return result.model_copy(update={"tests": tests})


def visit(browser: Browser, file: Path, result: RunResult) -> dict[str, float]:
    """Seconds until the overview is painted, then until each further view is."""
    addresses = {"open": "", **{view: view for view in VIEWS}, "a test": f"test={result.tests[0].name}"}
    seconds = {}
    with browser.new_page() as page:
        for name, address in addresses.items():
            start = time.perf_counter()
            page.goto(f"{file.as_uri()}#{address}")
            page.evaluate(PAINTED)
            seconds[name] = time.perf_counter() - start
            if name == "open" and page.locator("tbody tr").count() != len(result.tests):
                sys.exit("the page does not list every test")
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--tests", type=int, default=1000)
    args = parser.parse_args()
    result = repeated(load_results(args.out), args.tests)

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        file = Path(folder, "report.html")
        start = time.perf_counter()
        file.write_text(render_html(result, args.out), encoding="utf-8")
        print(f"{args.tests} tests: {size(file.stat().st_size)}, written in {time.perf_counter() - start:.2f} s")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        visits = [visit(browser, file, result) for _ in range(REPEATS)]

    for name in visits[0]:
        times = [one[name] for one in visits]
        print(f"{name:<16}median {statistics.median(times):.2f} s, slowest of {REPEATS} {max(times):.2f} s")
    return 0 if statistics.median(one["open"] for one in visits) < LIMIT_SECONDS else 1


if __name__ == "__main__":
    sys.exit(main())
