"""A folder that the first release wrote, from `programs/version2` in /tmp/v2project, still works with every command."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.helpers import run_tests
from tests.runner.tiny_suite import statuses
from tests.servers import titan_test_in_process as titan_test
from torchtitan_lite.results.storage import load_results
from torchtitan_lite.runner.options import RunOptions
from torchtitan_lite.runner.reuse import still_valid_passes
from torchtitan_lite.runner.selection import Criteria, load_tests, select
from torchtitan_lite.suite.model import Expect

VERSION_2 = Path(__file__).parent / "version2_folder"
PROJECT = Path(__file__).parent / "programs" / "version2"
VERDICTS = {"two_ranks": "passed", "doubled": "failed"}


@pytest.fixture
def out(tmp_path):
    return shutil.copytree(VERSION_2, tmp_path / "out")


def test_check_keeps_the_stored_verdicts(out):
    process = titan_test("check", out, "--tolerance", "gradient=10")
    assert process.returncode == 1 and "version 2 folder" in process.stdout
    assert (out / "results.json").read_bytes() == (VERSION_2 / "results.json").read_bytes()
    assert statuses(load_results(out)) == VERDICTS


def test_report_rebuilds_it_in_place_and_elsewhere(out, tmp_path):
    for flags, folder in [([], out), (["--into", tmp_path / "copy"], tmp_path / "copy")]:
        assert titan_test("report", out, *flags).returncode == 0
        assert "2.00 times the reference" in (folder / "report.html").read_text()
        assert 'failures="1"' in (folder / "junit.xml").read_text()
        assert load_results(folder).tests == load_results(VERSION_2).tests


@pytest.mark.parametrize(
    ("edit", "left_out"),
    [
        ({}, {"two_ranks"}),
        ({"writes": (Path("/data"),)}, set()),
        ({"allow_unchecked": ("matches",)}, set()),
        ({"expect": Expect(checked_gradients=True)}, set()),
    ],
)
def test_last_failed_leaves_out_its_pass_while_the_definition_is_the_same(out, edit, left_out):
    place = Path("/tmp/v2project")
    tests = [
        replace(test, cwd=place, program=replace(test.program, script=place / "train.py"), **edit)
        for test in load_tests([PROJECT / "suite.toml"])
    ]
    here = select(load_tests([PROJECT / "suite.toml"]), Criteria())
    selection = replace(here, tests=tuple(tests))
    assert set(still_valid_passes(load_results(out), selection, RunOptions(out), "cpu")) == left_out


@pytest.mark.parametrize("flags", [[], ["--last-failed"], ["--changed"]])
def test_a_run_into_it_replaces_its_files_and_compares_equal(out, tmp_path, flags):
    """The project is somewhere else now, so no pass stands."""
    project = shutil.copytree(PROJECT, tmp_path / "project")
    (out / "doubled/notes.txt").write_text("mine")
    run = run_tests(out, "--suite", "suite.toml", "--exclude", "one_rank", *flags, cwd=project)
    assert statuses(run.result) == VERDICTS and not any(test.cached for test in run.result.tests)
    assert run.result.folder_version > 2 and not (out / "_moved").exists()
    assert (out / "doubled/notes.txt").read_text() == "mine"
    process = titan_test("compare", VERSION_2, out)
    assert process.returncode == 0 and "No regression in 2 tests" in process.stdout, process.stdout
