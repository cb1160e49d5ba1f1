"""`titan-test check` judges a folder again, wherever it is and whatever became of its suite."""

import gzip
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import run_suite, titan_test
from tests.runner.tiny_suite import TINY, entry, statuses
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.records import StepRecord
from torchtitan_lite.evidence.records import read_job_records
from torchtitan_lite.results.storage import load_results

VERSION_1 = Path(__file__).parent / "version1_folder"
CHECKS = "def accepts(result):\n    return True\n\n\ndef refuses(result):\n    return False\n"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    shutil.copy(TINY, folder)
    (folder / "extras.py").write_text(CHECKS)
    entries = [
        entry("reference"),
        entry("same", "train", 'matches = "reference"', 'checks = ["extras.py:accepts"]'),
        entry("scaled", "scale 1.001", 'matches = "reference"'),
        entry("refused", "train", 'checks = ["extras.py:refuses"]'),
        entry("crashes", "fail", "ngpu = 2"),
        entry("known", "fail", 'xfail = "a known fault"'),
        entry("shaky", f"fail-once {folder}/seen", "writes = ['seen']"),
        entry("put_off", "train", 'skip = "not today"'),
    ]
    suite = '[suite]\nscript = "tiny.py"\nngpu = 1\n' + "".join(entries)
    return run_suite(folder, suite, "--retries", "1", "--exclude", "reference")


@pytest.fixture
def moved(run, tmp_path):
    """As a CI artifact arrives: elsewhere, and without dot files."""
    return shutil.copytree(run.out, tmp_path / "moved", ignore=shutil.ignore_patterns(".*"))


@pytest.fixture
def without_code(run):
    extras = run.out.parent / "extras.py"
    extras.unlink()
    yield extras
    extras.write_text(CHECKS)


def result_of(out, name):
    return next(test for test in load_results(out).tests if test.name == name)


def test_a_moved_folder_gets_the_same_results_without_its_code_or_torch(run, moved, without_code):
    (moved / "report.html").unlink()
    program = "import sys; sys.modules['torch'] = None; from torchtitan_lite.cli.main import main; sys.exit(main())"
    process = subprocess.run([sys.executable, "-c", program, "check", moved], capture_output=True, text=True)
    assert process.returncode == 1, process.stderr
    assert load_results(moved) == run.result
    assert statuses(run.result) == {
        "same": "passed",
        "scaled": "failed",
        "refused": "failed",
        "crashes": "failed",
        "known": "xfailed",
        "shaky": "flaky",
        "put_off": "skipped",
    }
    assert "the stored outcome of check:accepts and check:refuses is kept" in " ".join(process.stdout.split())
    assert (moved / "report.html").exists()


def test_a_users_check_runs_again_where_its_code_is_present(moved, without_code):
    without_code.write_text(CHECKS.replace("return True", "return 1 > 2"))
    titan_test("check", moved)
    assert "returned False" in result_of(moved, "same").reason


def test_a_tolerance_changes_the_verdict_and_is_not_kept(moved):
    flags = [f"--tolerance={key}=0.01" for key in ("gradient", "grad_norm", "weights", "update")]
    titan_test("check", moved, *flags)
    assert result_of(moved, "scaled").status == "passed"
    assert "gradient=0.01" in load_results(moved).warnings[-1]
    titan_test("check", moved)
    assert result_of(moved, "scaled").status == "failed" and not load_results(moved).warnings


@pytest.mark.parametrize("text, message", [("gradeint=1", "did you mean 'gradient'"), ("loss=-1", "0 or more")])
def test_a_bad_tolerance_is_named(moved, text, message):
    process = titan_test("check", moved, "--tolerance", text)
    assert process.returncode == 2 and message in process.stderr


def edit_lines(path, change):
    path.write_bytes(gzip.compress(b"".join(change(gzip.decompress(path.read_bytes()).splitlines(keepends=True)))))


RECORDS = "records/run1/rank0.jsonl.gz"
DAMAGE = {
    "a broken line": (lambda test: edit_lines(test / RECORDS, lambda old: [old[0], b"{\n", *old[1:]]), ".gz:2"),
    "a lost field": (lambda test: edit_lines(test / RECORDS, lambda old: [*old, b'{"kind":"memory"}\n']), "peak_bytes"),
    "a cut archive": (lambda test: (test / RECORDS).write_bytes((test / RECORDS).read_bytes()[:-20]), "cannot be read"),
    "no records": (lambda test: (test / RECORDS).unlink(), "the records of rank 0 are missing"),
    "no outcome": (lambda test: (test / "records/run1/outcome.json").unlink(), "outcome.json"),
    "no manifest": (lambda test: (test / "records/manifest.json").unlink(), "manifest.json"),
    "no reference": (lambda test: shutil.rmtree(test.parent / "_references"), "its reference, reference, failed"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_evidence_fails_the_test(moved, damage):
    alter, message = DAMAGE[damage]
    alter(moved / "same")
    titan_test("check", moved)
    result = result_of(moved, "same")
    assert result.status == "failed" and message in result.reason


def test_a_cut_last_line_is_forgiven(moved):
    edit_lines(moved / "same" / RECORDS, lambda old: [*old, b'{"kind":"mem'])
    assert len(read_job_records(JobFolders(moved / "same"))[0].all(StepRecord)) == 2


def test_a_version_1_folder_keeps_its_stored_verdicts(tmp_path):
    out = shutil.copytree(VERSION_1, tmp_path / "out")
    process = titan_test("check", out, "--tolerance", "gradient=10")
    assert process.returncode == 1 and "version 1 folder" in process.stdout
    assert (out / "results.json").read_bytes() == (VERSION_1 / "results.json").read_bytes()
    assert statuses(load_results(out)) == {"two_ranks": "passed", "doubled": "failed"}
    assert "2.00 times the reference" in (out / "report.html").read_text()


def test_version_1_records_are_read_whole():
    records = read_job_records(JobFolders(VERSION_1 / "two_ranks"))
    assert [[step.step for step in rank.all(StepRecord)] for rank in records.values()] == [[1, 2, 3]] * 2
    assert [shard.name for shard in records[1].parameters] == ["weight", "bias"]


def test_a_run_into_a_version_1_folder_replaces_its_files(tmp_path):
    shutil.copytree(VERSION_1, tmp_path / "out")
    run = run_suite(tmp_path, f"[suite]\nscript = '{TINY}'\nngpu = 1\n" + entry("doubled"))
    assert run["doubled"].status == "passed" and not (run.out / "doubled/logs/run1/rank1.log").exists()
