"""One compile cache for all ranks, runs and runners."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.evidence.traces.suites import cache_counts, dumps, entry, suite
from tests.helpers import run_suite
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.evidence.traces.files import find_tlparse
from torchtitan_lite.launch.compile_cache import CompileCache, missing_compiler

VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
KERNEL = entry("kernel", "backend=inductor kernel", "ngpu = 2")
GRAPHS = 2  # Forward and backward.


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def first_runs(cache, tmp_path_factory):
    """Two runners at once, on an empty cache."""
    folders = [tmp_path_factory.mktemp("runner") for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        return list(
            pool.map(
                lambda folder: run_suite(folder, suite(KERNEL), "--compile-cache", cache, own_process=True), folders
            )
        )


@pytest.fixture(scope="module")
def second_run(first_runs, cache, tmp_path_factory):
    cold = entry("cold", "backend=inductor kernel", "cold_compile_cache = true")
    return run_suite(tmp_path_factory.mktemp("again"), suite(KERNEL, cold), "--compile-cache", cache, own_process=True)


def losses(run):
    assert run["kernel"].status == "passed", run["kernel"].reason
    return [step.loss for step in run["kernel"].steps]


def test_four_ranks_of_two_runners_compile_each_graph_once(first_runs):
    assert losses(first_runs[0]) == losses(first_runs[1])
    assert sum(cache_counts(run["kernel"])[1] for run in first_runs) == GRAPHS


def test_a_later_run_hits_and_a_cold_test_does_not(first_runs, second_run):
    assert losses(second_run) == losses(first_runs[0])
    assert cache_counts(second_run["kernel"]) == (2 * GRAPHS, 0)
    assert cache_counts(second_run["cold"]) == (0, GRAPHS)


def test_a_tensor_parallel_graph_hits_and_one_that_always_misses_is_warned_of(first_runs, cache, tmp_path):
    split = entry("split", "backend=inductor tensor_parallel all_reduces=0", "ngpu = 2")
    text = suite(split, entry("other_key", "backend=inductor other_key"))
    first, second = (run_suite(tmp_path, text, "--compile-cache", cache, own_process=True) for _ in range(2))
    assert cache_counts(first["split"])[1] and first.result.warnings == []
    assert second["split"].status == "passed" and cache_counts(second["split"])[1] == 0
    [warning] = second.result.warnings
    assert warning.startswith("other_key missed the compile cache for forward (") and "its key varies" in warning


def test_every_ranks_dump_has_the_generated_code_after_a_miss_and_after_a_hit(first_runs, second_run, tmp_path):
    found = [dump for run in (*first_runs, second_run) for dump in dumps(run, "kernel")]
    assert len(found) == 6
    for dump in found:
        command = [find_tlparse(), dump, "--strict", "--no-browser", "--overwrite", "-o", tmp_path / "pages"]
        subprocess.run(command, check=True, capture_output=True)
        pages = list((tmp_path / "pages").rglob("inductor_output_code*"))
        assert len(pages) >= GRAPHS and all("cpp_fused" in page.read_text() for page in pages)


def test_damaged_entries_are_built_again(second_run, cache, tmp_path):
    files = [path for path in cache.rglob("*") if path.is_file() and path.suffix != ".crc32"]
    assert {".so", ".cpp", ".py"} <= {path.suffix for path in files}
    for path in files:
        os.truncate(path, path.stat().st_size // 2)
    assert losses(run_suite(tmp_path, suite(KERNEL), "--compile-cache", cache, own_process=True)) == losses(second_run)


def test_with_the_cache_off_jobs_share_no_compiled_code(tmp_path):
    text = suite(entry("twice", "backend=inductor", runs=2))
    run = run_suite(tmp_path, text, "--no-compile-cache", env={"XDG_CACHE_HOME": str(tmp_path / "home")})
    assert run["twice"].status == "passed" and cache_counts(run["twice"]) == (0, 2 * GRAPHS)
    assert not (tmp_path / "home" / "torchtitan-lite").exists()


def fill(folder, *names):
    """Entries of 1 MB, the first one used longest ago."""
    (folder / "ab").mkdir(exist_ok=True)
    for age, name in enumerate(names):
        for suffix in (".cpp", ".so"):
            (path := folder / "ab" / f"{name}{suffix}").write_bytes(bytes(500_000))
            os.utime(path, (age, age))


def entries(folder):
    return sorted(path.name for path in folder.glob("ab/*"))


def test_the_last_runner_to_exit_removes_the_oldest_entries(tmp_path):
    with CompileCache(tmp_path, limit_mb=1.6):
        with CompileCache(tmp_path, limit_mb=1.6):
            fill(tmp_path, "old", "middle", "new")
        assert len(entries(tmp_path)) == 6
    assert entries(tmp_path) == ["new.cpp", "new.so"]


def test_a_folder_that_held_other_files_is_never_pruned(tmp_path):
    fill(tmp_path, "theirs")
    with CompileCache(tmp_path, limit_mb=0.1):
        pass
    assert len(entries(tmp_path)) == 2


def test_the_users_own_cache_is_used_and_never_pruned(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(tmp_path))
    with CompileCache(limit_mb=0.1) as cache:
        assert cache.env[VARIABLE] == str(tmp_path)
        fill(tmp_path, "theirs")
    assert len(entries(tmp_path)) == 2


def test_a_cold_jobs_folder_is_deleted_after_the_job(tmp_path):
    with CompileCache(tmp_path) as cache, cache.for_job(cold=True) as env:
        folder = Path(env[VARIABLE])
        assert folder.is_dir() and not folder.is_relative_to(tmp_path)
    assert not folder.exists()


def test_a_chosen_folder_that_cannot_work_is_refused_and_the_default_one_replaced(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="spaces"), CompileCache(tmp_path / "a b"):
        pass
    (tmp_path / "file").touch()
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with CompileCache() as cache:
        assert cache.folder.is_dir() and "lasts only for this run" in cache.warnings[0]


def test_a_missing_compiler_is_named(monkeypatch):
    assert missing_compiler() is None
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "'no-such-compiler'" in missing_compiler()
