"""Running again into a folder, and what the runner may delete there."""

import gzip
import shutil
from pathlib import Path

import pytest

from tests.helpers import DEBUG_MODEL, run_suite, run_tests, titan_test
from tests.runner.tiny_suite import HEAD, entry, statuses
from torchtitan_lite.results.model import RunResult, TestResult
from torchtitan_lite.results.storage import ResultsWriter, load_results


def test_a_second_run_starts_afresh_and_deletes_only_its_own_files(tmp_path):
    out = tmp_path / "out put é"
    first = run_tests(out, "--test", "async_checkpoint", "--keep", "all", cwd=tmp_path)
    checkpoints = out / "async_checkpoint" / "checkpoint"
    assert sorted(path.name for path in checkpoints.iterdir()) == ["step-10", "step-9"]
    mine = [out / "notes.txt", out / "async_checkpoint" / "notes.txt", checkpoints / "notes.txt"]
    for path in mine:
        path.write_text("mine")

    second = run_tests(out, "--test", "async_checkpoint", cwd=tmp_path)
    assert second["async_checkpoint"].status == "passed", second["async_checkpoint"].reason
    assert second["async_checkpoint"].steps[0].loss == first["async_checkpoint"].steps[0].loss
    assert [path.name for path in checkpoints.iterdir()] == ["notes.txt"]
    assert [path.read_text() for path in mine] == ["mine"] * 3


@pytest.mark.parametrize("foreign", ["results.json", "report.html", "pp_1f1b/thesis.tex"])
def test_a_file_that_the_runner_did_not_write_is_never_overwritten(tmp_path, foreign):
    path = tmp_path / "out" / foreign
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    process = titan_test("run", "out", "--test", "pp_1f1b", "--device", "cpu", cwd=tmp_path)
    assert process.returncode == 2 and "was not written by titan-test" in process.stderr
    assert path.read_text() == "mine"


PROGRAM = Path(__file__).parent / "programs" / "writes_files.py"
HABITS = ["clear", "clear-files", "clear-on-retry", "note", "save", "take-names"]
SUITE = f"[suite]\nscript = '{PROGRAM}'\nngpu = 1\nargs = ['{{output_dir}}']\nwrites = ['attempted']\n" + "".join(
    entry(habit, habit) for habit in HABITS
)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The second run goes into a copy without dot files, as a CI artifact arrives, and there the weights are NaN."""
    folder = tmp_path_factory.mktemp("habits")
    first = run_suite(folder, SUITE + entry("broken", "fail"), "--retries", "1")
    copy = shutil.copytree(first.out, folder / "artifact", ignore=shutil.ignore_patterns(".*"))
    (copy / "save" / "by_open.txt").write_text("edited by its reader")
    return first, run_tests(copy, "--suite", "suite.toml", "--exclude", "broken", cwd=folder, env={"LR": "nan"})


def test_a_script_may_clear_its_folder_or_take_the_runners_names(runs):
    first, _ = runs
    assert statuses(first.result) == dict.fromkeys(HABITS, "passed") | {"clear-on-retry": "flaky", "broken": "failed"}
    for habit in HABITS:
        assert len(first[habit].steps) == 2
        assert "before and after" in (first.out / habit / "logs/run1/rank0.log").read_text().replace("\n", " ")
    assert "first attempt" in (first.out / "clear-on-retry/attempts/1/logs/run1/rank0.log").read_text()
    assert (first.out / "_moved/take-names/1/logs").read_text() == "the script's own"
    assert not (first.out / "_running").exists()


def test_old_records_are_never_judged(runs):
    _, second = runs
    assert statuses(second.result) == dict.fromkeys(HABITS, "failed")
    assert all(second.check(habit, "trained").passed is False for habit in HABITS)


def test_records_of_another_job_fail_the_test(runs, tmp_path):
    first, second = runs
    out = shutil.copytree(second.out, tmp_path / "out")
    records = "clear/records/run1/rank0.jsonl.gz"
    assert b"NaN" not in gzip.decompress(shutil.copy(first.out / records, out / records).read_bytes())
    titan_test("check", out)
    assert "are from another job" in load_results(out).tests[0].reason


def test_a_jobs_files_are_deleted_and_all_others_are_moved_aside(runs):
    first, second = runs
    assert {"by_open.txt", "by_torch.pt", "renamed"} <= {path.name for path in (first.out / "save").iterdir()}
    assert not (first.out / "save/checkpoint").exists()
    assert [path.name for path in (first.out / "note/checkpoint").iterdir()] == ["notes.txt"]
    moved = {str(path.relative_to(second.out / "_moved")) for path in (second.out / "_moved").rglob("*.*")}
    assert moved == {"note/1/checkpoint/notes.txt", "save/1/by_open.txt"}
    assert not (second.out / "save/by_torch.pt").exists() and not (second.out / "save/renamed").exists()
    assert "notes.txt to" in " ".join(second.result.warnings)


def last_failed(folder, out, *flags):
    process = titan_test("run", out, "--last-failed", "--dry-run", "--device", "cpu", *flags, cwd=folder)
    return {line[2:] for line in process.stdout.splitlines() if line.startswith("# ")}


def test_last_failed_runs_what_failed_and_what_is_defined_anew(runs, tmp_path):
    first, _ = runs
    folder = first.out.parent
    assert last_failed(folder, first.out, "--suite", "suite.toml") == {"broken"}
    assert last_failed(folder, first.out, "--suite", "suite.toml", "--override", "x") == {*HABITS, "broken"}
    edited = SUITE.replace('name = "save"', 'name = "save"\nenv = { LR = "1" }')
    (folder / "other.toml").write_text("# Moved down, and described.\n" + edited + 'description = "new"\n')
    assert last_failed(folder, first.out, "--suite", "other.toml") == {"save"}


def test_a_rerun_of_one_test_does_not_make_last_failed_forget_the_others(runs, tmp_path):
    folder = runs[0].out.parent
    out = shutil.copytree(runs[0].out, tmp_path / "out")
    run_tests(out, "--suite", "suite.toml", "--test", "broken", cwd=folder)
    assert last_failed(folder, out, "--suite", "suite.toml") == {"broken"}


def test_an_earlier_output_folder_in_a_tests_place_is_named(runs, tmp_path):
    shutil.copytree(runs[0].out, tmp_path / "out" / "clear")
    process = titan_test("run", tmp_path / "out", "--suite", "suite.toml", cwd=runs[0].out.parent)
    assert process.returncode == 2 and "is another run's output folder" in process.stderr


def test_a_suite_that_was_not_named_is_pointed_out(tmp_path):
    (tmp_path / "train_suite.toml").write_text(HEAD + entry("mine"))
    process = titan_test("run", "out", "--dry-run", "--test", "pp_1f1b", cwd=tmp_path)
    assert "takes the built-in tests" in process.stderr and "add --suite train_suite.toml" in process.stderr
    assert titan_test("list", "--suite", "train_suite.toml", cwd=tmp_path).stderr == ""


def test_verdicts_are_stored_at_a_cost_that_grows_with_their_number(tmp_path):
    result = RunResult(tests=[TestResult(name=f"t{number}", status="interrupted") for number in range(200)])
    writer = ResultsWriter(result, tmp_path)
    writer.start()
    file, written = tmp_path / "results.json", 0
    for number in range(199):
        before = file.stat().st_size
        result.tests[number] = TestResult(name=f"t{number}", status="failed", reason="x" * 10_000)
        writer.add(result.tests[number])
        written += file.stat().st_size if file.stat().st_size != before else 0
        if number % 50 == 48:
            assert load_results(tmp_path) == result
    assert written < 200 * 300_000 < 200 * file.stat().st_size / 2


def test_an_old_checkpoint_outside_the_tests_folder_is_refused(tmp_path):
    (tmp_path / "old" / "step-4").mkdir(parents=True)
    overrides = f"--checkpoint.enable_checkpoint --checkpoint.folder {tmp_path}/old"
    (tmp_path / "suite.toml").write_text(f"[[test]]\nname = 't'\nconfig = '{DEBUG_MODEL}'\noverrides = ['{overrides}']")
    process = titan_test("run", "out", "--suite", "suite.toml", "--device", "cpu", cwd=tmp_path)
    assert process.returncode == 2 and "would resume from an old checkpoint" in process.stderr
