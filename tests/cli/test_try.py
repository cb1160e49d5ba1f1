"""`try`, and the suite that it shares with `init`, on scripts that name CUDA and never stop by themselves."""

import re
import shutil
from pathlib import Path

import pytest

from tests.helpers import SuiteRun, run_tests, titan_test
from tests.servers import titan_test_in_process
from torchtitan_lite.cli.main import main
from torchtitan_lite.results.storage import load_results
from torchtitan_lite.runner.selection import load_tests

PROGRAMS = Path(__file__).parent / "programs"
COMPARED = "global_batch"
EDITED = "needs_two divided_again"
SOUND = ["", "global_batch dropout", "global_batch seed_by_size", "global_batch short_epoch rate_by_size"]
FAULTS = {
    "no_sampler": "same_data",
    "global_batch summed": "2.00 times",
    "never_cleared": "zero_grad() (step 2)",
}


def try_script(folder, *args, command=titan_test_in_process):
    shutil.copytree(PROGRAMS, folder, dirs_exist_ok=True)
    process = command("try", "--device", "cpu", "--steps", 4, *args, cwd=folder)
    assert "Traceback" not in process.stderr, process.stderr
    return SuiteRun(process, folder / "outputs/try", load_results(folder / "outputs/try"))


def section(run, title):
    return re.search(rf"^{title}.*\n((?:  .*\n)+)", run.process.stdout, re.MULTILINE)[1]


@pytest.fixture(scope="module")
def initialized(tmp_path_factory):
    """One run of the suites that `init` writes for each set of args. Test names start with the args."""
    folder, flags = tmp_path_factory.mktemp("init"), []
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for number, args in enumerate([COMPARED, *SOUND, *FAULTS, EDITED]):
            assert main(["init", str(PROGRAMS / "train.py"), "--steps", "4", "--", *args.split()]) == 0
            suite = Path("train_suite.toml").rename(f"{number}.toml")
            suite.write_text(re.sub(r'^((?:name|matches) = ")', rf"\1{args}+", suite.read_text(), flags=re.MULTILINE))
            flags.append(f"--suite={suite}")
    return run_tests(folder / "out", *flags, cwd=folder)


@pytest.mark.parametrize("args", [COMPARED, *SOUND])
def test_a_sound_script_is_replayed_and_compared_with_one_rank(initialized, args):
    test = initialized[f"{args}+two_ranks"]
    assert test.status == "passed", test.reason
    assert initialized.check(test.name, "replay").passed and initialized.check(test.name, "matches").passed


@pytest.mark.parametrize("args", FAULTS)
def test_a_fault_fails(initialized, args):
    test = initialized[f"{args}+two_ranks"]
    assert test.status == "failed" and FAULTS[args] in test.reason, test.reason


def test_a_rate_that_grows_with_the_ranks_gets_a_warning(initialized):
    assert "the learning rate is 2 times that of one rank" in str(initialized[f"{SOUND[-1]}+two_ranks"].warnings)


def test_an_edit_after_the_reduction_that_no_reference_judged_is_not_green(initialized):
    test = initialized[f"{EDITED}+two_ranks"]
    assert test.status == "inconclusive" and re.search(r"judge the edit at \S*train.py:\d", test.reason), test.reason


def test_try_fails_a_script_that_forgot_its_sampler(tmp_path):
    run = try_script(tmp_path, "train.py", "--write", "tests/suite.toml", "--", "no_sampler", command=titan_test)
    assert (run.process.returncode, [test.status for test in run.result.tests]) == (1, ["failed"])
    assert "two_ranks: data-parallel ranks 0 and 1 read the same" in section(
        run, "Failed"
    ) and "different batches" not in section(run, "Proved")
    assert "--suite tests/suite.toml" in section(run, "Next")
    saved = load_tests([tmp_path / "tests/suite.toml"])
    assert {(test.cwd, test.program.script) for test in saved} == {(tmp_path, tmp_path / "train.py")}


def test_try_closes_with_every_failing_lint_and_its_line(tmp_path):
    flags = ["--set=replay=false", "--set=reference=false"]
    run = try_script(tmp_path, "train.py", *flags, "--", "no_sampler", "never_cleared")
    failed, source = section(run, "Failed"), (PROGRAMS / "train.py").read_text().splitlines()
    lines = [source[int(number) - 1] for number in re.findall(r"where .*train\.py:(\d+) ", failed)]
    assert len(lines) == 2 and "in loader:" in lines[0] and ".backward()" in lines[1], failed
    assert re.findall(r"titan-test explain (\w+)", failed) == ["same_data", "stale_gradients"]
    assert "DistributedSampler" in failed and "zero_grad()" in failed
    assert run.process.stdout.count("zero_grad()") == 1 and "\nLints\n" not in run.process.stdout


def test_ranks_with_different_teachers_are_not_blamed_on_the_loss(tmp_path):
    sound, wrong = (try_script(tmp_path / slip, "distils.py", "--", slip).result for slip in ("none", "averages_alone"))
    assert (sound.tests[0].status, sound.tests[0].lints) == ("passed", [])
    assert (wrong.tests[0].status, [lint.id for lint in wrong.tests[0].lints]) == ("failed", ["unshared_state"])


def test_a_collective_on_one_rank_is_not_taken_for_a_wrong_size(tmp_path):
    failed = section(try_script(tmp_path, "distils.py", "--", "logs_alone"), "Failed")
    assert "collectives are out of step" in failed and "a branch that only some take" in failed
    assert "threading.py" not in failed and "simulated" not in failed


def test_try_tests_a_script_that_refuses_one_rank_on_several_only(tmp_path):
    run = try_script(tmp_path, "train.py", "--", "needs_two", "summed")
    assert (run.process.returncode, [(test.name, test.cuda_on_cpu) for test in run.result.tests]) == (
        3,
        [("two_ranks", True)],
    )
    assert "of an unwrapped copy" in section(run, "Proved") and "factor 2" in section(run, "Inconclusive")
    assert "needs two GPUs" in section(run, "Inconclusive")
    gaps = ("as on one rank: see Inconclusive", "2 times the mean over the ranks", "resumes", "real GPUs")
    assert all(text in section(run, "Not proved") for text in gaps)


def test_try_and_its_suite_are_inconclusive_when_a_step_was_neither_replayed_nor_compared(tmp_path):
    (tmp_path / "data").mkdir()
    run = try_script(
        tmp_path,
        "train.py",
        "--write",
        "tests/suite.toml",
        "--set",
        "replay=2",
        "--set",
        "writes=data",
        "--",
        "needs_two",
    )
    assert (run.process.returncode, [test.status for test in run.result.tests]) == (3, ["inconclusive"])
    assert "Proved, for" not in run.process.stdout
    assert "its weights move (steps 1 to 4)" in section(run, "Proved")
    assert "unwrapped copy of the model (steps 1 to 2)" in section(run, "Proved")
    assert "unwrapped copy of the model (steps 3 to 4)" in section(run, "Not proved")
    assert "steps 3 to 4" in section(run, "Inconclusive") and "checked_gradients" in section(run, "Next")
    assert run.check("two_ranks", "replay").steps == [(1, 2)]
    assert [path.resolve() for path in load_tests([tmp_path / "tests/suite.toml"])[0].writes] == [tmp_path / "data"]
    again = run_tests(tmp_path / "again", "--suite", tmp_path / "tests/suite.toml")
    assert (again.process.returncode, again["two_ranks"].reason) == (3, run["two_ranks"].reason)


def test_a_comparison_with_one_rank_stands_in_for_replay(tmp_path):
    run = try_script(tmp_path, "train.py", "--set", "replay=false", "--", COMPARED)
    assert run.process.returncode == 0, run.process.stdout
    assert "as on one rank (steps 1 to 4)" in section(run, "Proved, for 4 steps on 2 ranks")


def test_try_takes_spawned_workers_as_the_ranks(tmp_path):
    run = try_script(tmp_path, "spawns.py", "--write", "suite.toml", "--", COMPARED)
    assert run.process.returncode == 0, run.process.stdout
    assert all(
        text in section(run, "Proved, for 4 steps on 2 ranks") for text in ("each trained weight", "as on one rank")
    )
    suite = tmp_path / "suite.toml"
    tests, _, resume = suite.read_text().rpartition("# [[test]]")
    suite.write_text(f"{tests}[[test]]{resume.replace('# ', '')}")
    assert [(test.name, test.gpus) for test in load_tests([suite])] == [("workers", 2), ("resume", 2)]


def test_try_gives_a_fixed_number_of_workers_their_gpus_and_compares_nothing(tmp_path):
    run = try_script(tmp_path, "spawns.py", "--", "three_workers")
    assert run.process.returncode == 0, run.process.stdout
    assert "each trained weight" in section(run, "Proved, for 4 steps on 3 ranks")
    assert "its own number of workers" in run.process.stdout


@pytest.mark.parametrize(("file", "error"), [("mine.toml", "exists already"), ("train.py", "must end in .toml")])
def test_try_overwrites_nothing(tmp_path, monkeypatch, capsys, file, error):
    monkeypatch.chdir(tmp_path)
    for name in ("mine.toml", "train.py"):
        Path(name).write_text("# mine")
    assert (main(["try", "train.py", "--write", file]), Path(file).read_text()) == (2, "# mine")
    assert error in capsys.readouterr().err
