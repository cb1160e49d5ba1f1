"""What `try` ends with: what it tested, what that proved and what it did not, and what to do next."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchtitan_lite.cli.resume_search import FoundResume
from torchtitan_lite.core.folders import REPORT
from torchtitan_lite.core.text import one_line, plural, times
from torchtitan_lite.launch.simulated import needs_real_gpu
from torchtitan_lite.report.claims import CLAIMS
from torchtitan_lite.report.console import Screen
from torchtitan_lite.report.findings import Field, failure_fields, fields, from_here, lints_of, openable
from torchtitan_lite.report.terminal import context_fields, print_fields
from torchtitan_lite.results.model import FAILURES, Finding, RunResult, StoredCheck, TestResult
from torchtitan_lite.results.steps import step_list
from torchtitan_lite.suite.model import TestDefinition
from torchtitan_lite.suite.toml_suite import toml_value

ON_GPUS = "it runs on real GPUs"
_CLAIMS = CLAIMS | {"matches": "it trains the same as on one rank"}
_LISTED = {"trained", "replay", "replicas", "matches", "unchanged", "microbatches", "restored", "resume"}
_LISTED |= {"lint:same_data", "lint:future_leak", "lint:document_leak", "lint:padding_leak", "lint:sample_leak"}
_ABOUT_SEVERAL_RANKS = ("replicas", "matches", "lint:same_data")
_WRAPPERS = {"none": "no data-parallel wrapper", "deepspeed": "DeepSpeed"}
_WRAPPERS |= {f"zero{stage}": f"DeepSpeed ZeRO-{stage}" for stage in (1, 2, 3)}
_DEVICES = {"cpu": "the CPU", "simulated": "simulated GPUs", "cuda": "GPUs"}
_FAILED_IMPORT = re.compile(
    r"^\s+(import \w|from \S+ import )|^(\w*Import|ModuleNotFound|Syntax|Indentation)Error", re.M
)
_BUILT_ON_ACCELERATE = {"accelerate", "trl", "transformers.Trainer"}

Item = str | tuple[str, list[Field]]
"""A line of a section, or one with fields below it."""


def failed_to_import(test: TestResult) -> bool:
    return not test.steps and bool(test.diagnosis and _FAILED_IMPORT.search(test.diagnosis.first_error or ""))


@dataclass(frozen=True)
class Conclusion:
    definition: TestDefinition
    result: RunResult
    """Its first test trained the script. A second is that of the resume."""
    ranks: int
    resume: FoundResume | Finding | None
    """Or why none was tested."""
    unproved: list[str]
    saved_as: str | None
    """The command that runs the saved suite."""
    out: Path

    @property
    def _test(self) -> TestResult:
        return self.result.tests[0]

    def print(self) -> None:
        test, tests = self._test, self.result.tests
        steps = {step.step for step in test.steps}
        claimed = _LISTED.difference(_ABOUT_SEVERAL_RANKS if self.ranks == 1 else ())
        checks = [check for check in test.checks if check.name in claimed]
        checks += [check for one in tests[1:] for check in one.checks if check.name in ("restored", "resume")]
        proved = [check for check in checks if check.passed or (check.passed is None and check.steps)]
        # Without steps, `same_data` found no data-parallel ranks to compare.
        proved = [check for check in proved if check.steps or check.name != "lint:same_data"]
        by_step = [one for one in proved if one in test.checks and one.steps]
        is_whole = test.status == "passed" and all(one.step_numbers == steps for one in by_step)
        extent = f"for {plural(len(steps), 'step')} " if is_whole else ""
        failures = [one for one in tests if one.status in (*FAILURES, "xfailed", "interrupted")]
        sections: dict[str, list[Item]] = {
            "Tested": [*self._what_was_tested()],
            f"Proved, {extent}on {plural(self.ranks, 'rank')}": [_proof(one) for one in proved],
            "Not proved": [
                *_by_reason([*_gaps(checks, steps, self._explained_below()), *self._other_gaps(checks)], test),
                *self.unproved,
                *self._never_tested(),
            ],
            "Lints": [*self._warning_lints()],
            "Inconclusive": [self._problem(one) for one in tests if one.status == "inconclusive"],
            "Failed": [self._problem(one) for one in failures],
            "Next": [*self._next_steps()],
        }
        screen = Screen()
        screen.say()
        for title, items in sections.items():
            if items:
                screen.say(screen.text(title, "bold"))
            for line, labelled in ((item, []) if isinstance(item, str) else item for item in items):
                screen.say(f"  - {openable(one_line(line, 2000), self.out)}")
                print_fields(screen, labelled, indent=4)

    def _problem(self, test: TestResult) -> Item:
        """`Next` says how `try` accepts missing evidence."""
        (_, cause), *others = [*failure_fields(test, self.out)] or [("cause", test.status)]
        others = [field for field in others if field[0] != "accept" or test.status != "inconclusive"]
        lint = f" (the lint {name})" if test.findings and (name := test.findings[0].lint) else ""
        return f"{test.name}: {cause}{lint}", [*others, *context_fields(test, self.out, {})]

    def _warning_lints(self) -> Iterator[Item]:
        """The resume's test has the first test's lints too."""
        lints = [lint for test in self.result.tests for lint in lints_of(test)]
        failing = {lint.check for lint in lints if lint.level == "failure"}
        first_with_text = {lint.what: lint for lint in reversed(lints) if lint.check not in failing}
        for lint in reversed(first_with_text.values()):
            yield f"{lint.lint}: {lint.what}", [*fields(lint, self.out)]

    def _explained_below(self) -> set[str]:
        """The checks whose reasons `Inconclusive` gives."""
        tests = (test for test in self.result.tests if test.status == "inconclusive")
        names = {check.name for test in tests for check in test.unchecked if check.required}
        return names | ({"replay", "matches"} if "checked_gradients" in names else set())

    def _other_gaps(self, listed: list[StoredCheck]) -> Iterator[tuple[str, str]]:
        """The checks that have no line under `Proved` when they pass. A required one is under `Inconclusive`."""
        for check in self._test.unchecked:
            if check not in listed and check.name not in self._explained_below():
                yield _CLAIMS.get(check.name, check.name), check.why_not_checked

    def _what_was_tested(self) -> Iterator[str]:
        test, seen = self._test, self._test.observed
        ranks, device = plural(self.ranks, "rank"), _DEVICES.get(str(test.device), str(test.device))
        if seen is None:
            yield f"{ranks} on {device}, which took no step"
            return
        layout = [f"{ranks} with {_WRAPPERS.get(seen.data_parallel, seen.data_parallel.upper())}"]
        layout += [f"parameters in {seen.shards} shards"] * (seen.shards > 1)
        layout += [f"{seen.accumulation} backward passes a step"] * (seen.accumulation > 1)
        layout += ["compiled"] * bool(seen.compiled_graphs) + ["activation checkpointing"] * bool(
            seen.recomputed_modules
        )
        yield f"{', '.join(layout)}, in {seen.precision}, on {device}, for {plural(len(test.steps), 'step')}"
        if isinstance(self.resume, FoundResume):
            yield f"a resume: {self.resume.how}"

    def _never_tested(self) -> Iterator[Item]:
        test = self._test
        if not test.checks:
            yield "that it trains: no check ran, since the job did not finish"
            return
        if self.ranks == 1:
            yield "anything about several ranks: it ran on one"
        checks = {check.name: check for check in test.checks}
        # Replay accepts one factor on every gradient, such as a sum over the ranks in place of a mean.
        factor = checks["replay"].gradient_factor if "replay" in checks else None
        if factor not in (None, 1) and not ("matches" in checks and checks["matches"].passed is not None):
            seen = f"they are {times(factor)} the mean over the ranks, which only a comparison with one rank can judge"
            yield f"the scale of the gradients is right: {seen}"
        if isinstance(self.resume, Finding):
            yield f"{CLAIMS['restored']}: {self.resume.what}", [*fields(self.resume, self.out)]
        if test.cuda_on_cpu:
            yield f"{ON_GPUS}: simulated ones cannot show stream races, kernels' numerics or memory limits"

    def _next_steps(self) -> Iterator[str]:
        test, result = self._test, self.result
        if any(needs_real_gpu(one.diagnosis) for one in result.tests):
            yield "turn off what needs a real GPU, or try on a machine that has GPUs"
        elif result.exit_code() == 3:
            names = dict.fromkeys(check.name for one in result.tests for check in one.unchecked if check.required)
            accept = shlex.quote(f"allow_unchecked={toml_value(list(names))}")
            yield f"remove what stopped the check, or accept the gap with --set {accept}"
        elif failed_to_import(test):
            yield (
                "make its imports work: install what is missing, name its interpreter with --set python=PATH, "
                "or start a package's module with -m"
            )
        elif test.diagnosis and test.diagnosis.kind == "out_of_memory":
            yield "give it a small model and batch after --; the faults that these checks find show at any size"
        elif not test.steps:
            yield "make it reach its first step: put its arguments after --, and add --verbose to see its output"
        elif result.exit_code():
            yield f"fix the failure and try again ({from_here(self.out / REPORT)} has charts and logs)"
        elif any(check.name == "matches" and check.passed is None for check in test.checks):
            yield "if one rank needs other arguments, such as its batch size, give them with --reference-args"
        imports = {part for name in self.definition.preload for part in (name, name.partition(".")[0])}
        is_ddp = test.observed is not None and test.observed.data_parallel == "ddp"
        if is_ddp and imports & _BUILT_ON_ACCELERATE and not self.definition.accelerate:
            yield "if you train it with FSDP or DeepSpeed through `accelerate launch`, add --accelerate CONFIG.yaml"
        if self.saved_as:
            yield f"run the saved suite with: {self.saved_as}"
        else:
            yield "add --write FILE.toml to save these tests as a suite"


def _proof(check: StoredCheck) -> str:
    if check.name == "restored" and check.passed:
        return f"{CLAIMS['restored']}: {check.detail}"
    factor = f", apart from a common factor of {check.gradient_factor:.4g}" if check.gradient_factor else ""
    return _claim(check, check.step_numbers) + factor


def _claim(check: StoredCheck, steps: set[int]) -> str:
    return _CLAIMS[check.name] + (f" ({step_list(steps)})" if steps else "")


def _gaps(checks: list[StoredCheck], steps: set[int], explained: set[str]) -> Iterator[tuple[str, str]]:
    for check in checks:
        left_out = steps - check.step_numbers if check.steps else set()
        if check.passed is None:
            why = check.why_not_checked.removeprefix("it cannot be compared with one rank: ")
            yield _claim(check, left_out), "see Inconclusive" if check.name in explained else why
        elif check.passed and left_out:
            yield _claim(check, left_out), f"the check did not cover {'them' if len(left_out) > 1 else 'it'}"


def _by_reason(gaps: list[tuple[str, str]], test: TestResult) -> Iterator[str]:
    """One line for the claims about leaks that lack the same job."""
    leaks = {CLAIMS[name] for name in CLAIMS if name.endswith(("_leak", "uninitialized_weights"))}
    for why in dict.fromkeys(why for _, why in gaps):
        claims = [claim for claim, other in gaps if other == why]
        if leaks <= set(claims):
            claims = [claim for claim in claims if claim not in leaks]
            claims.append("no leak between tokens or samples, and no uninitialized weight")
        is_needless = why.endswith("was not run") and test.status in FAILURES
        yield from (f"{claim}: {why}{', since the test had failed' * is_needless}" for claim in claims)
