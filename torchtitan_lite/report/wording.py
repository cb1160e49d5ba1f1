"""Text that all reports share."""

import json
import math
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torchtitan_lite.core.text import duration, name_list, one_line, plural, share, size
from torchtitan_lite.launch.command import SIMULATED_NOTE
from torchtitan_lite.report.claims import CLAIMS
from torchtitan_lite.results.model import FAILURES, PROBLEMS, ChangeVerdict, RunResult, Status, TestResult

# Worst first, the order in which reports list tests.
STATUS_TEXT: dict[Status, str] = {
    "failed": "failed",
    "timeout": "timed out",
    "inconclusive": "inconclusive",
    "interrupted": "interrupted",
    "flaky": "flaky",
    "passed": "passed",
    "xfailed": "failed as expected",
    "skipped": "skipped",
}
# Worst first.
CHANGE_TEXT: dict[ChangeVerdict, str] = {
    "changed": "changed",
    "not_repeatable": "not repeatable",
    "not_checked": "not compared",
    "accepted": "changed, accepted",
    "new": "new",
    "rounding": "equal up to rounding",
    "same": "the same",
}
MAX_ERROR = "worst difference from a reference"
# The errors of these quantities are computed from fingerprints, not from whole tensors.
ESTIMATED_QUANTITIES = ("starting_weights", "gradient", "weights", "update", "buffers")


class MaxError(NamedTuple):
    error: float
    quantity: str
    step: int
    tolerance: float


def cause(test: TestResult) -> str:
    """Why the test has its status; empty for a plain pass."""
    if test.reason:
        return test.reason
    if test.status == "flaky":
        first = test.attempts[0].reason if test.attempts else None
        return f"passed on attempt {max(len(test.attempts), 1) + 1}" + (f", after: {first}" if first else "")
    if test.diagnosis:
        return test.diagnosis.summary
    failed = [f"{check.name}: {check.detail}" for check in test.checks if check.passed is False]
    return failed[0] if failed else "no cause was recorded" if test.status in FAILURES else ""


def how_to_accept(test: TestResult) -> str:
    """For an inconclusive or a changed test, the suite key or the flag that would let it pass."""
    if [check.name for check in test.checks if check.passed is False] == ["unchanged"]:
        return f"if the change is meant, add --accept {shlex.quote(test.name)}"
    names = dict.fromkeys(check.name for check in test.unchecked if check.required)
    if test.status != "inconclusive" or not names:
        return ""
    return f"to pass without this evidence, set allow_unchecked = {json.dumps(list(names))}"


def change_detail(test: TestResult) -> str:
    return next((check.why_not_checked for check in test.checks if check.name == "unchanged"), "")


def change_tally(result: RunResult) -> str:
    """Such as "against main (1a2b3c4): 1 changed, 5 the same"; empty for a run without `--against`."""
    counts = Counter(
        test.change.verdict if test.change else "not_checked" for test in result.tests if test.status != "skipped"
    )
    parts = [
        f"{counts[verdict]:,} {text.replace('changed, ', '')}"
        for verdict, text in CHANGE_TEXT.items()
        if counts[verdict]
    ]
    return f"against {result.against.label}: {', '.join(parts)}" if result.against and parts else ""


def diff_lines(test: TestResult, most_hunks: int = 3) -> list[str]:
    """The changed lines that ran, as in a unified diff."""
    lines = []
    for hunk in test.change.lines[:most_hunks] if test.change else ():
        lines += [f"@@ {hunk.file}:{hunk.line} {hunk.scope}".rstrip()]
        lines += [*(f"-{line}" for line in hunk.removed), *(f"+{line}" for line in hunk.added)]
    return lines


def unchecked_count(tests: Sequence[TestResult]) -> str:
    """Such as "2 of 14 checks not checked"; empty when all were made."""
    count, total = sum(len(test.unchecked) for test in tests), sum(len(test.checks) for test in tests)
    return f"{count:,} of {plural(total, 'check')} not checked" if count else ""


def unchecked_lines(tests: Sequence[TestResult]) -> list[str]:
    """Each check that was not made, with its tests and the reason. Tests that share both share a line."""
    groups: dict[tuple[str, str], list[str]] = {}
    for test in worst_first(tests):
        for check in test.unchecked:
            groups.setdefault((check.name, check.why_not_checked), []).append(test.name)
    subjects = {check: f"whether {CLAIMS[check]} ({check})" if check in CLAIMS else check for check, _ in groups}
    return [f"in {name_list(names)}, {subjects[check]}: {why}" for (check, why), names in groups.items()]


def traceback_tail(test: TestResult, max_lines: int) -> list[str]:
    """The end of the first error's traceback, from the start of a frame and without the lines of carets."""
    text = (test.diagnosis and test.diagnosis.first_error) or ""
    if test.diagnosis and test.diagnosis.kind == "mismatch" and "Fatal Python error" in text:
        return []  # The finding has the backend's message and each rank's line. The rest is a dump of all threads.
    lines = [line for line in text.splitlines() if line.strip(" ^~")]
    if len(lines) <= max_lines:
        return lines
    lines = lines[-max_lines:]
    return lines[next((index for index, line in enumerate(lines) if line.lstrip().startswith('File "')), 0) :]


def marks(test: TestResult, run_device: str) -> dict[str, str]:
    """Short labels that qualify a test's status, each with its explanation."""
    found = {}
    if test.fake_world:
        found["fake world"] = f"one step on fake tensors and {test.fake_world:,} simulated ranks; nothing was trained"
    if test.change:
        is_cause = bool(test.findings) and test.findings[0].check == "unchanged"
        found[CHANGE_TEXT[test.change.verdict]] = cause(test) if is_cause else change_detail(test)
    if test.cached:
        found["cached"] = "it was not run again, since nothing that it depends on has changed"
    if test.device and test.device != run_device:
        own = device_name(test.device)
        found[f"on {own}"] = (
            f"ran on {own}, not on {'real ones' if test.device == 'simulated' else device_name(run_device)}"
        )
    if test.cuda_on_cpu and test.device != "simulated":  # A result of an earlier release.
        found["cuda_on_cpu"] = "the script's CUDA calls ran on the CPU, so no GPU was tested"
    return found


def status_with_marks(test: TestResult, run_device: str) -> str:
    labels = ", ".join(marks(test, run_device))
    return f"{test.status} ({labels})" if labels else test.status


def explain_command(name: str) -> str:
    return f"titan-test explain {name}"


def lint_count(tests: Sequence[TestResult]) -> str:
    """Empty when there are none."""
    count = sum(len(test.lints) for test in tests)
    return plural(count, "lint") if count else ""


def lint_help(tests: Sequence[TestResult]) -> str:
    """Where to read about the lints that these tests raised; empty when there are none."""
    ids = dict.fromkeys(lint.id for test in tests for lint in test.lints)
    return f"{explain_command('ID')} says more about {', '.join(ids)}" if ids else ""


def other_warnings(test: TestResult) -> list[str]:
    """The warnings that do not repeat a lint."""
    details = [lint.detail for lint in test.lints if lint.detail]
    return [warning for warning in test.warnings if not any(detail in warning for detail in details)]


def torchrun_commands(test: TestResult) -> list[str]:
    needless = f" {SIMULATED_NOTE}" if test.device == "cpu" else ""
    return [job.command.replace(needless, "") for job in test.jobs if job.command]


def tally_by_status(tests: Sequence[TestResult]) -> dict[Status, str]:
    counts = Counter(test.status for test in tests)
    return {status: f"{counts[status]:,} {word}" for status, word in STATUS_TEXT.items() if counts[status]}


def tally(tests: Sequence[TestResult]) -> str:
    return ", ".join(tally_by_status(tests).values()) or "no tests"


def short_commit(commit: str) -> str:
    return re.sub(r"^([0-9a-f]{12})[0-9a-f]+", r"\1", commit)


def timestamp(iso_8601: str) -> str:
    """Such as "2025-01-31 14:05 UTC"."""
    return re.sub(r"T(\d\d:\d\d)[\d:.]*", r" \1 ", iso_8601).replace("+00:00", "UTC").replace(" Z", " UTC").strip()


def headline(result: RunResult) -> str:
    shard = f", shard {result.shard.index}/{result.shard.count}" if result.shard else ""
    cached = f", {count:,} cached" if (count := sum(test.cached for test in result.tests)) else ""
    fake = ", in a fake world that trained nothing" if result.is_fake_world else ""
    notes = "".join(f"; {text}" for text in (lint_count(result.tests), unchecked_count(result.tests)) if text)
    return f"{tally(result.tests)} in {duration(result.seconds)} on {devices(result)}{shard}{cached}{fake}{notes}"


def devices(result: RunResult) -> str:
    used = dict.fromkeys(test.device or result.device for test in result.tests if test.status != "skipped")
    return " and ".join(map(device_name, used or [result.device]))


def device_name(device: str) -> str:
    return "simulated GPUs" if device == "simulated" else device


def worst_first(tests: Sequence[TestResult]) -> list[TestResult]:
    order = list(STATUS_TEXT)
    return sorted(tests, key=lambda test: order.index(test.status))


def problems(result: RunResult) -> list[TestResult]:
    """The failed tests, then the inconclusive ones."""
    found = [test for test in result.tests if test.status in PROBLEMS]
    return sorted(found, key=lambda test: test.status not in FAILURES)


def sizes_by_kind(result: RunResult) -> dict[str, int]:
    """Bytes in the output folder, largest kind first."""
    sizes: Counter[str] = Counter()
    for test in result.tests:
        sizes.update(test.artifact_bytes)
    sizes["references"] = sum(sum(run.artifact_bytes.values()) for run in result.references)
    return {kind: count for kind, count in sizes.most_common() if count > 0}


def sizes_line(result: RunResult) -> str:
    sizes = sizes_by_kind(result)
    kinds = ", ".join(f"{kind} {size(count)}" for kind, count in sizes.items())
    return f"{size(sum(sizes.values()))}: {kinds}" if sizes else ""


def final_loss(test: TestResult) -> str:
    return _loss_text(test.steps[-1].loss if test.steps else None)


def validation_loss(test: TestResult) -> str:
    """The last one that the trainer logged."""
    logged = (step.metrics["validation_loss"] for step in reversed(test.steps) if "validation_loss" in step.metrics)
    return _loss_text(next(logged, None))


def expert_loads(test: TestResult) -> str:
    """The smallest and the largest share of the tokens that an expert got in the last step."""
    metrics = test.steps[-1].metrics if test.steps else {}
    loads = [load for name, load in metrics.items() if re.fullmatch(r"expert_\d+_load", name) and load is not None]
    return f"{min(loads):.0%} to {max(loads):.0%}" if loads else ""


def observed(test: TestResult) -> str:
    """What the test was seen to do, such as "fsdp2, 4 shards, bfloat16"."""
    seen = test.observed
    if seen is None:
        return ""
    parts = [
        seen.data_parallel != "none" and seen.data_parallel,
        seen.shards > 1 and f"{seen.shards} shards",
        seen.precision,
        seen.compiled_graphs > 0 and plural(seen.compiled_graphs, "compiled graph"),
        seen.recomputed_modules > 0 and plural(seen.recomputed_modules, "recomputed module"),
        seen.accumulation > 1 and f"{seen.accumulation} backward passes a step",
    ]
    return one_line(", ".join(part for part in parts if part))


def measurements(test: TestResult) -> list[str]:
    """What only some tests have, as `name value`."""
    return [f"{name} {value}" for name, text in MEASUREMENTS.items() if (value := text(test))]


def _loss_text(loss: float | None) -> str:
    return "" if loss is None else f"{loss:.4f}" if abs(loss) < 1e4 else f"{loss:.3g}"


def max_error(test: TestResult) -> MaxError | None:
    """The largest relative error of any quantity, step and reference. None if there is none, or one is not finite."""
    if test.divergence and test.divergence.error is None:
        return None
    errors = (
        MaxError(error, series.quantity, step.step, (series.tolerances[index : index + 1] or [series.tolerance])[0])
        for comparison in test.comparisons
        for series in comparison.series
        for index, (step, error) in enumerate(zip(test.steps, series.errors, strict=False))
        if error is not None and math.isfinite(error)
    )
    # Beside a failure, an error that its tolerance allows would read as a pass.
    shown = (found for found in errors if test.status not in FAILURES or found.error > found.tolerance)
    return max(shown, key=lambda found: found.error, default=None)


def max_error_text(test: TestResult) -> str:
    """Such as "~10% at step 9 (50% allowed)". Quantities have their own tolerances, so an error alone says little."""
    found = max_error(test)
    if found is None or not found.error:
        return "0" if found else ""
    about = "~" if found.quantity in ESTIMATED_QUANTITIES else ""
    allowed = f" ({share(found.tolerance, found.error)} allowed)" if found.tolerance else ""
    return f"{about}{share(found.error, found.tolerance)} at step {found.step}{allowed}"


def check_count(test: TestResult, with_unchecked: bool = True) -> str:
    """Such as "11 passed, 2 failed, 1 not checked"."""
    counts = Counter(check.passed for check in test.checks if with_unchecked or check.passed is not None)
    words = {True: "passed", False: "failed", None: "not checked"}
    return ", ".join(f"{counts[outcome]} {word}" for outcome, word in words.items() if counts[outcome])


def job_purpose(name: str) -> str:
    """Why the runner starts a job that it derived from a test, such as `ddp@taped.one_rank2`. Empty for a reference."""
    match = _DERIVED.search(name)
    if not match:
        return ""
    purpose = _PURPOSES[match["feed"] or match["kind"]]
    purpose = purpose.replace("the test", "the old side", 1) if "@old@" in name else purpose
    return purpose + ", in float64" * bool(match["wide"]) + ", with other arguments" * bool(match["guess"])


_PURPOSES = {
    "replay": "the test again, to check each step's gradients on an unwrapped copy of the model",
    "perturbation": "the test again, to look for leaks between tokens or samples",
    "float64": "the test again in float64, to tell rounding from a fault",
    "taped": "the test again without dropout, to record its samples for a comparison with one rank",
    "one_rank": "one rank on the recorded samples",
    "microbatches": "one rank on the recorded samples, without accumulation",
    "accumulated": "one rank that accumulates the recorded batches",
    "random_state": "the resume again, with the random state carried over",
    "again": "the test again, to see whether it repeats itself and which lines it runs",
    "old": "the test as it was before, which is the old side of the comparison",
}
_DERIVED = re.compile(
    r"@(?P<kind>replay|perturbation|float64|taped|random_state|again|old)(-\d+)?(?P<wide>\.float64)?"
    r"(\.(?P<feed>one_rank|microbatches|accumulated)(?P<guess>\d+)?)?$"
)
MEASUREMENTS = {"validation loss": validation_loss, "expert loads": expert_loads, "observed": observed}
