"""Real ranks with a fault planted, each with a budget."""

import json
import subprocess

import pytest

from tests.evidence.traces.suites import PROGRAMS, dumps, entry, suite
from tests.helpers import run_suite, said, titan_test
from torchtitan_lite.evidence.traces.files import find_tlparse

GENEROUS_BUDGETS = (
    "expect = { max_recompiles = 0, max_graph_breaks = 0, max_compile_seconds = 600, max_peak_memory_mb = 300, "
    "max_collectives_per_step = 1, max_artifact_mb = 1.5 }"
)
SUITE = suite(
    entry("clean", "backend=aot_eager", "ngpu = 2", GENEROUS_BUDGETS),
    entry("recompile", "backend=eager growing", "expect = { max_recompiles = 1 }"),
    entry("graph_break", "backend=eager graph_break", "expect = { max_graph_breaks = 0 }"),
    entry("slow_compile", "backend=eager", "expect = { max_compile_seconds = 0.0001 }"),
    entry("broken", "backend=broken", "ngpu = 2"),
    entry("own_graph", "backend=eager own_graph", "ngpu = 2"),
    entry("hungry", "allocate_mb=400", "expect = { max_peak_memory_mb = 300 }"),
    entry("chatty", "all_reduces=3", "ngpu = 2", "expect = { max_collectives_per_step = 2 }"),
    entry("bulky", "write_into={output_dir}", "expect = { max_artifact_mb = 1.5 }"),
    entry(
        "eager",
        "all_reduces=1",
        "expect = { max_recompiles = 9, max_graph_breaks = 9, max_compile_seconds = 9, max_cache_wait_seconds = 9 }",
    ),
    entry("straggler", "straggler=1", "ngpu = 3", "profile = true"),
    entry("slow_hook", "", "ngpu = 2", "profile = true", f"hooks = ['{PROGRAMS / 'hooks.py'}:slow_on_rank_1']"),
    entry("all_to_all", "all_reduces=0 all_to_all", "ngpu = 2", "profile = true"),
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("planted"), SUITE)


def test_a_clean_job_is_within_every_budget(run):
    clean = run["clean"]
    assert (clean.status, clean.warnings) == ("passed", [])
    assert sum(check.name.startswith("max_") and check.passed for check in clean.checks) == 6
    assert (clean.compile.recompiles, clean.compile.graph_breaks) == (0, 0)


def test_each_rank_leaves_a_dump_whose_phases_add_up(run):
    assert len(dumps(run, "clean")) == 2
    assert [rank.rank for rank in run["clean"].compile.ranks] == [0, 1]
    for rank in run["clean"].compile.ranks:
        [frame] = rank.frames
        assert frame.name == "forward" and {"dynamo", "aot_autograd", "guards"} <= set(frame.phases)
        assert sum(frame.phases.values()) == pytest.approx(rank.seconds, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "budget", "text"),
    [
        ("recompile", "max_recompiles", "2 recompiles after the first step"),
        ("graph_break", "max_graph_breaks", "1 graph break"),
        ("slow_compile", "max_compile_seconds", "forward took"),
        ("hungry", "max_peak_memory_mb", "MB on one rank"),
        ("chatty", "max_collectives_per_step", "3 collectives"),
        ("bulky", "max_artifact_mb", "2 MB of it is other"),
    ],
)
def test_a_budget_fails_its_test(run, name, budget, text):
    assert run[name].status == "failed"
    assert [check.name for check in run[name].checks if check.passed is False] == [budget]
    assert text in said(run[name]) and "over the budget" in run[name].reason


def test_peak_memory_on_the_cpu_is_what_the_rank_allocated(run):
    assert run["hungry"].peak_memory_mb == pytest.approx(400, rel=0.1)
    assert 0 < run["chatty"].peak_memory_mb < 100


def test_a_budget_with_no_measurement_fails_and_says_why(run):
    budgets = [check for check in run["eager"].checks if check.name.startswith("max_")]
    assert len(budgets) == 4 and run["eager"].status == "failed"
    assert all(check.passed is False and check.detail.startswith("could not be measured: ") for check in budgets)
    assert run["eager"].compile is None and not (run.out / "eager" / "compile_trace").exists()


def test_a_recompile_names_its_guard_and_step(run):
    recompiles = run["recompile"].compile.ranks[0].recompiles
    assert [(one.frame, one.step) for one in recompiles] == [("forward", 4), ("forward", 5)]
    assert "expected 4, actual 8" in recompiles[0].guard
    assert "recompiled at step 4 because" in said(run["recompile"])


def test_a_graph_break_names_its_line(run):
    lines = (PROGRAMS / "train.py").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "planted break" in text)
    [graph_break] = run["graph_break"].compile.ranks[0].graph_breaks
    assert graph_break.source.endswith(f"train.py:{line}") and "graph_break" in graph_break.reason
    assert graph_break.source in said(run["graph_break"])


def test_ranks_that_compiled_different_graphs_are_flagged(run):
    assert run["own_graph"].warnings == ["ranks compiled different graphs: rank 0 versus rank 1"]


def test_a_failed_compile_leaves_its_dump_and_tlparses_pages(run):
    assert run["broken"].status == "failed"
    errors = [frame.error for rank in run["broken"].compile.ranks for frame in rank.frames if frame.error]
    assert errors and "broken_backend" in errors[0]
    assert (run.out / "broken" / "compile_trace" / "tlparse" / "index.html").exists()
    assert not (run.out / "clean" / "compile_trace" / "tlparse").exists()


def test_the_real_tlparse_opens_a_passed_tests_dumps(run, tmp_path):
    command = [find_tlparse(), "--no-browser", "--overwrite", "-o", tmp_path / "pages"]
    subprocess.run([*command, "--strict", dumps(run, "clean")[0]], check=True, capture_output=True)
    assert "dynamo_output_graph" in (tmp_path / "pages" / "index.html").read_text()
    subprocess.run([*command, "--all-ranks-html", run.out / "clean" / "compile_trace"], check=True, capture_output=True)
    assert (tmp_path / "pages" / "rank_1" / "index.html").exists()


def test_compile_trace_gives_the_values_in_results_json(run):
    printed = titan_test("compile-trace", run.out / "recompile", "--json")
    assert json.loads(printed.stdout) == run["recompile"].compile.model_dump()
    assert "recompile of forward at step 4: " in titan_test("compile-trace", run.out / "recompile").stdout
    assert "graph break at " in titan_test("compile-trace", dumps(run, "graph_break")[0]).stdout


def test_the_traces_of_several_tests_are_never_added_up(run):
    refused = titan_test("compile-trace", run.out)
    assert refused.returncode == 2 and "name one" in refused.stderr


def test_a_straggler_is_named(run):
    profile = run["straggler"].profile
    assert profile.straggler == 1 and profile.straggler_delay_us > 250_000
    assert profile.pipeline_idle_share is None
    first, slow, last = profile.ranks
    assert min(first.waiting_us, last.waiting_us) > slow.waiting_us and slow.compute_us > 1_000_000
    assert "straggler: rank 1" in titan_test("profile", run.out / "straggler").stdout
    assert [path.suffix for path in (run.out / "straggler" / "profile_trace").iterdir()] == [".gz"] * 3


def test_gloos_all_to_all_counts_as_communication(run):
    profile = run["all_to_all"].profile
    assert [(op.name, op.calls) for op in profile.ops if op.name.startswith("gloo:")] == [("gloo:all_to_all", 6)]
    assert sum(rank.communication_us for rank in profile.ranks) > 0 and profile.pipeline_idle_share is None


def test_the_probes_time_is_apart_from_the_optimizer_and_makes_no_straggler(run):
    profile = run["slow_hook"].profile
    [optimizer] = [op for op in profile.ops if op.name == "Optimizer.step#SGD.step"]
    assert profile.straggler is None and optimizer.cpu_us < profile.probe_us / 2
    assert profile.ranks[1].probe_us >= 2_000_000 and "probe" in {span.kind for span in profile.ranks[1].timeline}
    assert "the probe took" in titan_test("profile", run.out / "slow_hook").stdout
