"""The reports of a real run: two passes, a divergence, a hang, a crash and a recompile."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import jsonschema
import pytest
import xmlschema
from playwright.sync_api import expect

from tests.helpers import ROOT, run_tests, titan_test
from tests.report.sample import HOSTILE
from torchtitan_lite.results.storage import load_results

REPORTS = ("junit.xml", "summary.md", "report.html")
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from torchtitan_lite.cli.main import main; sys.exit(main())"
STATUSES = {
    "one_rank": "passed",
    "data_parallel": "passed",
    "divergence": "failed",
    "hang": "timeout",
    "crash": "failed",
    "recompile": "failed",
}


def run_demo(out, *flags):
    return run_tests(out, "--suite", "examples/demo/suite.toml", *flags, cwd=ROOT)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return run_demo(tmp_path_factory.mktemp("demo"))


@pytest.fixture
def moved(demo, tmp_path):
    return shutil.copytree(demo.out, tmp_path / "moved here")


def panel(page, title):
    return page.get_by_role("region", name=title, exact=True)


def test_the_terminal_ends_with_each_failure(demo):
    assert {test.name: test.status for test in demo.result.tests} == STATUSES
    assert demo.process.returncode == 1
    *_, divergence, hang, crash, recompile, _ = demo.process.stdout.split("\n\n")
    for block, name in [(divergence, "divergence"), (hang, "hang"), (crash, "crash"), (recompile, "recompile")]:
        assert all(
            part in block for part in (demo[name].findings[0].what, str(demo.out / name), f"--test {name}", "torchrun")
        )


def test_the_files_are_valid(demo):
    schema = json.loads((ROOT / "schemas/results.schema.json").read_text())
    jsonschema.validate(json.loads((demo.out / "results.json").read_text()), schema)
    xmlschema.validate(demo.out / "junit.xml", Path(__file__).with_name("junit.xsd"))


def test_the_first_screen_names_each_failure(visit, demo):
    page = visit(demo.out / "report.html")
    failed = ["divergence", "crash", "recompile", "hang"]
    expect(page.locator(".failure .cause")).to_have_text([demo[name].reason for name in failed])
    expect(page.locator(".failure .command pre")).to_have_text([demo[name].rerun for name in failed])
    expect(page.locator(".failure .command").last).to_be_in_viewport()


def test_a_divergence_shows_its_step_and_its_worst_parameters(visit, demo):
    page = visit(demo.out / "report.html", "test=divergence")
    expect(page.locator(".failure .finding dt")).to_have_text(["where", "evidence", "fix"])
    expect(page.locator(".failure .finding dd").first).to_have_text(re.compile(r"step 5 .*train.py:\d+"))
    expect(panel(page, "Training").get_by_role("img", name="Gradient norm by step")).to_contain_text("one_rank")
    expect(panel(page, "Layers")).to_have_count(0)  # Every gradient is doubled, so no module is to blame.
    worst = demo["divergence"].comparisons[0].worst_parameters[0].parameter
    expect(panel(page, "Training").locator(".data tbody tr").first).to_contain_text(worst)


def test_a_hang_shows_the_culprit_first(visit, demo):
    diagnosis = panel(visit(demo.out / "report.html", "test=hang"), "Diagnosis")
    expect(diagnosis.locator(".stacks > div")).to_contain_text(["in load_batch", "in all_reduce"])
    expect(diagnosis.locator(".stacks > div").first).to_contain_text("rank 1 culprit")
    expect(diagnosis.locator("tbody tr")).to_contain_text(["all_reducewaiting", "all_reducefinished"])


def test_a_crash_opens_the_log_of_the_rank_that_raised(visit, demo):
    page = visit(demo.out / "report.html", "test=crash")
    expect(panel(page, "Diagnosis")).to_contain_text("ValueError: record 148")
    expect(panel(page, "Logs").get_by_role("button", pressed=True)).to_contain_text("rank 1")
    expect(page.locator(".error-line")).to_contain_text("ValueError: record 148")


def test_a_recompile_shows_its_guard_and_a_profile_its_operators(visit, demo):
    page = visit(demo.out / "report.html", "test=recompile")
    expect(panel(page, "Compile").locator("tbody tr").first).to_contain_text("expected 32, actual 16")
    page = visit(demo.out / "report.html", "test=data_parallel")
    panel(page, "Profile").get_by_role("button", name="Show all").click()
    expect(panel(page, "Profile")).to_contain_text("aten::addmm")
    expect(panel(page, "Profile").locator(".lane.first")).to_contain_text(["rank 0", "rank 1"])


def test_every_link_to_a_file_survives_a_move(visit, moved):
    links = []
    for name in STATUSES:
        page = visit(moved / "report.html", f"test={name}")
        assert page.locator(".undrawn").count() == 0
        links += [unquote(link.get_attribute("href")) for link in page.locator("a:not([href^='#'])").all()]
    assert all(link.startswith("./") and (moved / link).exists() for link in links)
    assert {"logs", "compile_trace", "profile_trace"} <= {part for link in links for part in Path(link).parts}


def test_a_moved_folder_gives_the_same_reports_without_torch(demo, moved):
    for name in REPORTS:
        (moved / name).unlink()
    for arguments in (["report", moved], ["compare", demo.out, moved]):
        finished = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *arguments], capture_output=True, text=True)
        assert (finished.returncode, finished.stderr) == (0, "")
    assert [name for name in REPORTS if (moved / name).read_text() != (demo.out / name).read_text()] == []


def test_a_missing_or_damaged_file_breaks_only_its_own_panel(visit, moved):
    shutil.rmtree(moved / "data_parallel/profile_trace")
    (moved / "data_parallel/logs/run1/rank0.log").unlink()
    (moved / "data_parallel/logs/run1/rank1.log").write_bytes(bytes(range(256)) + b"\n" + HOSTILE.encode())
    assert titan_test("report", moved).returncode == 0
    page = visit(moved / "report.html", "test=data_parallel")
    expect(page.locator("section:has(.notice) h2")).to_have_text(["Logs", "Files"])
    expect(panel(page, "Profile")).to_contain_text("Operators by self time")
    panel(page, "Logs").get_by_role("button", name="rank 1").click()
    expect(page.locator(".log")).to_contain_text("</script><script>window.ran=1</script>")
    assert page.evaluate("window.ran") is None


def test_rerunning_one_test_keeps_the_other_failures_on_the_page_only(visit, moved):
    rerun = run_demo(moved, "--test", "one_rank")
    assert rerun.process.returncode == 0 and [test.name for test in rerun.result.tests] == ["one_rank"]
    assert "failed in an earlier run, not rerun: divergence, hang, crash, recompile" in rerun.process.stdout
    assert not [name for name in ("junit.xml", "summary.md") if "record 148" in (moved / name).read_text()]
    page = visit(moved / "report.html")
    expect(page.locator("h1")).to_have_text("1 passed · 1 of 3 checks not checked")
    expect(panel(page, "Earlier failures").locator("h2 a")).to_have_text(["divergence", "hang", "crash", "recompile"])
    page.get_by_role("link", name="crash").click()
    expect(page.locator(".notice").first).to_contain_text("This result is from an earlier run")
    expect(page.locator(".error-line")).to_contain_text("record 148")


def test_three_shards_merge_into_the_same_run(visit, demo, tmp_path):
    shards = [run_demo(tmp_path / f"shard{index}", "--shard", f"{index}/3").out for index in (1, 2, 3)]
    merged = tmp_path / "merged"
    assert titan_test("report", *shards, "--into", merged).returncode == 1

    def verdicts(result):
        return [(test.name, test.status, test.checks, test.divergence, test.culprit_ranks) for test in result.tests]

    assert verdicts(load_results(merged)) == verdicts(demo.result)
    assert "No regression in 6 tests" in titan_test("compare", demo.out, merged).stdout
    expect(visit(merged / "report.html", "test=crash").locator(".log")).to_contain_text("record 148")
