import argparse
import json
import subprocess
import sys

import pytest

from torchtitan_lite.cli.selection import add_selection_arguments, select_tests, selection_flags
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.runner.selection import Criteria, select

SUITE = """
    [suite]
    script = "train.py"
    env = { API_TOKEN = "hunter2" }

    [[test]]
    name = "one"
    ngpu = 1
    [[test]]
    name = "pp_a"
    ngpu = 2
    tags = ["pp"]
    matches = "one"
    [[test]]
    name = "pp_b"
    tags = ["pp", "slow"]
    matches = "pp_a"
    [[test]]
    name = "a[8]"
    ngpu = 8
    [[test]]
    name = "after_big"
    ngpu = 2
    matches = "a[8]"
"""
EVERY_NAME = ["one", "pp_a", "pp_b", "a[8]", "after_big"]


def parse(*words):
    parser = argparse.ArgumentParser()
    add_selection_arguments(parser)
    return parser.parse_args(words)


@pytest.fixture
def choose(write):
    write(SUITE)
    return lambda *words, only=None: select_tests(parse("--suite", "suite.toml", *words), only)


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--test all", EVERY_NAME),
        ("--test_name one", ["one"]),
        ("--test pp_b,one --test pp_b", ["one", "pp_b"]),
        ("--test a*", ["a[8]", "after_big"]),
        ("--test a[8]", ["a[8]"]),
        ("--tag pp --exclude *_b", ["pp_a"]),
        ("--tag s* --test pp_*", ["pp_b"]),
        ("--ngpu 8 --min-ngpu 4", ["pp_b", "a[8]"]),
    ],
)
def test_flags_choose_tests_in_suite_order(choose, flags, names):
    assert [test.name for test in choose(*flags.split()).tests] == names


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--test one,pp_c", "unknown test 'pp_c'; did you mean 'pp_"),
        ("--test z*", "unknown test 'z"),
        ("--test ,", "--test is empty"),
        ("--exclude on", "--exclude: unknown test 'on'; did you mean 'one'"),
        ("--tag slo", "unknown tag 'slo'; did you mean 'slow'"),
        ("--test one --tag pp", "no test is left by --test one --tag pp"),
        ("--min-ngpu 8", "above --ngpu 4"),
        ("--config_dir nowhere", "no such folder"),
    ],
)
def test_a_flag_that_matches_nothing_is_an_error(choose, flags, message):
    with pytest.raises(UsageError, match=message):
        choose(*flags.split())


def test_tests_that_cannot_run_stay_in_with_the_reason(choose):
    assert {test.name: test.skip for test in choose().tests if test.skip} == {
        "a[8]": "needs 8 ranks, and --ngpu is 4",
        "after_big": "its reference 'a[8]' cannot run: needs 8 ranks, and --ngpu is 4",
    }
    assert choose("--test", "after_big").references == {}
    assert not any(test.skip for test in choose("--ngpu", "8").tests)


def test_references_come_along_and_get_the_overrides_too(choose):
    selection = choose("--override=--seed 3", only={"pp_b", "no longer there"})
    assert [(test.name, test.runs) for test in selection.tests] == [("pp_b", (("--seed", "3"),))]
    assert {name: test.runs for name, test in selection.references.items()} == dict.fromkeys(
        ["pp_a", "one"], (("--seed", "3"),)
    )


def test_the_rerun_flags_give_the_same_test(choose, command):
    words = ["--suite", "suite.toml", "--ngpu", "8", "--override=--flag", "--min-ngpu", "8"]
    first = command("list", "--json", *words)
    assert command("list", "--json", *selection_flags(parse(*words)), "--test", "a[8]") == first
    assert json.loads(first[1])["tests"][0]["runs"] == [["--flag"]]
    assert "hunter2" not in first[1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('overrides = ["--training.stpes 3"]', r"suite.toml:3: test 't': unknown option .* 'training.steps'"),
        ('overrides = ["--training.tensor_parallel_degree 3"]', "do not fit 4 ranks"),
        ('runs = [[], ["--training.steps x"]]', "job 2: training.steps"),
        ('overrides = ["--job.dump-folder=/tmp"]', "the runner sets --job.dump-folder"),
        ('args = ["--job.config_file x.toml"]', "the runner sets --job.config_file"),
        ("resume_at = [3, 3]", "must rise"),
        ("resume_at = [10]", "training.steps is 10"),
        ("resume_at = [3]\nruns = [[], []]", "makes several jobs out of one"),
        ('resume_at = [3]\nmax_steps = 3\nscript = "train.py"', "nothing would be left to resume"),
        ("nnodes = 3", "4 ranks cannot be spread evenly over 3 nodes"),
        ('script = "trian.py"', "there is no script .* did you mean 'train.py'"),
        ('config = "absent.toml"', "there is no job config"),
        ('module = "absent_package.train"', "'absent_package' is neither in"),
        ('python = "./absent/python"', "there is no interpreter"),
        ('checks = ["mine.py:loss_fals"]', "did you mean 'loss_falls'"),
        ('remote_cache = "localhost:6379"', "starts with redis://"),
    ],
)
def test_a_selected_test_is_validated_and_others_are_not(load, write, keys, message):
    write("def loss_falls(result): ...", "mine.py")
    tests = load(f'[[test]]\nname = "t"\n{keys}\n[[test]]\nname = "fine"')
    with pytest.raises(UsageError, match=message):
        select(tests, Criteria(ngpu=1))
    assert len(select(tests, Criteria(tests=["fine"])).tests) == 1


def test_each_problem_is_reported_once(load):
    faults = {"a": "--no.such 1", "b": "--no.such 1", "c": "--training.steps x"}
    tests = load("".join(f'[[test]]\nname = "{name}"\noverrides = "{text}"\n' for name, text in faults.items()))
    with pytest.raises(UsageError) as caught:
        select(tests, Criteria())
    assert [line.split("'")[1] for line in str(caught.value).splitlines()] == ["a", "c"]


def test_a_missing_package_skips_the_test_and_moves_no_shard(load, monkeypatch):
    tests = load('[[test]]\nname = "f8"\noverrides = "--float8.enable_float8_linear"\n[[test]]\nname = "plain"')
    before = select(tests, Criteria(shard=(1, 2)))
    monkeypatch.setattr("torchtitan_lite.trainer.validate._package_folder", lambda name: None)
    after = select(tests, Criteria(shard=(1, 2)))
    assert "torchao" in after.tests[0].skip
    assert after.shard == before.shard


def test_list_shows_the_built_in_suite_without_importing_torch(tmp_path):
    code = "from torchtitan_lite.cli.main import main; import sys; sys.exit(main(['list']) or 'torch' in sys.modules)"
    listed = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "(skipped: needs 8 ranks, and --ngpu is 4)" in listed.stdout
    assert any(line.split()[:2] == ["pp_1f1b", "2"] for line in listed.stdout.splitlines())
