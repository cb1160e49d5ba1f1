"""The doctor's suite, and what its results say about this machine."""

from collections.abc import Iterator

from torchtitan_lite.core.text import one_line, plural, share
from torchtitan_lite.doctor import Row, ok, problem
from torchtitan_lite.report.wording import device_name
from torchtitan_lite.results.model import RunResult, TestResult

# These describe the faults in `program`, which the runner's process cannot import.
_FAULT_STEP = 3
_WRONG_PARAMETER = "2.bias"
_REPORT_IT = "report this table and the output folder as a bug"


def suite_text(ranks: int, can_compile: bool) -> str:
    tests = {
        "reference": "ngpu = 1",
        "correct": 'matches = "reference"',
        "profiled": "ngpu = 1\nprofile = true",
        "wrong": 'matches = "reference"',
        "hung": "stall_timeout = 10",
        **({"compiled": 'ngpu = 1\nmatches = "reference"\nargs = ["compiled", "--compile"]'} if can_compile else {}),
    }
    header = f'[suite]\nmodule = "{__package__}.program"\nngpu = {ranks}\ndeterministic = true\n'
    return header + "".join(
        f'\n[[test]]\nname = "{name}"\n{keys}\n' + ("" if "args" in keys else f'args = ["{name}"]\n')
        for name, keys in tests.items()
    )


def job_rows(result: RunResult, no_compiler: str | None) -> Iterator[Row]:
    tests = {test.name: test for test in result.tests}
    yield _launcher(tests["reference"])
    if tests["reference"].status != "passed":
        yield Row("other jobs", "not tried", "they need a job that trains")
        return
    yield _backend(tests["correct"])
    yield problem("compiler", no_compiler, "install g++") if no_compiler else _compiler(tests["compiled"])
    yield _profiler(tests["profiled"])
    yield _flight_recorder(tests["hung"])
    yield _correct(tests["correct"])
    yield _wrong(tests["wrong"])
    yield _hung(tests["hung"])


def simulated_row(result: RunResult) -> Row:
    test = next(test for test in result.tests if test.name == "correct")
    if test.status == "passed":
        return ok("simulated GPUs", f"{plural(test.ngpu, 'rank')} trained on them as one rank does")
    return problem("simulated GPUs", _verdict(test), _REPORT_IT)


def _verdict(test: TestResult) -> str:
    return test.status + (f": {one_line(test.reason, 300)}" if test.reason else "")


def _launcher(test: TestResult) -> Row:
    launcher = test.jobs[0].launcher if test.jobs else "warm"
    subject = "warm fork" if launcher == "warm" else launcher
    if test.status == "passed":
        return ok(subject, f"one rank trained on {device_name(test.device or 'cpu')} in {test.seconds:.1f} s")
    return problem(subject, _verdict(test), "try --launcher torchrun" if launcher == "warm" else "read the job's log")


def _backend(test: TestResult) -> Row:
    backend = {"cuda": "nccl", "simulated": "simulated nccl"}.get(test.device or "", "gloo")
    if test.diagnosis:
        return problem("backend", f"{backend} {_verdict(test)}", "run again with NCCL_DEBUG=INFO, and read the logs")
    if not test.collectives_per_step:
        return problem("backend", f"{backend} works, but its collectives were not counted", _REPORT_IT)
    counted = plural(test.collectives_per_step, "collective")
    return ok(
        "backend", f"{backend}: all_reduce over {plural(test.ngpu, 'rank')} is right; {counted} counted in a step"
    )


def _compiler(test: TestResult) -> Row:
    if test.status != "passed":
        return problem("compiler", _verdict(test), "check the C++ compiler, Python's headers and, on a GPU, Triton")
    if not test.compile:
        return problem("compiler", "no compile was traced", "unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE")
    how = " without Triton" if test.device == "simulated" else ""
    return ok("compiler", f"a compiled model matches the eager one; it compiled{how} in {test.compile.seconds:.1f} s")


def _profiler(test: TestResult) -> Row:
    if not test.profile or not test.profile.ops:
        return problem("profiler", f"no operator was profiled; the job's verdict is {_verdict(test)}", _REPORT_IT)
    if test.device == "cuda" and not test.profile.self_device_us:
        return problem("profiler", "the profile has no GPU activity", "make CUPTI available, and close other profilers")
    return ok("profiler", f"{plural(len(test.profile.ops), 'operator')} profiled")


def _flight_recorder(test: TestResult) -> Row:
    if test.diagnosis and test.diagnosis.collectives:
        last = test.diagnosis.collectives[0]
        return ok("flight recorder", f"it shows rank {last.rank} at {last.operation} {last.sequence}")
    fix = "do not set TORCH_FR_BUFFER_SIZE or TORCH_NCCL_TRACE_BUFFER_SIZE to 0"
    return problem("flight recorder", "it showed no collective of the hung job", fix)


def _correct(test: TestResult) -> Row:
    worst = {
        series.quantity: (max(error for error in series.errors if error is not None), series.tolerance)
        for comparison in test.comparisons
        for series in comparison.series
        if series.quantity in ("grad_norm", "gradient", "weights") and any(error is not None for error in series.errors)
    }
    errors = ", ".join(f"{name} {share(error)} (tolerance {share(limit)})" for name, (error, limit) in worst.items())
    if test.status == "passed" and worst:
        return ok("a correct job", f"passed; rounding errors: {errors}")
    return problem("a correct job", _verdict(test) + (f"; errors: {errors}" if errors else ""), _REPORT_IT)


def _wrong(test: TestResult) -> Row:
    found = test.divergence
    if test.status == "failed" and found and (found.step, found.parameter) == (_FAULT_STEP, _WRONG_PARAMETER):
        return ok("a wrong job", f"failed at step {found.step} in {found.parameter}, where a 1% error was planted")
    expected = f"it should fail at step {_FAULT_STEP} in {_WRONG_PARAMETER}"
    return problem("a wrong job", f"{expected}, but its verdict is {_verdict(test)}", _REPORT_IT)


def _hung(test: TestResult) -> Row:
    sleeper = test.ngpu - 1
    if test.status == "timeout" and test.culprit_ranks == [sleeper]:
        return ok("a hung job", f"timed out, and rank {sleeper} was rightly blamed")
    return problem("a hung job", f"rank {sleeper} should be blamed, but its verdict is {_verdict(test)}", _REPORT_IT)
