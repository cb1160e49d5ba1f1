"""Running again into a folder, and what the runner may delete there."""

import pytest

from tests.helpers import DEBUG_MODEL, run_suite, run_tests, titan_test
from tests.runner.tiny_suite import HEAD, entry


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


def test_what_a_job_wrote_is_cleared_before_it_runs_again(tmp_path):
    run_suite(tmp_path, HEAD + entry("writes", "write {output_dir}/state"))
    assert (tmp_path / "out/writes/state").exists()
    run_suite(tmp_path, HEAD + entry("writes"))
    assert not (tmp_path / "out/writes/state").exists()


def test_a_rerun_of_one_test_does_not_make_last_failed_forget_the_others(tmp_path):
    run_suite(tmp_path, HEAD + entry("fine") + entry("broken", "fail"))
    run_tests(tmp_path / "out", "--suite", "suite.toml", "--test", "broken", cwd=tmp_path)
    process = titan_test("run", "out", "--suite", "suite.toml", "--last-failed", "--dry-run", cwd=tmp_path)
    assert "# broken" in process.stdout and "# fine" not in process.stdout


def test_an_old_checkpoint_outside_the_tests_folder_is_refused(tmp_path):
    (tmp_path / "old" / "step-4").mkdir(parents=True)
    overrides = f"--checkpoint.enable_checkpoint --checkpoint.folder {tmp_path}/old"
    (tmp_path / "suite.toml").write_text(f"[[test]]\nname = 't'\nconfig = '{DEBUG_MODEL}'\noverrides = ['{overrides}']")
    process = titan_test("run", "out", "--suite", "suite.toml", "--device", "cpu", cwd=tmp_path)
    assert process.returncode == 2 and "would resume from an old checkpoint" in process.stderr
