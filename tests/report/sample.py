"""An output folder with every status and every panel, made without running anything."""

from pathlib import Path

from torchtitan_lite.report.files import write_reports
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
    LayerError,
    Lint,
    Observed,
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


def linted(name="linted", detail="ranks 0 and 1 train on the same samples"):
    lints = [Lint(id="same_data", detail=detail, step=2)]
    return trained(name, lints=lints, warnings=[detail, "the cache was slow"])


def replayed(name="replayed", module="layers.3.attention"):
    """Fails `replay` at step 2, in the backward pass of `module`. Only the first three steps were replayed."""
    modules = [f"layers.{layer}.{part}" for layer in range(6) for part in ("norm", "attention", "feed_forward")]
    modules[10] = module
    order = [(one, "forward") for one in modules] + [(one, "backward") for one in reversed(modules)]
    jump = order.index((module, "backward"))
    layers = [
        LayerError(module=one, direction=way, error=0.05 if at >= jump else 1e-7 * (at % 3), tolerance=1e-5)
        for at, (one, way) in enumerate(order)
    ]
    series = ErrorSeries(
        quantity="gradient",
        tolerance=1e-5,
        errors=[2e-5, 0.05, 0.2] + [None] * 7,
        tolerances=[4e-5, 6e-5] + [8e-5] * 8,
        tolerance_source="measured by perturbing the weights",
    )
    reason = "at step 2 the gradient differs from plain eager PyTorch"
    divergence = Divergence(step=2, quantity="gradient", error=0.05, tolerance=6e-5, module=module)
    test = trained(name, "failed", reason=reason, divergence=divergence)
    test.checks.append(StoredCheck(name="replay", passed=False, detail=reason))
    test.comparisons.append(Comparison(check="replay", reference="plain eager PyTorch", series=[series], layers=layers))
    return test


def two_jobs():
    """The second job starts afresh, so its loss is high again."""
    second = [step.model_copy(update={"step": step.step + 5, "job": 2}) for step in steps(5)]
    test = trained("two_jobs", steps=steps(5) + second, comparisons=[], peak_memory_mb=12.5)
    test.jobs.append(JobResult(logs=[f"two_jobs/logs/run2/rank{rank}.log" for rank in range(2)]))
    return test


def with_update_error():
    test = trained("fsdp+cp", features=["fsdp", "cp"])
    errors = [None] * 5 + [3.8e-5] + [None] * 4
    test.comparisons[0].series.append(ErrorSeries(quantity="update", tolerance=1e-3, errors=errors))
    return test


def with_experts():
    seen = Observed(data_parallel="fsdp2", shards=2, precision="bfloat16", accumulation=4)
    test = trained("experts", observed=seen)
    for step in [*test.steps, *test.comparisons[0].steps]:
        step.metrics = {f"expert_{expert}_load": load for expert, load in enumerate([0.1, 0.4, 0.3, 0.2])}
        if step.step % 3 == 0:
            step.metrics["validation_loss"] = 6 - step.step / 4
    return test


def every_view():
    """`every_kind`, and the cases that have a view or a mark of their own."""
    result = every_kind()
    divergence = Divergence(step=1501, quantity="loss", error=0.02, tolerance=1e-5)
    result.tests += [
        linted(),
        replayed(),
        two_jobs(),
        with_experts(),
        with_update_error(),
        trained("long", "failed", count=2000, drift_from=1501, divergence=divergence, reason="loss differs late"),
        trained("reused", cached=True, cuda_on_cpu=True),
        trained("on gpu", device="cuda", peak_memory_mb=900),
        *(trained(f"hsdp_with_tensor_parallel_and_{end}", features=["hsdp"]) for end in ("compile", "float8")),
    ]
    return result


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
    test.lints = [Lint(id=HOSTILE, detail=f"lint {HOSTILE}")]
    replay = replayed(module=HOSTILE)
    test.divergence, test.comparisons = replay.divergence, replay.comparisons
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


def write_page(result: RunResult, out: Path, log="step done\n") -> Path:
    assert write_reports(result, write_output(result, out, log)) == []
    return out / "report.html"
