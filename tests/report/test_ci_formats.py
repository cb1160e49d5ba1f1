import json
import re
from pathlib import Path

import jsonschema
import pytest
import xmlschema
from junitparser import JUnitXml
from markdown_it import MarkdownIt

from tests.report.sample import (
    HOSTILE,
    every_kind,
    every_view,
    hostile,
    linted,
    replayed,
    trained,
    with_experts,
    write_output,
)
from torchtitan_lite.core.files import read_toml
from torchtitan_lite.core.text import one_line
from torchtitan_lite.report.files import write_reports
from torchtitan_lite.report.github import publish, render_summary
from torchtitan_lite.report.junit import render_junit
from torchtitan_lite.report.schemas import schema_files
from torchtitan_lite.results.model import RunResult, TestResult

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def junit_schema():
    return xmlschema.XMLSchema(Path(__file__).with_name("junit.xsd"))


def outcomes(result):
    (suite,) = JUnitXml.fromstring(render_junit(result).encode())
    return {case.name: [(part.tag, part.get("type")) for part in case._elem if part.get("type")] for case in suite}


@pytest.mark.parametrize("result", [every_view(), hostile(), RunResult()], ids=["every view", "hostile", "empty"])
def test_junit_is_valid(junit_schema, result):
    xml = render_junit(result)
    junit_schema.validate(xml)
    assert not junit_schema.is_valid(xml.replace(' errors="', ' mistakes="'))


def test_junit_tells_the_statuses_apart():
    assert outcomes(every_kind()) == {
        "plain": [],
        "pipeline": [],
        "compiles": [],
        "diverges": [("failure", "matches")],
        "hangs": [("error", "timeout")],
        "crashes": [("failure", "crash")],
        "flaky": [("flakyFailure", "failed")],
        "known": [("skipped", "xfailed")],
        "large": [("skipped", "skipped")],
        "cut": [("skipped", "interrupted")],
    }
    (suite,) = JUnitXml.fromstring(render_junit(every_kind()).encode())
    assert (suite.tests, suite.failures, suite.errors, suite.skipped) == (10, 2, 1, 3)


def test_junit_of_an_interrupted_run_is_not_green():
    result = RunResult(tests=[trained("done"), TestResult(name="cut", status="interrupted")])
    assert outcomes(result)["cut"] == [("error", "interrupted")]


def test_summary_puts_failures_first_with_their_commands():
    summary = render_summary(every_kind())
    assert summary.startswith("## titan-test: 2 failed, 1 timed out")
    assert summary.index("--test hangs") < summary.index("| diverges |") < summary.index("| plain |")


@pytest.mark.parametrize("render", [render_junit, render_summary])
def test_lints_marks_and_the_first_wrong_module_are_reported(render):
    tests = [
        linted(),
        replayed(),
        trained("t", cached=True, cuda_on_cpu=True),
        trained("u", device="cuda", fake_world=8),
    ]
    text = render(RunResult(tests=[*tests, with_experts()]))
    assert "validation loss 3.7500" in text and "expert loads 10% to 40%" in text
    assert "observed fsdp2, 2 shards, bfloat16, 4 backward passes a step" in text
    assert text.count("train on the same samples") == 1
    for part in (
        ": ranks 0 and 1 train on the same samples (step 2)",
        "titan-test explain",
        "the cache was slow",
        "layers.3.attention",
    ):
        assert part in text
    assert all(mark in text for mark in ("cached", "fake world", "cuda_on_cpu", "on cuda", "cpu and cuda"))


def test_summary_keeps_text_as_text():
    result = hostile()
    result.tests[0].rerun = "```\n# heading\n````"
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(render_summary(result))
    inline = [child for token in tokens for child in token.children or []]
    assert {child.type for child in inline} <= {"text", "strong_open", "strong_close"}
    assert not [token for token in tokens if token.type == "html_block" or token.tag == "h1"]
    assert one_line(HOSTILE) in [child.content for child in inline]
    assert [token.type for token in tokens].count("td_open") == 7


def test_summary_stays_within_githubs_size_limit():
    tests = [TestResult(name=f"t{n}", status="failed", reason="why " * 300) for n in range(3000)]
    summary = render_summary(RunResult(tests=tests))
    assert len(summary.encode()) < 2**20
    assert "More failures are in report.html" in summary


def test_github_gets_the_summary_and_an_annotation_on_each_failed_entry(tmp_path, monkeypatch, capsys):
    step_summary = tmp_path / "summary"
    step_summary.write_text("earlier step\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(step_summary))
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    result = every_kind()
    for test in result.tests:
        test.suite_file = str(tmp_path / "suites/suite.toml")
    publish(result)
    assert step_summary.read_text() == "earlier step\n\n" + render_summary(result)
    assert re.findall(r"^::(\w+) file=suites/suite.toml,line=12,title=(\w+)", capsys.readouterr().out, re.M) == [
        ("error", "diverges"),
        ("error", "crashes"),
        ("error", "hangs"),
        ("warning", "flaky"),
    ]


def test_an_annotation_cannot_forge_another(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "no such folder" / "summary"))
    publish(hostile())
    output = capsys.readouterr()
    (line,) = output.out.splitlines()
    properties, message = line.removeprefix("::error ").split("::", 1)
    assert [part.split("=")[0] for part in properties.split(",")] == ["file", "line", "title"]
    assert "50%25" in message and "\x1b" not in line and "##[" not in line
    assert "cannot write" in output.err


def test_nothing_is_published_outside_github(monkeypatch, capsys):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    publish(every_kind())
    assert capsys.readouterr().out == ""


def test_a_report_that_cannot_be_written_leaves_the_others(tmp_path):
    (tmp_path / "junit.xml").mkdir()
    (warning,) = write_reports(every_kind(), tmp_path)
    assert "junit.xml was not written" in warning
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_file()) == ["report.html", "summary.md"]


@pytest.mark.parametrize("name", ["results.schema.json", "suite.schema.json"])
def test_published_schemas_are_current(name):
    published = json.loads((ROOT / "schemas" / name).read_text())
    assert published == json.loads(schema_files()[name]), "run: python -m torchtitan_lite.report.schemas schemas"


def test_schemas_accept_good_files_and_reject_bad_ones(tmp_path):
    files = {
        "results.schema.json": json.loads((write_output(every_kind(), tmp_path) / "results.json").read_text()),
        "suite.schema.json": read_toml(ROOT / "examples/demo/suite.toml"),
    }
    for name, content in files.items():
        validator = jsonschema.Draft202012Validator(json.loads(schema_files()[name]))
        validator.validate(content)
        content.get("tests", content.get("test"))[0]["ngpu"] = "two"
        assert not validator.is_valid(content)
