import json
import shutil
from pathlib import Path

import jsonschema
import pytest

from tests.report.sample import every_kind, trained, write_output
from torchtitan_lite.cli.main import main
from torchtitan_lite.report.schemas import schema_files
from torchtitan_lite.results.model import RunResult, Shard, TestResult
from torchtitan_lite.results.storage import load_results, save_results

REPORTS = ("junit.xml", "summary.md", "report.html")


def report(*arguments):
    return main(["report", *map(str, arguments)])


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name[0] != "."}


def change(out, **fields):
    save_results(load_results(out).model_copy(update=fields), out)


@pytest.fixture
def shards(tmp_path):
    outs = []
    for index in (1, 2, 3):
        result = every_kind()
        for line, test in enumerate(result.tests, 1):
            test.suite_file, test.suite_line = f"/machine{index}/suite.toml", line
        result.tests = result.tests[index - 1 :: 3]
        result.shard, result.seconds = Shard(index=index, count=3, selection="same"), 10.0 * index
        outs.append(write_output(result, tmp_path / f"shard{index}", f"from shard {index}\n"))
    return outs


def test_results_of_the_first_release_still_open(tmp_path):
    # Never regenerate this file: it stands for what users have stored.
    stored = Path(__file__).with_name("results_schema1.json")
    shutil.copy(stored, tmp_path / "results.json")
    assert report(tmp_path) == main(["compare", str(stored), str(tmp_path)]) == 0
    assert all("2.00 times the reference" in (tmp_path / name).read_text() for name in REPORTS)
    written = json.loads(stored.read_text())
    assert load_results(tmp_path).model_dump(by_alias=True, exclude_unset=True) == written
    jsonschema.validate(written, json.loads(schema_files()["results.schema.json"]))


def test_a_later_release_may_add_keys_but_not_change_the_schema(tmp_path, capsys):
    test = {"name": "t", "status": "passed", "added": 1}
    for schema, code in [(1, 0), (2, 2)]:
        (tmp_path / "results.json").write_text(json.dumps({"schema": schema, "tests": [test], "added": 1}))
        assert report(tmp_path) == code
    assert "upgrade torchtitan-lite" in capsys.readouterr().err


def test_shards_merge_into_one_run(shards, tmp_path):
    into = tmp_path / "merged"
    assert report(*reversed(shards), "--into", into) == 1
    merged = load_results(into)
    assert [(t.name, t.status) for t in merged.tests] == [(t.name, t.status) for t in every_kind().tests]
    assert (merged.shard, merged.seconds, merged.warnings) == (None, 30.0, [])
    assert all((into / name).is_file() for name in REPORTS)
    for test in merged.tests[:8]:
        reference_log = into / test.comparisons[0].folder / "logs/run1/rank0.log"
        assert reference_log.read_text() == (into / test.jobs[0].logs[0]).read_text()
    assert len({reference.folder for reference in merged.references}) == 3


@pytest.mark.parametrize(("status", "code"), [("passed", 0), ("flaky", 0), ("interrupted", 1), ("skipped", 2)])
def test_a_merge_exit_code_follows_the_statuses(shards, tmp_path, status, code):
    for out in shards:
        change(out, tests=[TestResult(name="only", status=status)] if out == shards[0] else [])
    assert report(*shards, "--into", tmp_path / "merged") == code


@pytest.mark.parametrize(
    ("picked", "third", "message"),
    [
        ([0, 2], {}, "shard 2/3 is missing"),
        ([1], {}, "shards 1/3, 3/3 are missing"),
        ([0, 1, 2, 1], {}, "shard 2/3 is repeated"),
        ([0, 1, 2], {"shard": Shard(index=3, count=3, selection="other")}, "shard3 are shards of different suites"),
        ([0, 1, 2], {"shard": Shard(index=3, count=4, selection="same")}, "shard3 is shard 3/4"),
        ([0, 1, 2], {"shard": None}, "not run with --shard"),
        ([0, 1, 2], {"tests": [trained("plain")]}, "'plain' is in more than one shard"),
    ],
)
def test_a_wrong_set_of_shards_is_named_and_nothing_is_written(shards, tmp_path, capsys, picked, third, message):
    change(shards[2], **third)
    assert report(*(shards[index] for index in picked), "--into", tmp_path / "merged") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "merged").exists()


def test_shards_that_ran_differently_or_lost_a_folder_merge_with_a_warning(shards, tmp_path):
    change(shards[1], device="cuda")
    (shards[0] / "plain").rename(tmp_path / "elsewhere")
    report(*shards, "--into", tmp_path / "merged")
    device, folder = load_results(tmp_path / "merged").warnings
    assert "shard 1 cpu, shard 2 cuda" in device and "shard1/plain" in folder


def test_merging_again_replaces_our_files_and_keeps_the_rest(shards, tmp_path):
    into = tmp_path / "merged"
    report(*shards, "--into", into)
    (into / "plain/notes.txt").write_text("mine")
    (shards[0] / "plain/logs/run1/rank1.log").unlink()
    assert report(*shards, "--into", into) == 1
    assert {path.name for path in snapshot(into / "plain")} == {"notes.txt", "rank0.log", "ownership.json"}

    (shards[0] / "plain/notes.txt").write_text("theirs")
    assert report(*shards, "--into", into) == 2
    assert (into / "plain/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("foreign", ["summary.md", "hangs/notes.txt", "hangs"])
def test_a_merge_overwrites_nothing_that_is_not_ours(shards, tmp_path, capsys, foreign):
    file = tmp_path / "merged" / foreign
    file.parent.mkdir(parents=True)
    file.write_text("mine")
    before = snapshot(tmp_path)
    assert report(*shards, "--into", tmp_path / "merged") == 2
    assert "was not written by titan-test" in capsys.readouterr().err
    assert snapshot(tmp_path) == before


def test_a_merge_changes_neither_its_shards_nor_anything_outside_its_folder(shards, tmp_path):
    change(shards[0], tests=[trained("escapes", folder="../shard2/hangs")])
    before = snapshot(tmp_path)
    assert report(*shards, "--into", shards[0]) == report(*shards) == 2
    assert report(*shards, "--into", tmp_path / "merged") == 1
    assert {path: data for path, data in snapshot(tmp_path).items() if "merged" not in path.parts} == before


def test_a_folder_without_good_results_is_refused(tmp_path, capsys):
    assert report(tmp_path / "nowhere") == report(tmp_path) == 2
    results = write_output(RunResult(), tmp_path) / "results.json"
    results.write_text(results.read_text()[:20])
    assert report(tmp_path) == 2
    nowhere, empty, cut = capsys.readouterr().err.splitlines()
    assert "no such folder" in nowhere and "cannot read it" in empty and "not valid JSON" in cut
