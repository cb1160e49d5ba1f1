import shutil
from pathlib import Path

import pytest
import tomli
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.servers import titan_test_in_process
from torchtitan_lite.results.model import Diagnosis, TestResult
from torchtitan_lite.results.storage import load_results
from torchtitan_lite.runner.selection import Criteria, load_tests
from torchtitan_lite.shrink import Case, ShrinkTarget, shrink, symptom_of

SUITE = """
[suite]
script = "train.py"

[[test]]
name = "one"
ngpu = 1

[[test]]
name = "six"
ngpu = 4
matches = "one"
overrides = ["--note a", "--bucket 25", "--note 'b c' --lr 0.1", "--overlap", "--data-seed=0"]

[[test]]
name = "other_data"
ngpu = 1
overrides = ["--data-seed 5", "--lr 0.2"]

[[test]]
name = "needs_its_data"
ngpu = 2
matches = "other_data"
overrides = ["--data-seed=5", "--lr 0.2", "--bucket 1", "--overlap"]
xfail = "known"
"""


@pytest.fixture
def shrunk(write, tmp_path):
    write(SUITE)
    shutil.copy(Path(__file__).parents[1] / "suite" / "programs" / "train.py", tmp_path)
    return lambda name: titan_test_in_process("shrink", name, "--suite", "suite.toml", "--device", "cpu")


def entry_in(printed):
    return printed[printed.index("[[test]]") :].partition("\n\n")[0]


def test_six_overrides_on_four_ranks_become_the_two_that_matter_on_two(shrunk, tmp_path):
    process = shrunk("six")
    assert process.returncode == 0, process.stdout + process.stderr
    assert "From 6 overrides on 4 ranks to 2 overrides on 2 ranks: every gradient is" in process.stdout
    expected = {"name": "six_shrunk", "ngpu": 2, "matches": "one", "overrides": ["--bucket 25", "--overlap"]}
    assert tomli.loads(entry_in(process.stdout)) == {"test": [expected]}
    assert process.stdout.endswith(f"--nproc_per_node 2 {tmp_path / 'train.py'} --bucket 25 --overlap\n")
    [left] = load_results(tmp_path / "outputs" / "shrink").tests
    assert (left.status, left.ngpu, left.jobs[0].overrides) == ("failed", 2, ["--bucket", "25", "--overlap"])


def test_an_override_whose_loss_brings_another_failure_stays(shrunk):
    process = shrunk("needs_its_data")
    assert "fails another way  2 ranks, no overrides" in process.stdout
    assert "Kept because its reference has them too: --lr 0.2" in process.stdout
    [entry] = tomli.loads(entry_in(process.stdout))["test"]
    assert entry["overrides"] == ["--data-seed=5", "--lr 0.2", "--bucket 1", "--overlap"]
    assert "xfail" not in entry


def test_a_test_that_passes_is_refused(shrunk):
    process = shrunk("one")
    assert (process.returncode, process.stderr) == (2, "error: the test passes, so there is nothing to shrink\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sxi"], "did you mean 'six'"),
        (["o*"], "names 2 tests; choose one"),
        (["six", "--ngpu", 2], "'six' is skipped: needs 4 ranks"),
        (["six", "--test", "one"], "leaves out 'six'"),
    ],
)
def test_it_takes_one_test_that_can_run(write, command, tmp_path, words, message):
    code, printed = command("shrink", *words, "--suite", write(SUITE))
    assert code == 2
    assert message in printed
    assert not (tmp_path / "outputs").exists()


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 12), st.integers(1, 8), st.randoms(use_true_random=False))
def test_the_search_ends_at_the_causes_and_tries_no_case_twice(count, ngpu, random):
    overrides = tuple((f"--option{number}",) for number in range(count))
    causes = tuple(sorted(random.sample(overrides, random.randint(0, count)), key=overrides.index))
    least = random.randint(1, min(ngpu, 4))
    tried = []

    def fails(case):
        tried.append(case)
        return set(causes) <= set(case.overrides) and case.ngpu >= least

    whole = Case(overrides, ngpu)
    assert [whole, *shrink(whole, fails)][-1] == Case(causes, least)
    assert len(tried) == len(set(tried))


def test_a_crash_is_the_same_on_other_ranks_but_not_in_another_place():
    def crash(summary):
        return symptom_of(TestResult(name="t", status="failed", diagnosis=Diagnosis(kind="crash", summary=summary)))

    first = crash("ranks 0, 2 and 3 raised ValueError in train.py:26: shard 3 is damaged")
    assert first == crash("rank 0 raised ValueError in train.py:26: shard 0 is damaged")
    assert first != crash("rank 0 raised ValueError in train.py:27: shard 0 is damaged")
    assert first != crash("rank 0 raised KeyError in train.py:26: shard 0 is damaged")


def test_a_case_whose_degrees_do_not_fit_is_not_run(load):
    tests = load('[[test]]\nname = "t"\noverrides = ["--training.tensor_parallel_degree 2"]')
    target = ShrinkTarget("t", tests, Criteria())
    fitting = [ngpu for ngpu in range(1, 5) if target.selection(Case(target.original.overrides, ngpu))]
    assert fitting == [2, 4]


def test_the_entry_loads_as_the_case_that_ran_and_shows_no_secret(load, write):
    entry = """
        [[test]]
        name = "m"
        model_flavor = "debugmodel"
        expect = { steps = 10 }
        runs = [["--job.description 'it is'", "--training.seed 1"], ["--training.seed 1"]]
        matrix = { ngpu = [2, 4] }
    """
    target = ShrinkTarget("m-ngpu_4", load(entry), Criteria())
    case = Case(target.original.overrides[:1], 2)
    [ran], [pasted] = target.selection(case).tests, load(target.entry(case))
    assert (pasted.runs, pasted.ngpu, pasted.expect) == (ran.runs, 2, ran.expect)
    assert ran.runs[1] == ("--model.flavor", "debugmodel")

    source = "from torchtitan_lite import OverrideDefinitions\ndef build_test_list():\n  return [{}]"
    written = "OverrideDefinitions([['--training.seed 1', '--training.compile']], env={'HF_TOKEN': 'hunter2'})"
    target = ShrinkTarget("default", load_tests([write(source.format(written), "suite.py")]), Criteria())
    [pasted] = load_tests([write(source.format(target.entry(Case((("--training.compile",),), 1))), "suite.py")])
    assert (pasted.runs, pasted.env) == ((("--model.flavor", "debugmodel", "--training.compile"),), {"HF_TOKEN": "***"})
