"""`setup`: a test starts from the files of another."""

from pathlib import Path

import pytest

from tests.helpers import run_suite
from torchtitan_lite.core.errors import UsageError

SUITE = f"""
[suite]
script = '{Path(__file__).parent / "programs" / "seeded.py"}'
ngpu = 1

[[test]]
name = "in_cwd"
overrides = "make seeds/a.pt"

[[test]]
name = "in_folder"
setup = "in_cwd"
overrides = "make {{output_dir}}/checkpoint/b.pt"

[[test]]
name = "broken"
overrides = "break"

[[test]]
name = "uses_both"
setup = "in_folder"
ngpu = 2
reference = true
overrides = "train seeds/a.pt {{output_dir}}/checkpoint/b.pt"

[[test]]
name = "uses_broken"
setup = "broken"
overrides = "train"

[[test]]
name = "uses_none"
overrides = "train seeds/a.pt"
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("setup"), SUITE, "--test", "uses_*")


def test_a_test_and_its_reference_each_get_fresh_files_from_setups_that_are_not_selected(run):
    assert run["uses_both"].status == "passed", run["uses_both"].reason
    assert run.check("uses_both", "matches").passed and len(run["uses_both"].steps) == 1


def test_the_files_stay_private(run):
    assert "FileNotFoundError" in run["uses_none"].reason and not (run.out.parent / "seeds").exists()


def test_a_setup_that_does_not_finish_fails_the_test_with_its_cause(run):
    test = run["uses_broken"]
    assert test.status == "failed" and test.reason.startswith("its setup, broken, did not finish")
    assert "no seed today" in test.reason
    assert "no seed today" in (run.out / "uses_broken/records/setup1/logs/run1/rank0.log").read_text()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('setup = "sead"', "unknown test 'sead'; did you mean 'seed'"),
        ('setup = "loop"', "forms a cycle: a -> loop -> a"),
        ('setup = "seed"\ncwd = ".."', "must have the same 'cwd'"),
        ("shards = { fc1.weight = 0 }", "put a glob in quotes"),
        ('shards = { "*.weight" = "rows" }', "takes a dimension"),
    ],
)
def test_bad_keys_are_refused(load, keys, message):
    entries = f'[[test]]\nname = "a"\n{keys}\n[[test]]\nname = "seed"\n[[test]]\nname = "loop"\nsetup = "a"\n'
    with pytest.raises(UsageError, match=message):
        load(entries, 'script = "train.py"')
