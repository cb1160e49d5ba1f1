import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan_lite.results.model import RunResult, TestResult
from torchtitan_lite.results.storage import save_results
from torchtitan_lite.runner.selection import Candidates, Criteria, load_tests
from torchtitan_lite.suite.config_dir import packaged_config_dir
from torchtitan_lite.suite.model import Program, TestDefinition
from torchtitan_lite.suite.shards import assign_shards, estimated_cost


def definition(name, ngpu=1, words=(), **keys):
    return TestDefinition(name, Program(module="json"), Path("/"), runs=(tuple(words),), ngpu=ngpu, **keys)


def outline(shards):
    return [([test.name for test in shard.tests], shard.shard) for shard in shards]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 8), st.integers(0, 99)), min_size=1, max_size=30), st.integers(1, 6))
def test_shards_are_even_with_and_without_large_tests_in_any_order(shapes, count):
    tests = [definition(f"t{n}", ngpu, ["--steps", str(steps)]) for n, (ngpu, steps) in enumerate(shapes)]
    shards = assign_shards(tests, count, {})
    assert shards == assign_shards(tests[::-1], count, {})
    for most_ranks in (4, 8):
        costs = {test.name: estimated_cost(test) for test in tests if test.ngpu <= most_ranks}
        loads = [sum(cost for name, cost in costs.items() if shards[name] == n) for n in range(1, count + 1)]
        assert sum(loads) == pytest.approx(sum(costs.values()))
        assert max(loads) - min(loads) <= max(costs.values(), default=0) + 1e-9


def test_the_split_depends_on_the_suite_and_not_on_the_machine(tmp_path):
    elsewhere = shutil.copytree(packaged_config_dir(), tmp_path / "copy")
    tests = load_tests(config_dir=packaged_config_dir())
    here = outline(Candidates(tests, Criteria(ngpu=8)).shards(3))
    assert outline(Candidates(load_tests(config_dir=elsewhere), Criteria(ngpu=2)).shards(3)) == here
    assert sorted(name for names, _ in here for name in names) == sorted(test.name for test in tests)
    times = {"ddp": 9, "hsdp": 900}
    for other in (Criteria(exclude=["ddp"]), Criteria(overrides=["--training.seed 7"]), Criteria(seconds=times)):
        assert Candidates(tests, other).shards(3)[0].shard.selection != here[0][1].selection


def test_a_shard_brings_the_references_that_it_needs():
    tests = [definition("base"), definition("other", matches="base")]
    first, second = Candidates(tests, Criteria()).shards(2)
    assert (list(first.references), list(second.references)) == ([], ["base"])


def test_compiling_more_ranks_and_resuming_cost_more():
    plain = estimated_cost(definition("t"))
    assert estimated_cost(definition("t", words=["--training.compile=False"])) == plain
    for costlier in (
        definition("t", 2),
        definition("t", words=["--training.compile"]),
        definition("t", resume_at=(1,)),
    ):
        assert estimated_cost(costlier) > plain


@pytest.fixture
def four_tests(write):
    entries = zip("abcd", (1, 1, 2, 8), strict=True)
    return write(
        '[suite]\nscript = "train.py"\n' + "".join(f'[[test]]\nname = "{n}"\nngpu = {r}\n' for n, r in entries)
    )


def test_recorded_times_outweigh_estimates(four_tests, command, tmp_path):
    times = {"a": 90, "b": 10, "c": 10, "d": 10}
    save_results(RunResult(tests=[TestResult(name=n, status="passed", seconds=s) for n, s in times.items()]), tmp_path)
    _, printed = command("list", "--json", "--suite", four_tests, "--shard", "1/2", "--durations", "results.json")
    assert [test["name"] for test in json.loads(printed)["tests"]] == ["a"]


@pytest.mark.parametrize(("most", "ranks"), [(4, [2, 1, 1]), (8, [2, 1, 1, 8]), (1, [1])])
def test_the_github_matrix_has_no_idle_shard_and_gives_each_its_ranks(four_tests, command, most, ranks):
    jobs = json.loads(command("list", "--suite", four_tests, "--ngpu", most, "--github-matrix", 9)[1])["include"]
    assert [job["ngpu"] for job in jobs] == ranks
    ran = []
    for job in jobs:
        _, printed = command("list", "--json", "--suite", four_tests, "--shard", job["shard"], "--ngpu", job["ngpu"])
        names = [test["name"] for test in json.loads(printed)["tests"] if not test["skip"]]
        assert names
        ran += names
    assert "".join(sorted(ran)) == {1: "ab", 4: "abc", 8: "abcd"}[most]


@pytest.mark.parametrize("text", ["0/3", "4/3", "1", "1/0", "a/b", "1/99999"])
def test_a_bad_shard_is_refused(command, text):
    with pytest.raises(SystemExit, match="2"):
        command("list", "--shard", text)
