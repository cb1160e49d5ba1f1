"""Faults planted in copies of the DDP example. Each copy exits 0, and none imports the runner."""

import shutil

import pytest

from tests.helpers import ROOT, run_suite

EXAMPLE = ROOT / "examples" / "ddp"
MAKES_OPTIMIZER = "    optimizer = torch.optim.AdamW("
# It waits, because a Python callback on gloo's thread can deadlock with the end of the process group.
SUMMING_HOOK = """\
    def summed(_, bucket):
        dist.all_reduce(bucket.buffer())
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    model.register_comm_hook(None, summed)
"""
EDITS = {
    "summed": (MAKES_OPTIMIZER, SUMMING_HOOK + MAKES_OPTIMIZER),
    "same_data": ("DistributedSampler(dataset, seed=0)", "DistributedSampler(dataset, rank=0, seed=0)"),
    "lost_state": ('saved["optimizer"])', '{**saved["optimizer"], "state": {}})'),
}
ENTRIES = """
[[test]]
name = "summed"
script = "summed.py"
matches = "ddp_one_rank"

[[test]]
name = "same_data"
script = "same_data.py"
matches = "ddp_one_rank"

[[test]]
name = "lost_state"
script = "lost_state.py"
matches = "ddp_two_ranks"
args = ["--checkpoint {output_dir}/checkpoint/state.pt"]
runs = [["--stop-after 3"], []]
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    source = (EXAMPLE / "train.py").read_text()
    assert "torchtitan_lite" not in source
    shutil.copy(EXAMPLE / "train.py", folder)
    for name, (right, wrong) in EDITS.items():
        assert source.count(right) == 1
        (folder / f"{name}.py").write_text(source.replace(right, wrong))
    return run_suite(folder, (EXAMPLE / "suite.toml").read_text() + ENTRIES)


def test_the_example_as_it_stands_passes(run):
    for name in ("ddp_two_ranks", "ddp_resume"):
        assert (run[name].status, run.check(name, "matches").passed) == ("passed", True)


@pytest.mark.parametrize(
    ("name", "step", "quantity", "words"),
    [
        ("summed", 1, "gradient", "2.00 times the reference's, as if not divided by the number of ranks"),
        ("same_data", 1, "gradient", "ranks 0 and 1 read the same samples"),
        ("lost_state", 4, "optimizer_state", "the optimizer state was not restored"),
    ],
)
def test_a_fault_fails_at_its_step(run, name, step, quantity, words):
    test = run[name]
    assert {code for job in test.jobs for code in job.exit_codes} == {0}
    assert (test.status, test.divergence.step, test.divergence.quantity) == ("failed", step, quantity)
    assert words in test.reason
