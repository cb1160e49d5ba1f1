"""A script's derived one-rank reference, on sound scripts, on slips, and on what must not be taken for a slip."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest

from tests.helpers import COMMAND, ONE_SERVER, badly_worded, run_suite, said, titan_test
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.results.storage import load_results

PROGRAM = Path(__file__).parent / "programs" / "splits.py"

# switches: what `matches` says of the one-rank job
SOUND = {
    "padded workers prefetches validates peeks": "ran with --batch-size 8",
    "padded noise drop_path random_collation": "ran with --batch-size 8",
    "batch_norm short_epochs": "ran with --batch-size 8",
    "fsdp": "ran with --batch-size 8",
    "starts_by_layout average": "ran with --batch-size 8",
    "keeps_global_batch prefetches noise": "ran with the same arguments",
    "no_option noise short_epochs": "the ranks' batches joined",
    "by_hand moves": "ran with --batch-size 8",
    "by_hand moves keeps_global_batch": "ran with the same arguments",
    "by_hand keeps_global_batch shared_input": "ran with the same arguments",
    "by_hand keeps_global_batch permuted_input": "ran with the same arguments",
    "float8": "in float64, 4 steps match",
    "float8 compiled_recomputation": "in float64, 4 steps match",
    "by_hand no_option": "the ranks' batches joined",
    "contrastive gathers": "ran with --batch-size 8",
}
# switches: the check, the step, the stage, and what the reason says
SLIPS = {
    "summed": ("matches", 1, "loss", "2.00 times the reference's, as if not divided by the number of ranks"),
    "padded mean_of_means": ("matches", 1, "loss", "is a mean of means, so tokens or samples weigh unequally"),
    "contrastive gathers without_gradient": ("matches", 1, "backward", "gathers from other ranks at splits.py:"),
    "contrastive functional_gather": ("matches", 1, "loss", "gathers from other ranks at splits.py:"),
    "summed_term": ("matches", 1, "loss", "the same value for each sample as on one rank"),
    "targets_cross_rows": ("matches", 1, "samples", "the samples agree with one rank's, and the targets do not"),
    "fast_warm_up": ("matches", 1, "settings", "the learning rate is 0.01 on 2 ranks and 0.005 on one"),
    "fast_warm_up contrastive": ("matches", 1, "settings", "the learning rate is 0.01"),
    "edits": ("matches", 3, "backward", "the gradient of head.weight differs"),
    "mean_of_means undivided --accumulation 2": (
        "microbatches",
        1,
        "loss",
        "2.00 times as large as without accumulation, as if not divided by the number of accumulated batches",
    ),
}
LOCAL = [
    "contrastive logs_gathered ignores_accumulation",
    "dice ignores_accumulation",
    "advantages ignores_accumulation",
]
NOT_COMPARED = {
    "python_draws": "draws random numbers that one rank cannot be given",
    "no_option divides_by_size": "may have divided by its own batch's size",
    "needs_ranks": "this needs two ranks",
    "leaves_early": "after printing: too few GPUs",
}
OTHERS = {
    "scales_rate": "",
    "unsharded": "",
    "own_mode": "",
    "contrastive": "",
    "unnamed_option": 'reference_args = "--rows 8"\ntolerance = { tokens = 0 }',
    "padded --accumulation 2": "ngpu = 1",
    "padded mean_of_means --accumulation 2": "ngpu = 1",
    "offset": f'script = "{PROGRAM.with_name("positions.py")}"',
    "no_offset": f'script = "{PROGRAM.with_name("positions.py")}"',
    "dice": 'fail_on = ["split_dependent"]',
}


def name(switches):
    return switches.replace(" --accumulation ", "-x").replace(" ", "-")


def suite(entries):
    tests = (f'[[test]]\nname = "{name(words)}"\noverrides = "{words}"\n{keys}\n' for words, keys in entries.items())
    return f'[suite]\nscript = "{PROGRAM}"\nngpu = 2\nreference = true\n' + "".join(tests)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    entries = dict.fromkeys([*SOUND, *SLIPS, *LOCAL, *NOT_COMPARED], "") | OTHERS
    return run_suite(tmp_path_factory.mktemp("one_rank"), suite(entries))


@pytest.mark.parametrize("switches", SOUND)
def test_a_sound_script_matches_one_rank_in_every_step(run, switches):
    check = run.check(name(switches), "matches")
    assert run[name(switches)].status == "passed", run[name(switches)].reason
    assert check.passed and check.step_numbers == {1, 2, 3, 4} and SOUND[switches] in check.detail


@pytest.mark.parametrize("switches", SLIPS)
def test_a_slip_fails_with_its_cause(run, switches):
    test, (check, step, stage, says) = run[name(switches)], SLIPS[switches]
    assert test.status == "failed" and run.check(test.name, check).passed is False, test.reason
    assert says in said(test) and (test.divergence.step, test.divergence.stage) == (step, stage)


@pytest.mark.parametrize("switches", LOCAL)
def test_a_local_loss_is_a_lint_and_vouches_for_no_step(run, switches):
    test, check = run[name(switches)], run.check(name(switches), "matches")
    assert test.status == "passed", test.reason
    assert check.passed is None and not check.steps
    assert [lint.id for lint in test.lints] == ["split_dependent"] and "splits.py:" in test.lints[0].detail


def test_the_scripts_own_function_mode_does_not_see_the_probe(run):
    logs = [log.read_text() for log in run.out.glob("_references/own_mode@taped*/logs/*/*.log")]
    assert run.check("own_mode", "matches").passed and logs and not any("probe failed" in log for log in logs)


def test_a_local_loss_is_compared_with_one_rank_that_accumulates(run):
    check = run.check("contrastive", "matches")
    assert check.passed and "--accumulation 2" in check.detail
    assert [lint.id for lint in run["contrastive"].lints] == ["split_dependent"]


def test_a_fault_that_only_accumulation_would_have_is_not_the_tests(run):
    assert run.check("dice", "matches").passed is None
    assert run["dice"].status == "failed" and run["dice"].reason.startswith("split_dependent: ")


@pytest.mark.parametrize("switches", NOT_COMPARED)
def test_a_wrong_guess_fails_no_script(run, switches):
    test = run[name(switches)]
    assert test.status == "inconclusive" and NOT_COMPARED[switches] in said(test)


def test_one_rank_does_not_copy_positions_that_lack_their_offset(run):
    assert run.check("offset", "matches").passed, run["offset"].reason
    assert run["no_offset"].status != "passed" and not run.check("no_offset", "matches").passed


def test_a_rate_that_is_scaled_by_the_ranks_is_reported_and_the_rest_is_compared(run):
    assert run["scales_rate"].status == "passed" and run.check("scales_rate", "matches").passed
    assert (
        "the learning rate is 2 times that of one rank, so it is scaled by the number of ranks"
        in run["scales_rate"].warnings
    )


def test_ranks_that_each_read_the_whole_dataset_get_a_warning(run):
    warned = [test.name for test in run.result.tests if any("reads the whole dataset" in one for one in test.warnings)]
    assert warned == ["unsharded"]


def test_reference_args_give_the_global_batch_and_metrics_are_compared(run):
    assert "ran with --rows 8" in run.check("unnamed_option", "matches").detail
    assert run.check("unnamed_option", "metric:tokens").passed


def test_one_rank_is_compared_with_its_samples_in_one_pass(run):
    assert run["padded-x2"].status == "passed" and run.check("padded-x2", "microbatches").passed
    assert (
        run["padded-mean_of_means-x2"].status == "failed" and "mean of means" in run["padded-mean_of_means-x2"].reason
    )


def test_the_verdicts_follow_from_the_folder_without_the_tapes(run):
    assert titan_test("check", run.out).returncode == 1
    again = {test.name: (test.status, test.reason) for test in load_results(run.out).tests}
    assert again == {test.name: (test.status, test.reason) for test in run.result.tests}
    assert not [*run.out.rglob("samples[0-9]"), *run.out.rglob("start[0-9]")]


def test_tapes_are_private_and_go_when_the_runner_is_killed(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    (project := tmp_path / "project").mkdir()
    (project / "suite.toml").write_text(suite({"hangs_when_fed": ""}))
    env = {**os.environ, **ONE_SERVER, "TMPDIR": str(temporary), "PYTHONUNBUFFERED": "1"}
    words = ["run", "out", "--suite", "suite.toml", "--device", "cpu"]
    with subprocess.Popen([*COMMAND, *words], cwd=project, env=env, stdout=subprocess.PIPE, text=True) as runner:
        try:
            assert any("@taped.one_rank" in line for line in runner.stdout)
            [tapes] = temporary.glob("titan-test-tapes-*")
            assert tapes.stat().st_mode & 0o777 == 0o700 and len(list(tapes.rglob("samples*"))) == 2
        finally:
            runner.kill()
    deadline = time.monotonic() + 60
    while tapes.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not tapes.exists()


def test_a_full_tape_leaves_the_comparison_not_checked(tmp_path, monkeypatch):
    monkeypatch.setattr("torchtitan_lite.runner.tapes._MOST_BYTES", 12_000)
    test = run_suite(tmp_path, suite({"padded": 'args = ["--batch-size 16"]'}))["padded"]
    assert test.status == "inconclusive" and "samples was full" in test.reason


def test_seeds_repeat_a_job_and_differ_by_rank_job_and_seed(tmp_path):
    draws = "[random.random(), numpy.random.rand(), torch.rand(1).item()]"
    (tmp_path / "draw.py").write_text(f"import random, numpy, torch\nprint({draws})")
    tests = [("first", "runs = [[], []]"), ("again", ""), ("other", "seed = 1")]
    text = '[suite]\nscript = "draw.py"\nngpu = 2\nexpect = { steps = 0 }\n'
    run = run_suite(tmp_path, text + "".join(f'[[test]]\nname = "{test}"\n{keys}\n' for test, keys in tests))

    def drawn(test, job, rank):
        return json.loads((run.out / test / "logs" / f"run{job}" / f"rank{rank}.log").read_text().splitlines()[-1])

    assert drawn("first", 1, 1) == drawn("again", 1, 1)
    distinct = [drawn("first", 1, 0), drawn("first", 1, 1), drawn("first", 2, 0), drawn("other", 1, 0)]
    assert len({value for values in distinct for value in values}) == 12


def test_reference_args_are_refused_for_the_built_in_trainer(load):
    with pytest.raises(UsageError, match="'reference_args' is for scripts"):
        load('[[test]]\nname = "a"\nreference_args = "--x 1"')


def test_no_finding_is_a_chain_of_clauses(run):
    assert badly_worded(run) == []
