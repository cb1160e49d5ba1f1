"""report.html: one file that holds its styles, scripts and data, and loads nothing else."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path, PurePath

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from torchtitan_lite.core.text import duration, printable, rank_list
from torchtitan_lite.report import wording
from torchtitan_lite.report.artifacts import Log, file_groups, read_logs
from torchtitan_lite.results.model import Comparison, RunResult, Step, TestResult

ASSETS = Path(__file__).with_name("assets")
SHARED_SCRIPTS = ("uplot/uPlot.iife.min.js", "dom.js", "charts.js")
MAX_STEPS = 400
MAX_OPERATORS = 100
SCRIPTS = ("overview.js", "test.js", "training.js", "performance.js", "files.js", "report.js")


def render_html(result: RunResult, out: Path) -> str:
    data = {"run": to_json(_overview(result))}
    for index, (test, logs) in enumerate(zip(result.tests, read_logs(result.tests, out), strict=True)):
        data[f"test-{index}"] = _details(test, logs, out)
    failures = [
        {"name": test.name, "status": test.status, "cause": wording.cause(test), "rerun": test.rerun}
        for test in wording.failures(result)[:50]
    ]
    return render_page("report.html", SCRIPTS, data, title=wording.tally(result.tests), failures=failures)


def _overview(result: RunResult) -> dict[str, object]:
    positions = {id(test): index for index, test in enumerate(result.tests)}
    return {
        "tally": list(wording.tally_by_status(result.tests).items()) or [("skipped", "No tests")],
        "facts": _facts(result),
        "warnings": result.warnings,
        "tests": [_entry(test, positions[id(test)]) for test in wording.worst_first(result.tests)],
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
        environment.commit and f"commit {wording.short_commit(environment.commit)}",
        result.started_at and wording.timestamp(result.started_at),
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
        "cause": wording.cause(test),
        "warning": test.warnings[0] if test.warnings else "",
        "source": source,
        "where": [step, rank_list(test.culprit_ranks) if test.culprit_ranks else None, source],
        "rerun": test.rerun,
        "checks": wording.check_count(test),
        "error": wording.largest_error(test),
        "compile": test.compile.seconds if test.compile else 0,
        "bytes": test.artifact_bytes,
    }


def _details(test: TestResult, logs: list[Log], out: Path) -> str:
    extra = {
        "logs": [asdict(log) for log in logs],
        "files": [asdict(group) for group in file_groups(test, out)],
        "step_count": len(test.steps),
    }
    return f'{{"test":{downsample(test).model_dump_json()},{to_json(extra)[1:]}'


def downsample(test: TestResult) -> TestResult:
    """A copy with only as many steps and operators as the page can draw."""
    changes: dict[str, object] = {}
    if len(test.steps) > MAX_STEPS:
        kept = _steps_to_keep(test)
        changes["steps"] = [test.steps[index] for index in kept]
        numbers = {test.steps[index].step for index in kept}
        changes["comparisons"] = [_at_steps(comparison, kept, numbers) for comparison in test.comparisons]
    if test.profile:
        ops = sorted(test.profile.ops, key=lambda op: (op.self_device_us, op.self_cpu_us), reverse=True)
        changes["profile"] = test.profile.model_copy(update={"ops": ops[:MAX_OPERATORS]})
    return test.model_copy(update=changes)


def evenly_spaced(steps: Sequence[Step]) -> list[int]:
    """The indices of evenly spaced steps, with the first and the last."""
    return sorted({*range(0, len(steps), len(steps) // MAX_STEPS + 1), len(steps) - 1}) if steps else []


def _steps_to_keep(test: TestResult) -> list[int]:
    """Evenly spaced steps, plus each quantity's first step over tolerance and its worst step."""
    kept = set(evenly_spaced(test.steps))
    if test.divergence:
        kept.update(index for index, step in enumerate(test.steps) if abs(step.step - test.divergence.step) <= 1)
    for comparison in test.comparisons:
        for series in comparison.series:
            errors = [error or 0.0 for error in series.errors[: len(test.steps)]] or [0.0]
            kept.add(errors.index(max(errors)))
            kept.add(next((index for index, error in enumerate(errors) if error > series.tolerance), 0))
    return sorted(kept)


def _at_steps(comparison: Comparison, kept: list[int], numbers: set[int]) -> Comparison:
    series = [
        one.model_copy(update={"errors": [one.errors[index] for index in kept if index < len(one.errors)]})
        for one in comparison.series
    ]
    steps = [step for step in comparison.steps if step.step in numbers]
    return comparison.model_copy(update={"steps": steps, "series": series})


def to_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False)


def render_page(template: str, scripts: Sequence[str], data: Mapping[str, str], **context: object) -> str:
    """`data` maps element ids to JSON, which the page's scripts parse on demand."""
    style = _joined([ASSETS / "uplot/uPlot.min.css", ASSETS / "page.css"])
    script = _joined([ASSETS / name for name in (*SHARED_SCRIPTS, *scripts)])
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    templates = Environment(
        loader=FileSystemLoader(ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return templates.get_template(template).render(
        policy=Markup(policy),
        style=Markup(style),
        script=Markup(script),
        # Escaping `<` keeps the JSON from closing its script element.
        data={name: Markup(text.replace("<", "\\u003c")) for name, text in data.items()},
        **context,
    )


def _joined(files: Sequence[Path]) -> str:
    return "\n".join(file.read_text(encoding="utf-8") for file in files)


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
