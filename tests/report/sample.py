"""An output folder with every status and every panel, made without running anything."""

from pathlib import Path

from torchtitan_lite.results.model import (
    Attempt,
    CacheWait,
    Comparison,
    CompiledFrame,
    CompileSummary,
    Diagnosis,
    Divergence,
    Environment,
    ErrorSeries,
    GraphBreak,
    JobResult,
    LastCollective,
    OperatorTime,
    ParameterError,
    ProfileSummary,
    RankCompile,
    RankTime,
    Recompile,
    ReferenceRun,
    RunResult,
    Span,
    StackGroup,
    Step,
    StoredCheck,
    TestResult,
)
from torchtitan_lite.results.storage import save_results

HOSTILE = (
    "</script><script>window.ran=1</script><img src=x onerror=window.ran=1><!--<script> ]]> &amp; | `a` *b* "
    "[link](http://localhost/) [bold red] {{ 7*7 }} 50% \x1b[31m\x1b]0;title\x07\x00\u202e\n::error::forged ##[error]"
)
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in step\nValueError: no such batch\n'


def steps(count=10, drift_from=None):
    def drift(step):
        return 1.02 ** (step - drift_from + 1) if drift_from and step >= drift_from else 1.0

    return [
        Step(step=step, loss=5.5 / step**0.2 * drift(step), grad_norm=2 / step**0.5 * drift(step), lr=1e-3)
        for step in range(1, count + 1)
    ]


def trained(name, status="passed", count=10, drift_from=None, **more):
    own, reference = steps(count, drift_from), steps(count)
    errors = [a.loss / b.loss - 1 or 1e-7 * (a.step % 3) for a, b in zip(own, reference, strict=True)]
    comparison = Comparison(
        check="matches",
        reference="one rank",
        folder="_references/plain",
        steps=reference,
        series=[
            *(ErrorSeries(quantity=quantity, tolerance=1e-5, errors=errors) for quantity in ("loss", "grad_norm")),
            ErrorSeries(quantity="lr", tolerance=0, errors=[0.0] * count),
        ],
        worst_parameters=[
            ParameterError(
                parameter="layers.0.norm.weight", quantity="gradient", step=4, error=errors[-1], tolerance=1e-5
            )
        ],
    )
    logs = [f"{name}/logs/run1/rank{rank}.log" for rank in range(2)]
    fields = {
        "ngpu": 2,
        "seconds": 2.5,
        "started": 1.0,
        "folder": name,
        "steps": own,
        "comparisons": [comparison],
        "checks": [
            StoredCheck(name="trained", passed=True, detail="all steps"),
            StoredCheck(name="matches", passed=not drift_from),
        ],
        "features": ["fsdp"],
        "suite_file": "suites/suite.toml",
        "suite_line": 12,
        "rerun": f"titan-test run out --suite suites/suite.toml --test {name}",
        "jobs": [JobResult(overrides=["--lr", "0.1"], command=f"torchrun --nproc_per_node 2 {name}.py", logs=logs)],
        "artifact_bytes": {"logs": 2_000, "records": 30_000},
    }
    return TestResult(name=name, status=status, **(fields | more))


def compiled(recompiles=1, graph_breaks=1):
    frame = CompiledFrame(compile_id="0/0", name="forward", seconds=3, phases={"dynamo": 1, "inductor": 2})
    ranks = [
        RankCompile(
            rank=rank,
            seconds=3,
            unattributed={"import": 0.5},
            frames=[frame],
            recompiles=[Recompile(frame="forward", guard="size mismatch at index 0", step=3)] * recompiles,
            graph_breaks=[GraphBreak(reason="call to print", source="train.py:7")] * graph_breaks,
        )
        for rank in range(2)
    ]
    return CompileSummary(seconds=3, recompiles=recompiles, graph_breaks=graph_breaks, ranks=ranks)


def profiled():
    def timeline(rank):
        kinds = ["forward", "compute", "waiting", "backward", "compute", "communication"] * 4
        return [
            Span(kind=kind, start_us=900 * (at + rank), duration_us=800, stage=None if at % 3 else rank)
            for at, kind in enumerate(kinds)
        ]

    return ProfileSummary(
        self_cpu_us=9000,
        ops=[OperatorTime(name=f"aten::op{n}", calls=n, self_cpu_us=20 * n, cpu_us=30 * n) for n in range(1, 30)],
        ranks=[RankTime(rank=n, compute_us=6400, waiting_us=3200, timeline=timeline(n)) for n in range(2)],
        pipeline_idle_share=0.25,
    )


def every_kind():
    hang = Diagnosis(
        kind="hang",
        summary="rank 1 is stuck in load_batch",
        culprit_ranks=[1],
        stacks=[StackGroup(ranks=[rank], frames=[f"train.py:{rank} in step"]) for rank in range(2)],
        collectives=[LastCollective(rank=n, operation="all_reduce", sequence=7 - n, finished=n == 1) for n in range(2)],
    )
    crash = Diagnosis(kind="crash", summary="rank 1 raised ValueError", culprit_ranks=[1], first_error=TRACEBACK)
    divergence = Divergence(step=4, quantity="loss", error=0.02, tolerance=1e-5, pattern="only the norms differ")
    wait = CacheWait(rank=0, cache="fx_graph", operation="get", count=2, seconds=1.5)
    tests = [
        trained("plain", tags=["smoke"]),
        trained("pipeline", features=["pp", "fsdp"], profile=profiled(), started=3.0),
        trained("compiles", features=["compile"], compile=compiled(), cache_waits=[wait], seconds=9.0),
        trained("diverges", "failed", drift_from=4, divergence=divergence, reason="loss differs", features=["tp"]),
        trained("hangs", "timeout", count=2, diagnosis=hang, reason=hang.summary, culprit_ranks=[1]),
        trained("crashes", "failed", count=1, diagnosis=crash, reason=crash.summary, culprit_ranks=[1]),
        trained("flaky", "flaky", attempts=[Attempt(status="failed", reason="port in use")]),
        trained("known", "xfailed", reason="a bug in torch"),
        TestResult(name="large", status="skipped", ngpu=8, reason="needs 8 ranks"),
        TestResult(name="cut", status="interrupted"),
    ]
    return RunResult(
        tests=tests,
        seconds=12.0,
        started_at="2025-01-31T14:05:09+00:00",
        environment=Environment(torch="2.13.0", python="3.11.7", commit="0123456789abcdef" * 2),
        references=[ReferenceRun(name="plain", folder="_references/plain", seconds=1, artifact_bytes={"logs": 900})],
    )


def hostile():
    """Markup, commands and control characters in every field that holds someone's text."""
    diagnosis = Diagnosis(
        kind="crash", summary=HOSTILE, first_error=HOSTILE, stacks=[StackGroup(ranks=[0], frames=[HOSTILE])]
    )
    test = trained(
        "hostile",
        "failed",
        diagnosis=diagnosis,
        checks=[StoredCheck(name=HOSTILE, passed=False, detail=f"other {HOSTILE}")],
        **dict.fromkeys(("description", "reason", "rerun", "suite_file"), HOSTILE),
        **{key: [HOSTILE] for key in ("warnings", "tags", "features")},
    )
    test.name = HOSTILE
    return RunResult(tests=[test], warnings=[HOSTILE], environment=Environment(torch=HOSTILE))


def write_output(result: RunResult, out: Path, log="step done\n") -> Path:
    """results.json, and the logs that it names."""
    out.mkdir(parents=True, exist_ok=True)
    names = [name for test in result.tests for job in test.jobs for name in job.logs]
    for name in names + [f"{run.folder}/logs/run1/rank0.log" for run in result.references]:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text(log)
    save_results(result, out)
    return out
