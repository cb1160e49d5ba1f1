"""report.html: one file that holds its styles, scripts and data, and loads nothing else."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Any, get_args

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from torchtitan_lite.core.text import duration, printable, rank_list
from torchtitan_lite.report import findings, wording
from torchtitan_lite.report.artifacts import Log, file_groups, read_logs
from torchtitan_lite.report.explanations import explanation
from torchtitan_lite.results.earlier_failures import EarlierFailure, load_earlier_failures
from torchtitan_lite.results.model import PROBLEMS, Comparison, ErrorSeries, Finding, RunResult, Stage, Step, TestResult

ASSETS = Path(__file__).with_name("assets")
SHARED_SCRIPTS = ("uplot/uPlot.iife.min.js", "dom.js", "address.js", "charts.js")
MAX_STEPS = 400
MAX_SPARSE_STEPS = 40
MAX_OPERATORS = 100
MAX_FAILURES_WITHOUT_SCRIPTS = 50
SCRIPTS = ("overview.js", "test.js", "training.js", "performance.js", "files.js", "report.js")
# Fields that the page reads from the overview's entry, or not at all. Leaving them out keeps a large run's page small.
_IN_ENTRY = {
    *("name", "status", "description", "tags", "features", "ngpu", "started", "seconds", "warnings", "artifact_bytes"),
    *("suite_file", "suite_line", "folder", "cached", "device", "cuda_on_cpu", "observed", "findings", "lints"),
}

Entry = dict[str, Any]
"""What the overview shows of one test."""


def render_html(result: RunResult, out: Path) -> str:
    earlier = load_earlier_failures(out, result)
    tests = [*result.tests, *(failure.test for failure in earlier)]
    # The page looks up a test's details by its index in `tests`.
    entries = [_entry(test, index, result.device) for index, test in enumerate(result.tests)]
    earlier_entries = [
        _entry(failure.test, index, failure.device) | {"earlier": _earlier_run(failure)}
        for index, failure in enumerate(earlier, len(entries))
    ]
    data = {"run": to_json(_overview(result, entries, earlier_entries, tests[len(entries) :]))}
    for index, (test, logs) in enumerate(zip(tests, read_logs(tests, out), strict=True)):
        data[f"test-{index}"] = _details(test, logs, out)
    failures = [entry for entry in (*entries, *earlier_entries) if entry["status"] in PROBLEMS]
    title = wording.tally(result.tests)
    shown, unchecked = failures[:MAX_FAILURES_WITHOUT_SCRIPTS], wording.unchecked_count(result.tests)
    return render_page("report.html", SCRIPTS, data, title=title, failures=shown, unchecked=unchecked)


def _earlier_run(failure: EarlierFailure) -> str:
    return "from an earlier run" + (f", {wording.timestamp(failure.started_at)}" if failure.started_at else "")


def _explanations(tests: Sequence[TestResult]) -> dict[str, str]:
    names = {lint.id for test in tests for lint in test.lints}
    names |= {check.name for test in tests for check in test.checks if not check.passed}
    return {name: text for name in sorted(names) if (text := explanation(name))}


def _overview(
    result: RunResult, entries: list[Entry], earlier: list[Entry], earlier_tests: Sequence[TestResult]
) -> dict[str, object]:
    order = list(wording.STATUS_TEXT)
    return {
        "tally": list(wording.tally_by_status(result.tests).items()) or [("skipped", "No tests")],
        "notes": [wording.lint_count(result.tests), wording.unchecked_count(result.tests)],
        "facts": _facts(result),
        "warnings": result.warnings,
        "tests": [
            {key: value for key, value in entry.items() if value not in ("", None)}
            for entry in sorted(entries, key=lambda entry: order.index(entry["status"]))
        ],
        "status_text": wording.STATUS_TEXT,
        "earlier": earlier,
        "references": [
            {"name": run.name, "started": run.started, "seconds": run.seconds, "bytes": run.artifact_bytes}
            for run in result.references
        ],
        "explanations": _explanations([*result.tests, *earlier_tests]),
        "stages": get_args(Stage),
        "estimated": wording.ESTIMATED_QUANTITIES,
    }


def _facts(result: RunResult) -> list[str | None]:
    environment = result.environment
    devices, cached = wording.devices(result), sum(test.cached for test in result.tests)
    return [
        duration(result.seconds),
        wording.change_tally(result) or None,
        "a fake world that trained nothing" if result.is_fake_world else None,
        f"{cached:,} cached" if cached else None,
        f"shard {result.shard.index} of {result.shard.count}" if result.shard else None,
        f"{devices} ({environment.device_name})" if environment.device_name else devices,
        environment.torch and f"torch {environment.torch}",
        environment.python and f"Python {environment.python}",
        environment.commit and f"commit {wording.short_commit(environment.commit)}",
        result.started_at and wording.timestamp(result.started_at),
    ]


def _entry(test: TestResult, index: int, run_device: str) -> Entry:
    source = ":".join(str(part) for part in (PurePath(test.suite_file or "").name, test.suite_line) if part)
    step = test.divergence and f"step {test.divergence.step}"
    module = test.divergence and test.divergence.module and f"module {test.divergence.module}"
    place = test.findings[0].place if test.findings and test.status in PROBLEMS else None
    max_error = wording.max_error(test)
    return {
        "index": index,
        "name": test.name,
        "status": test.status,
        "description": test.description,
        "tags": test.tags,
        "features": test.features,
        "ngpu": test.ngpu,
        "device": test.device or run_device,
        "marks": wording.marks(test, run_device),
        "earlier": "",
        "started": None if test.cached else test.started,
        "seconds": test.seconds,
        "cause": wording.cause(test),
        "fix": test.findings[0].fix if test.findings and test.status in PROBLEMS else None,
        "warnings": wording.other_warnings(test),
        "lints": list(dict.fromkeys(lint.id for lint in test.lints)),
        "observed": wording.observed(test),
        "source": source,
        "where": [
            step,
            module,
            rank_list(test.culprit_ranks) if test.culprit_ranks else None,
            f"{place.file}:{place.line}" if place else source,
        ],
        "rerun": test.rerun,
        "checks": wording.check_count(test, with_unchecked=False),
        "unchecked": [check.name for check in test.unchecked],
        "accept": wording.how_to_accept(test),
        "error": max_error and max_error._asdict(),
        "compile": test.compile.seconds if test.compile else 0,
        "bytes": test.artifact_bytes,
    }


def _details(test: TestResult, logs: list[Log], out: Path) -> str:
    extra: dict[str, object] = {
        "logs": [asdict(log) for log in logs],
        "files": [asdict(group) for group in file_groups(test, out)],
        "step_count": len(test.steps),
    }
    if test.findings:
        extra["findings"] = [_laid_out(one) for one in findings.problems_of(test)]
    if test.lints:
        extra["lints"] = [_laid_out(one) for one in findings.lints_of(test)]
    return f'{{"test":{downsample(test).model_dump_json(exclude=_IN_ENTRY)},{to_json(extra)[1:]}'


def _laid_out(finding: Finding) -> dict[str, object]:
    """The page holds the explanations, so it needs no command for them."""
    fields = [field for field in findings.fields(finding) if field[0] != "more"]
    return {"what": finding.what, "name": finding.lint or finding.check, "check": finding.check, "fields": fields}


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
    """Evenly spaced steps, the peaks, both ends of each job, and the notable steps of each error series."""
    kept = set(evenly_spaced(test.steps))
    for values in ([step.loss or 0.0 for step in test.steps], [step.grad_norm or 0.0 for step in test.steps]):
        kept.add(max(range(len(values)), key=values.__getitem__))
    for index, (before, step) in enumerate(pairwise(test.steps), 1):
        if before.job != step.job:
            kept |= {index - 1, index}
    for name in {name for step in test.steps for name in step.metrics}:
        # Evenly spaced steps could miss a metric that is logged now and then, such as the validation loss.
        logged = [index for index, step in enumerate(test.steps) if name in step.metrics]
        if len(logged) < len(test.steps):
            kept.update(logged[:: -(len(logged) // MAX_SPARSE_STEPS + 1)])
    marked = [lint.step for lint in test.lints] + ([test.divergence.step] if test.divergence else [])
    near_marked = {step + offset for step in marked if step is not None for offset in (-1, 0, 1)}
    kept.update(index for index, step in enumerate(test.steps) if step.step in near_marked)
    for comparison in test.comparisons:
        for series in comparison.series:
            kept.update(_notable_steps(series, len(test.steps)))
    return sorted(kept)


def _notable_steps(series: ErrorSeries, step_count: int) -> list[int]:
    """The worst step and the first over its tolerance; or every measured step, if there are few."""
    errors = {index: error for index, error in enumerate(series.errors[:step_count]) if error is not None}
    if len(errors) <= MAX_SPARSE_STEPS:
        return list(errors)
    tolerances = dict(enumerate(series.tolerances))
    over = [index for index, error in errors.items() if error > tolerances.get(index, series.tolerance)]
    return [max(errors, key=errors.__getitem__), *over[:1]]


def _at_steps(comparison: Comparison, kept: list[int], numbers: set[int]) -> Comparison:
    def pick(values: Sequence[float | None]) -> list[float | None]:
        return [values[index] for index in kept if index < len(values)]

    series = [
        one.model_copy(update={"errors": pick(one.errors), "tolerances": pick(one.tolerances)})
        for one in comparison.series
    ]
    steps, own = ([step for step in side if step.step in numbers] for side in (comparison.steps, comparison.own_steps))
    return comparison.model_copy(update={"steps": steps, "own_steps": own, "series": series})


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
