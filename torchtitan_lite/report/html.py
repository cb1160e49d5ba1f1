"""report.html: the data that its scripts draw."""

from dataclasses import asdict
from pathlib import Path, PurePath

from torchtitan_lite.core.text import duration, rank_list
from torchtitan_lite.report import words
from torchtitan_lite.report.artifacts import file_groups
from torchtitan_lite.report.logs import Log, read_logs
from torchtitan_lite.report.page import render_page, to_json
from torchtitan_lite.report.thinning import thinned
from torchtitan_lite.results.model import RunResult, TestResult

SCRIPTS = ("overview.js", "test.js", "training.js", "performance.js", "files.js", "report.js")


def render_html(result: RunResult, out: Path) -> str:
    data = {"run": to_json(_overview(result))}
    for index, (test, logs) in enumerate(zip(result.tests, read_logs(result.tests, out), strict=True)):
        data[f"test-{index}"] = _details(test, logs, out)
    failures = [
        {"name": test.name, "status": test.status, "cause": words.cause(test), "rerun": test.rerun}
        for test in words.failures(result)[:50]
    ]
    return render_page("report.html", SCRIPTS, data, title=words.tally(result.tests), failures=failures)


def _overview(result: RunResult) -> dict[str, object]:
    positions = {id(test): index for index, test in enumerate(result.tests)}
    return {
        "tally": list(words.tally_by_status(result.tests).items()) or [("skipped", "No tests")],
        "facts": _facts(result),
        "warnings": result.warnings,
        "tests": [_entry(test, positions[id(test)]) for test in words.worst_first(result.tests)],
        "references": [
            {"name": run.name, "started": run.started, "seconds": run.seconds, "bytes": run.artifact_bytes}
            for run in result.references
        ],
    }


def _facts(result: RunResult) -> list[str | None]:
    environment = result.environment
    return [
        duration(result.seconds),
        f"shard {result.shard.index} of {result.shard.count}" if result.shard else None,
        f"{result.device} ({environment.device_name})" if environment.device_name else result.device,
        environment.torch and f"torch {environment.torch}",
        environment.python and f"Python {environment.python}",
        environment.commit and f"commit {words.short_commit(environment.commit)}",
        result.started_at and words.moment(result.started_at),
    ]


def _entry(test: TestResult, index: int) -> dict[str, object]:
    source = ":".join(str(part) for part in (PurePath(test.suite_file or "").name, test.suite_line) if part)
    step = test.divergence and f"step {test.divergence.step}"
    return {
        "index": index,
        "name": test.name,
        "status": test.status,
        "description": test.description,
        "tags": test.tags,
        "features": test.features,
        "ngpu": test.ngpu,
        "started": test.started,
        "seconds": test.seconds,
        "cause": words.cause(test),
        "warning": test.warnings[0] if test.warnings else "",
        "source": source,
        "where": [step, rank_list(test.culprit_ranks) if test.culprit_ranks else None, source],
        "rerun": test.rerun,
        "checks": words.check_count(test),
        "error": words.largest_error(test),
        "compile": test.compile.seconds if test.compile else 0,
        "bytes": test.artifact_bytes,
    }


def _details(test: TestResult, logs: list[Log], out: Path) -> str:
    beside = {
        "logs": [asdict(log) for log in logs],
        "files": [asdict(group) for group in file_groups(test, out)],
        "step_count": len(test.steps),
    }
    return f'{{"test":{thinned(test).model_dump_json()},{to_json(beside)[1:]}'
