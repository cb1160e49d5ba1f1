"""A real pytest, in a project of its own, finds the plugin by its entry point."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.helpers import ONE_SERVER
from torchtitan_lite.results.earlier_failures import load_earlier_failures
from torchtitan_lite.results.storage import load_results

SUITE = """
[suite]
script = "train.py"
ngpu = 2

[[test]]
name = "parity"
tags = ["ddp", "skip"]
matches = "one"
[[test]]
name = "summed"
tags = ["ddp", "bucket-size"]
matches = "one"
overrides = ["--bucket 1", "--overlap"]
[[test]]
name = "known"
overrides = ["--crash"]
xfail = "a damaged shard"
[[test]]
name = "large"
ngpu = 8
[[test]]
name = "one"
ngpu = 1
"""
OWN_TESTS = """
import pytest
from torchtitan_lite import OverrideDefinitions, TestResult

def define(name, ngpu, *overrides, **keys):
    return OverrideDefinitions([overrides], "", name, ngpu, script="train.py", **keys)

def test_typed_result(titan_run):
    result = titan_run(define("summed", 2, "--bucket 1 --overlap", matches="base"), define("base", 1))
    assert isinstance(result, TestResult)
    assert (result.status, result.divergence.step, len(result.steps)) == ("failed", 1, 3)
    assert (result.output_dir / "logs").is_dir()

def test_bad_definition(titan_run):
    with pytest.raises(ValueError, match="test_own.py:6: test 't': 'matches' names the unknown test 'base'"):
        titan_run(define("t", 2, matches="base"))

def test_too_large(titan_run):
    titan_run(define("t", 8))
"""


def run_pytest(folder, *words):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | ONE_SERVER
    command = [sys.executable, "-m", "pytest", "--strict-markers", "--titan-device=cpu", *words]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=1200)


def collected(folder, *words):
    printed = run_pytest(folder, "--collect-only", "-q", *words).stdout
    return [line.partition("::")[2] for line in printed.splitlines() if "::" in line]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    shutil.copy(Path(__file__).parents[1] / "suite" / "programs" / "train.py", folder)
    (folder / "pytest.ini").write_text("[pytest]\ntitan_suites = *_suite.toml\n")
    (folder / "my_suite.toml").write_text(SUITE)
    (folder / "test_own.py").write_text(OWN_TESTS)
    return folder


@pytest.fixture(scope="module")
def cases(project):
    process = run_pytest(project, "--junitxml=junit.xml", "--titan-out=out")
    assert process.returncode == 1, process.stdout + process.stderr
    return {case.get("name"): case for case in ElementTree.parse(project / "junit.xml").iter("testcase")}


def test_a_failure_gives_the_command_that_runs_it_again(cases, project):
    rerun = "pytest my_suite.toml::summed --titan-device=cpu --titan-out=out"
    assert f"rerun: {rerun}" in cases["summed"].find("failure").text
    assert collected(project, *rerun.split()[1:]) == ["summed"]


def test_each_status_becomes_pytests_own(cases):
    outcomes = {name: [(part.tag, part.get("type")) for part in case] for name, case in cases.items()}
    assert outcomes == {
        "parity": [],
        "summed": [("failure", None)],
        "known": [("skipped", "pytest.xfail")],
        "large": [("skipped", "pytest.skip")],
        "one": [],
        "test_typed_result": [],
        "test_bad_definition": [],
        "test_too_large": [("skipped", "pytest.skip")],
    }
    assert cases["large"][0].get("message") == "needs 8 ranks, and --titan-ngpu is 4"


def test_a_failure_shows_the_divergence_and_the_command(cases):
    text = cases["summed"][0].text
    assert "at step 1 the gradient of" in text
    assert "2.00 times the reference" in text
    assert "torchrun --standalone --nproc_per_node 2" in text


def test_the_reports_hold_every_test_and_a_name_used_twice_keeps_both_folders(project, cases):
    names = [test.name for test in load_results(project / "out").tests]
    assert names == ["parity", "summed", "known", "one", "summed-2"]
    assert all((project / "out" / name / "logs").is_dir() for name in names)
    assert "summed-2" in (project / "out" / "summary.md").read_text()


def test_pytests_own_flags_choose_tests(project, cases):
    assert collected(project, "--lf") == ["summed"]
    assert collected(project, "-m", "titan and not ddp") == ["known", "large", "one"]
    assert collected(project, "-k", "bucket-size or parity") == ["parity", "summed"]


def test_a_rerun_keeps_the_failures_of_other_suites_and_of_the_fixture(project, cases, tmp_path):
    out = shutil.copytree(project / "out", tmp_path / "out")
    assert run_pytest(project, f"--titan-out={out}", "my_suite.toml::one").returncode == 0
    result = load_results(out)
    assert [test.name for test in result.tests] == ["one"]
    assert {failure.test.name for failure in load_earlier_failures(out, result)} == {"summed", "summed-2"}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [('script = "deleted.py"', "deleted.py"), ('script = "train.py"\nargs = ["{env:NOT_SET}"]', "NOT_SET")],
)
def test_a_session_that_cannot_start_leaves_no_old_verdict(project, cases, tmp_path, keys, cause):
    out = shutil.copytree(project / "out", tmp_path / "out")
    (project / "unstartable.toml").write_text(f'[[test]]\nname = "t"\n{keys}')
    process = run_pytest(project, f"--titan-out={out}", "unstartable.toml")
    printed = process.stdout + process.stderr
    assert process.returncode and cause in printed and "INTERNALERROR" not in printed, printed
    assert [test.status for test in load_results(out).tests] == ["interrupted"]
    assert 'tests="1" failures="0" errors="1"' in (out / "junit.xml").read_text()


def test_an_inconclusive_test_fails_and_what_was_not_checked_is_listed(project):
    suite = '[[test]]\nname = "t"\nscript = "train.py"\nngpu = 1\nexpect = { checked_gradients = true }'
    (project / "blind.toml").write_text(suite)
    process = run_pytest(project, "--titan-out=blind", "blind.toml")
    assert (
        process.returncode == 1 and "is inconclusive\ncause: could not check that the optimizer gets" in process.stdout
    )
    assert "titan-test: 2 not checked" in process.stdout and "(matches): the test has no" in process.stdout


def test_x_stops_at_the_first_failure(project):
    process = run_pytest(project, "-x", "--titan-out=stopped", "my_suite.toml::summed", "my_suite.toml::one")
    assert process.returncode == 1
    assert [test.name for test in load_results(project / "stopped").tests] == ["summed"]


def test_a_named_file_is_collected_and_a_bad_one_is_explained(write, tmp_path):
    write('[suite]\nscript = "train.py"\n[[test]]\nname = "t"\nngpus = 2')
    process = run_pytest(tmp_path, "suite.toml")
    assert process.returncode == 2
    assert "suite.toml:5: test 't': unknown key 'ngpus'; did you mean 'ngpu'?" in process.stdout
    assert "Traceback" not in process.stdout


def test_a_project_that_does_not_use_the_plugin_imports_nothing_more(write, tmp_path):
    write(SUITE, "my_suite.toml")
    source = """
        import sys
        def test_modules():
            loaded = {name for name in sys.modules if name.startswith(("torch", "pydantic"))}
            assert loaded == {"torchtitan_lite", "torchtitan_lite.pytest_plugin"}
    """
    write(source, "test_plain.py")
    process = run_pytest(tmp_path)
    assert " 1 passed in " in process.stdout, process.stdout
