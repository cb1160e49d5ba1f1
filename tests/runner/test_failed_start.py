"""A run that cannot start leaves no earlier verdict that could pass for its own."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.helpers import COMMAND, run_suite, run_tests, titan_test
from tests.runner.tiny_suite import entry, statuses
from torchtitan_lite.results.output_folder import hold_output_folder
from torchtitan_lite.results.storage import load_results

REPORTS = ("results.json", "junit.xml", "summary.md", "report.html")
SUITE = '[suite]\nscript = "project/train.py"\ncwd = "project"\nngpu = 1\n' + entry("fine") + entry("broken", "fail")
RUN = ("run", "out", "--suite", "suite.toml", "--device", "cpu")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    (folder / "project").mkdir()
    shutil.copy(Path(__file__).parent / "programs" / "tiny.py", folder / "project/train.py")
    run = run_suite(folder, SUITE, "--test", "fine")
    shutil.copytree(run.out, folder / "green")
    (folder / "deleted.toml").write_text(SUITE.replace("train.py", "deleted.py"))
    (folder / "bad.toml").write_text("[suite")
    return run


@pytest.fixture
def folder(first):
    shutil.rmtree(first.out)
    shutil.copytree(first.out.parent / "green", first.out)
    return first.out.parent


def contents(out):
    return {path: path.read_bytes() for path in out.iterdir() if path.is_file() and path.suffix != ".lock"}


def assert_says_so(out, cause):
    assert [test.status for test in load_results(out).tests] == ["interrupted"]
    assert 'errors="1"' in (out / "junit.xml").read_text() and cause in load_results(out).tests[0].reason
    assert all("did not start" in (out / name).read_text() for name in REPORTS)
    assert statuses(load_results(out / "results.previous.json")) == {"fine": "passed"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run", "out", "--suite", "deleted.toml"], "there is no script"),
        (["run", "out", "--suite", "bad.toml"], "not valid TOML"),
        ([*RUN, "--ngpu", "many"], "arguments were refused"),
        (["try", "deleted.py", "--out", "out"], "there is no script"),
    ],
)
def test_every_report_says_that_the_run_did_not_start(folder, words, cause):
    assert titan_test(*words, cwd=folder).returncode == 2
    assert_says_so(folder / "out", cause)


def test_last_failed_and_changed_still_know_the_passes(folder):
    for _ in range(2):
        titan_test(*RUN, "--test", "typo", cwd=folder)
    assert_says_so(folder / "out", "typo")
    planned = titan_test(*RUN, "--last-failed", "--dry-run", cwd=folder).stdout
    assert "# broken" in planned and "# fine" not in planned
    assert "Nothing to run" in titan_test(*RUN, "--last-failed", "--test", "fine", cwd=folder).stdout
    assert statuses(load_results(folder / "out")) == {"fine": "passed"}
    assert 'errors="0"' in (folder / "out/junit.xml").read_text()
    titan_test(*RUN, "--test", "typo", cwd=folder)
    again = run_tests(folder / "out", "--suite", "suite.toml", "--test", "fine", "--changed", cwd=folder)
    assert again["fine"].cached, again.process.stdout
    assert not (folder / "out/results.previous.json").exists()


def test_check_after_a_failed_start_keeps_the_last_verdicts(folder):
    titan_test(*RUN, "--test", "typo", cwd=folder)
    assert titan_test("check", "out", cwd=folder).returncode == 130
    assert_says_so(folder / "out", "typo")


def test_a_dry_run_a_held_folder_and_a_foreign_one_are_left_alone(folder, tmp_path):
    before = contents(folder / "out")
    assert titan_test("run", "out", "--suite", "bad.toml", "--dry-run", cwd=folder).returncode == 2
    with hold_output_folder(folder / "out"):
        assert titan_test("run", "out", "--suite", "bad.toml", cwd=folder).returncode == 2
    assert contents(folder / "out") == before
    for name in REPORTS:
        (tmp_path / name).write_text("mine")
    for out in (tmp_path, tmp_path / "new"):
        assert titan_test("run", out, "--suite", "bad.toml", cwd=folder).returncode == 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(REPORTS, "mine")


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_a_full_disk_keeps_no_green_report(folder, tmp_path):
    script = (
        "mount -t tmpfs -o size=2m none out && cp -r green/. out && { cat /dev/zero > out/ballast 2>&1; "
        f'"$@"; status=$?; cp out/*.* {tmp_path}; exit $status; }}'
    )
    process = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, "sh", *COMMAND, *RUN], cwd=folder, capture_output=True, text=True
    )
    assert process.returncode == 2 and "Traceback" not in process.stderr, process.stderr
    result = load_results(tmp_path)
    assert "No space left on device" in result.tests[0].reason and result.passed_earlier == ["fine"]
    assert 'errors="1"' in (tmp_path / "junit.xml").read_text()
    assert all("did not start" in file.read_text() for name in REPORTS if (file := tmp_path / name).exists())
