"""Waits for a real Redis."""

import gzip
from contextlib import ExitStack

import pytest

from tests.evidence.traces.redis_servers import PASSWORD, frozen_server, redis_server, slow_server, stopped_server, url
from tests.evidence.traces.suites import entry, suite
from tests.helpers import run_suite, said
from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.records import CacheCallRecord, CacheCountersRecord
from torchtitan_lite.evidence.records import RankRecords, read_job_records
from torchtitan_lite.evidence.traces.cache_waits import summarize_cache_waits

DELAY = 0.4


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("redis")

    def test(name, address, budget, runs=1):
        lines = f'remote_cache = "{address}"', f"expect = {{ max_cache_wait_seconds = {budget} }}"
        return entry(name, "backend=inductor", *lines, runs=runs)

    with ExitStack() as servers:
        start = servers.enter_context
        text = suite(
            test("healthy", url(start(redis_server(folder))[1]), 600, runs=2),
            test("slow", url(start(slow_server(folder, DELAY))), DELAY / 2),
            test("stopped", url(start(stopped_server(folder))), 600),
            test("frozen", url(start(frozen_server(folder))) + "?socket_timeout=0.5", 600),
        )
        return run_suite(folder, text, "--verbose", "--compile-cache", folder / "cache", own_process=True)


def gets(waits):
    return {wait.cache: wait for wait in waits if wait.operation == "get"}


def test_a_miss_and_then_a_hit(run):
    assert (run["healthy"].status, run["healthy"].warnings) == ("passed", [])
    first, second = (summarize_cache_waits([read_job_records(JobFolders(run.out / "healthy", n))])[0] for n in (1, 2))
    assert set(gets(first)) == {"RemoteAOTAutogradCache", "RemoteFxGraphCache"}
    assert all(wait.misses == wait.count for wait in gets(first).values())
    assert {wait.cache for wait in first if wait.operation == "put"} == set(gets(first))
    assert second and all(wait.operation == "get" and wait.hits == wait.count for wait in second)
    assert sum(wait.count for wait in run["healthy"].cache_waits) == sum(wait.count for wait in first + second)


def test_a_slow_cache_is_named(run):
    assert run["slow"].status == "failed"
    assert "waited" in run["slow"].reason and "the longest" in said(run["slow"])
    for wait in gets(run["slow"].cache_waits).values():
        assert wait.seconds >= DELAY * wait.count and DELAY <= wait.longest_seconds <= wait.seconds


def test_waits_agree_with_torchs_own_counters(run):
    records = read_job_records(JobFolders(run.out / "slow"))
    [record] = records[0].all(CacheCountersRecord)
    theirs, ours = record.counters["get"], gets(run["slow"].cache_waits).values()
    assert theirs["total_calls"] == sum(wait.count for wait in ours) > 0
    assert theirs["total_time_us"] / 1e6 == pytest.approx(sum(wait.seconds for wait in ours), rel=0.2)
    assert summarize_cache_waits([records])[1] == []

    theirs["total_calls"] += 1
    assert "torch counted" in summarize_cache_waits([records])[1][0]


@pytest.mark.parametrize(("name", "error"), [("stopped", "ConnectionError"), ("frozen", "TimeoutError")])
def test_a_dead_cache_is_reported(run, name, error):
    test = run[name]
    # torch goes on after a refused connection, but lets a timeout end the job.
    assert (test.status, test.jobs[0].exit_codes) == ("failed", [int(name == "frozen")])
    assert ("Timeout" in test.reason) == (name == "frozen"), test.reason
    assert test.cache_waits and all(wait.errors == wait.count for wait in test.cache_waits)
    assert any("the remote cache is dead" in warning and error in warning for warning in test.warnings)


def test_a_cache_that_never_answered_is_within_no_budget(run):
    assert run["stopped"].reason == "could not be measured: the remote cache never answered"


def test_a_rank_that_ended_while_it_waited_counts_as_an_error():
    records = RankRecords([CacheCallRecord("RemoteFxGraphCache", "get")])
    [wait], warnings = summarize_cache_waits([{3: records}])
    assert (wait.rank, wait.errors) == (3, 1) and "rank 3 ended while it waited" in warnings[1]


def test_the_password_reaches_no_output_and_no_cache_entry(run):
    assert PASSWORD not in run.process.stdout + run.process.stderr
    files = [path for folder in (run.out, run.out.parent / "cache") for path in folder.rglob("*") if path.is_file()]
    contents = {
        path: gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in files
    }
    assert [path for path, content in contents.items() if PASSWORD.encode() in content] == []
    assert any(b"redis://:***@" in content for content in contents.values())
