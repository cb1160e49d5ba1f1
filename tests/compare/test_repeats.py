"""A repeat in float64 decides only where it shows what the test's own jobs did."""

import shutil

import pytest

from tests.checks import folders
from tests.helpers import ROOT, run_suite, said

LOW, PLAIN = "smooth --steps 4 --precision bfloat16", "smooth --steps 4"
IS_WIDE = "(net[0].bias.element_size() == 8)"
# By name: the reference, the statement that runs before each update, and other keys.
TESTS = {
    "sound": ("low", "", ""),
    "two_percent": ("low", "net[0].bias.grad *= 1.02", ""),
    "after_noise": ("low", "net[0].bias.grad *= 1.02 if step == 3 else 1 + 1e-8", ""),
    "only_noise": ("low", "net[0].bias.grad *= 1 + 1e-8 * 6**step", ""),
    "doubles_when_narrow": ("plain", f"[p.grad.mul_(2) for p in net.parameters() if step == 3 and not {IS_WIDE}]", ""),
    "doubles_when_wide": ("low", f"net[0].bias.grad *= 1 + {IS_WIDE}", ""),
    "crashes_when_wide": ("low", f"assert not {IS_WIDE}", ""),
    "no_master_weights": ("slow", "net.bfloat16()", ""),
    "exceeds_its_own": (
        "plain",
        f"net[5].weight.grad *= 1 if {IS_WIDE} else 1.05 if step == 3 else 1.001",
        "tolerance = { gradient = 0.01 }",
    ),
}
BUFFER = 'net.register_buffer(\\"mean\\", torch.full([4], {}))'


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    suite = f"[suite]\nscript = '{ROOT / 'benchmarks' / 'noise_model.py'}'\nngpu = 1\n"
    references = {"low": LOW, "plain": PLAIN, "with_buffer": f"{LOW} --plant '{BUFFER.format(1.0)}'"}
    references["slow"] = f"{LOW} --lr 2e-5"
    for name, args in references.items():
        suite += f'[[test]]\nname = "{name}"\nargs = "{args}"\n'
    for name, (reference, plant, keys) in TESTS.items():
        args = f"{references[reference]} --by-hand --plant '{plant}'"
        suite += f'[[test]]\nname = "{name}"\nmatches = "{reference}"\nargs = "{args}"\n{keys}\n'
    args = f"{LOW} --plant '{BUFFER.format(1.02)}'"
    suite += f'[[test]]\nname = "other_buffer"\nmatches = "with_buffer"\nargs = "{args}"\n'
    return run_suite(tmp_path_factory.mktemp("repeats"), suite)


@pytest.mark.parametrize(
    ("name", "status", "text"),
    [
        ("sound", "passed", "in float64, 4 steps match"),
        ("two_percent", "failed", "these figures are from a repeat in float64"),
        ("after_noise", "inconclusive", "even in float64 it drifts"),
        ("only_noise", "passed", "4 steps match"),
        ("doubles_when_narrow", "inconclusive", "too much for rounding"),
        ("doubles_when_wide", "passed", "only in float64"),
        ("crashes_when_wide", "passed", "Its repeat in float64 did not finish"),
        ("no_master_weights", "failed", "It updates weights in bfloat16, and the reference does not"),
        ("exceeds_its_own", "failed", "At step 3"),
        ("other_buffer", "failed", "the value of mean"),
    ],
)
def test_the_verdict(run, name, status, text):
    detail = run.check(name, "matches").detail
    assert (run[name].status, text in detail) == (status, True), detail


@pytest.fixture
def out(run, tmp_path):
    return shutil.copytree(run.out, tmp_path / "out")


def test_a_fault_does_not_pass_once_its_repeat_is_gone(out):
    shutil.rmtree(out / "_references/two_percent@float64")
    result = folders.TestFolder(out, "two_percent").judge("low")
    assert result.status == "inconclusive" and "its repeat in float64 was not run" in said(result)


def test_a_repeat_that_lacks_values_does_not_decide(out):
    gap = {"kind": "not_recorded", "subject": "0.bias", "kinds": ["step"], "reason": "freed", "step": 1, "detail": ""}
    folders.TestFolder(out, "_references/sound@float64")._rewrite(lambda records: [*records, gap], "*")
    checks = {check.name: check for check in folders.TestFolder(out, "sound").judge("low").checks}
    assert "repeat in float64 is incomplete: 0.bias was not recorded" in checks["matches"].detail


@pytest.mark.parametrize(("kind", "status"), [("layers", "failed"), ("modes", "inconclusive")])
def test_a_fault_does_not_pass_once_the_records_that_would_explain_it_are_lost(out, kind, status):
    gap = {"kind": "not_recorded", "subject": kind, "kinds": [kind], "reason": "error", "step": 1}
    gap |= {"detail": "ValueError", "error_traceback": "Traceback"}
    folders.TestFolder(out, "_references/two_percent@float64")._rewrite(lambda records: [*records, gap], "*")
    result = folders.TestFolder(out, "two_percent").judge("low")
    assert result.status == status and "repeat in float64" in said(result)


def test_repeats_of_another_model_do_not_decide(out):
    def transpose(record):
        for parameter in record["parameters"]:
            parameter["shape"].reverse()

    for name in ("sound", "low"):
        folders.TestFolder(out, f"_references/{name}@float64").edit_records("parameters", transpose)
    checks = {check.name: check for check in folders.TestFolder(out, "sound").judge("low").checks}
    assert "repeat in float64 trained other parameters" in checks["matches"].detail
