"""junit.xml, in the dialect of Jenkins and Maven Surefire."""

from pathlib import PurePath
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from torchtitan_lite.core.text import one_line, printable
from torchtitan_lite.report import findings, wording
from torchtitan_lite.results.model import RunResult, TestResult

SUITE = "titan-test"
CHECK_TEXT = {True: "passed", False: "FAILED", None: "not checked"}


def render_junit(result: RunResult) -> str:
    suite = Element("testsuite", name=SUITE, time=f"{result.seconds:.3f}")
    if result.started_at:
        suite.set("timestamp", one_line(result.started_at[:19]))
    properties = SubElement(suite, "properties")
    facts = {"device": wording.devices(result), "unchecked": wording.unchecked_count(result.tests)}
    for name, value in (facts | result.environment.model_dump()).items():
        if value:
            _add(properties, "property", name=name, value=value)
    run_failed = bool(wording.problems(result))
    suite.extend([_case(test, result.device, run_failed) for test in result.tests])

    for count, path in {"tests": "", "failures": "/failure", "errors": "/error", "skipped": "/skipped"}.items():
        suite.set(count, str(len(suite.findall(f"testcase{path}"))))
    root = Element("testsuites", {key: suite.attrib[key] for key in ("name", "tests", "failures", "errors", "time")})
    root.append(suite)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _case(test: TestResult, run_device: str, run_failed: bool) -> Element:
    group = one_line(PurePath(test.suite_file).stem) if test.suite_file else SUITE
    case = Element("testcase", name=one_line(test.name), classname=group, time=f"{test.seconds:.3f}")
    message = wording.cause(test) or test.status
    match test.status:
        case "failed":
            _add(case, "failure", _explanation(test), type=_kind_of_failure(test), message=message)
        case "timeout" | "inconclusive":
            _add(case, "error", _explanation(test), type=test.status, message=message)
        case "interrupted" if not run_failed:
            # Reported as a skip, an interrupted run would look green.
            _add(case, "error", type="interrupted", message=message)
        case "skipped" | "xfailed" | "interrupted":
            _add(case, "skipped", type=test.status, message=message)
    retried = "flakyFailure" if test.status == "flaky" else "rerunFailure"
    for attempt in test.attempts:
        _add(case, retried, type=attempt.status, message=attempt.reason or attempt.status)
    if test.status == "flaky" and not test.attempts:
        _add(case, retried, type="failed", message=message)
    lines = [f"{label}: {meaning}" for label, meaning in wording.marks(test, run_device).items()]
    lines += wording.measurements(test)
    lines += filter(None, [wording.unchecked_count([test])])
    for check in test.checks:
        detail = check.why_not_checked if check.passed is None else check.detail
        lines.append(f"{CHECK_TEXT[check.passed]} {check.name}: {detail}")
    for lint in findings.lints_of(test):
        lines += [f"lint {lint.reason}", *(f"  {line}" for line in findings.as_lines(findings.fields(lint)))]
    lines += [f"warning: {warning}" for warning in wording.other_warnings(test)]
    if lines:
        _add(case, "system-out", "\n".join(lines))
    return case


def _kind_of_failure(test: TestResult) -> str:
    if test.diagnosis:
        return test.diagnosis.kind
    return next((check.name for check in test.checks if check.passed is False), "failed")


def _explanation(test: TestResult) -> str:
    lines = findings.as_lines(findings.failure_fields(test))
    if test.diagnosis and test.diagnosis.first_error:
        lines += ["", test.diagnosis.first_error.rstrip()]
    lines.append("")
    lines += [f"{label}: {value}" for label, value in (("folder", test.folder), ("rerun", test.rerun)) if value]
    lines += [f"torchrun: {command}" for command in wording.torchrun_commands(test)]
    return "\n".join(lines)


def _add(parent: Element, tag: str, text: str = "", **attributes: str) -> None:
    SubElement(parent, tag, {key: one_line(value) for key, value in attributes.items()}).text = printable(text) or None
