"""Plan: turns a selection into a graph of tests, references and repeats, with their jobs and manifests."""

import math
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Literal, get_args

from torchtitan_lite.adapters import adapter_for
from torchtitan_lite.adapters.base import NoReference, TrainerPlan
from torchtitan_lite.core.controls import Controls, Repeat
from torchtitan_lite.core.devices import Device
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.folders import REFERENCES, JobFolders
from torchtitan_lite.core.manifest import Expect, JobManifest, Manifest, ReferenceLink, Tolerance
from torchtitan_lite.launch.accelerate import accelerate_launch
from torchtitan_lite.launch.command import torchrun_command
from torchtitan_lite.launch.compile_cache import WARM_UP, missing_compiler, missing_redis
from torchtitan_lite.launch.job import Job
from torchtitan_lite.launch.slurm import sbatch_options
from torchtitan_lite.probe.context import ProbeSettings
from torchtitan_lite.results.output_folder import OwnedFolder
from torchtitan_lite.runner.options import DEFAULT_STALL_TIMEOUT, DEFAULT_TIMEOUT, RunOptions
from torchtitan_lite.runner.tapes import Tapes, room
from torchtitan_lite.simulated_gpu import COUNT_VARIABLE
from torchtitan_lite.suite.loading import matches_chain
from torchtitan_lite.suite.model import Selection, TestDefinition
from torchtitan_lite.suite.shards import estimated_cost

if TYPE_CHECKING:  # It imports numpy, which a run of only reused passes should not wait for.
    from torchtitan_lite.evidence.load import Evidence
    from torchtitan_lite.runner.against.sides import Side

Role = Literal["selected", "named", "derived"]
"""A selected test; one that only `matches` names; or one that the runner made up, which only has to train."""


@dataclass(eq=False)
class PlannedTest:
    """A node of the plan: jobs in a row that share a folder. Its verdict waits for its references and its repeats."""

    definition: TestDefinition
    folder: Path
    relative_folder: str
    device: Device
    trainer: TrainerPlan
    label: str
    """What messages call it when it is a reference."""
    role: Role
    references: dict[Literal["matches", "resume", "unchanged"], "PlannedTest"] = field(default_factory=dict)
    """By the check that uses each."""
    dependents: list["PlannedTest"] = field(default_factory=list)
    """The tests that it is a reference of."""
    repeats: list["PlannedTest"] = field(default_factory=list)
    """Those of itself and of its references that its checks have asked for."""
    why_no_reference: str | None = None
    source: "PlannedTest | None" = None
    """The test that it repeats."""
    source_job: str | None = None
    """The id of that test's first job."""
    controls: Controls = field(default_factory=Controls)
    against: "Side | None" = None
    """Its part in a comparison with another revision."""
    retries_used: int = 0
    """How often it has been started again."""
    device_library: str | None = None
    """The built device, once a test on simulated GPUs is about to run."""

    @property
    def waits_for(self) -> list["PlannedTest"]:
        return [*self.references.values(), *self.repeats]

    @property
    def is_selected(self) -> bool:
        return self.role == "selected"

    @property
    def is_script_resume(self) -> bool:
        """Whether several jobs of a script must train the same as a reference of one job."""
        if same := self.source or (self.against and self.against.new_side):
            return same.is_script_resume
        has_unknown_steps = len(self.trainer.jobs) > 1 and self.trainer.jobs[0].steps is None
        return has_unknown_steps and any(len(one.trainer.jobs) == 1 for one in self.references.values())

    @property
    def is_taped(self) -> bool:
        """Whether it is a script that is compared with one rank."""
        is_asked = self.definition.reference_args is not None and self.role != "derived"
        return is_asked and not (self.references.keys() & {"matches", "resume"} or self.why_no_reference)

    @property
    def record_state(self) -> bool:
        """Both sides of a resume record their whole state at each step."""
        test = self.source or self
        test = (test.against and test.against.new_side) or test
        is_unbroken_run = any(one.is_script_resume or one.references.get("resume") is test for one in test.dependents)
        return is_unbroken_run or test.is_script_resume or "resume" in test.references

    @property
    def owners(self) -> list[TestDefinition]:
        """The tests whose timeouts and resources it has."""
        if self.source:
            return self.source.owners
        return [one.definition for one in self.dependents] if self.role == "derived" else [self.definition]

    @property
    def repeat_folders(self) -> dict[Repeat, str]:
        """The built-in trainer is not isolated, so it must save inside the test's folder."""
        if self.source or not all(self.folder in path.parents for path in self.trainer.checkpoint_folders):
            return {}
        attempt = f"-{self.retries_used + 1}" if self.retries_used else ""
        return {kind: f"{REFERENCES}/{self.name}@{kind}{attempt}" for kind in get_args(Repeat)}

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def gpus_needed(self) -> int:
        return max(one.gpus for one in (self.definition, *self.definition.setup_tests)) if self.device == "cuda" else 0


def plan_tests(selection: Selection, out: Path, device: Device, most_gpus: int | None = None) -> list[PlannedTest]:
    """The selected tests that are not skipped, in order, and then their references.

    A test runs on the CPU if it, or a test that it is compared with, needs more GPUs than `most_gpus`.
    """
    definitions = {**selection.references, **{definition.name: definition for definition in selection.tests}}
    planned: dict[tuple[str, Device], PlannedTest] = {}
    unlinked: list[PlannedTest] = []

    def add(definition: TestDefinition, label: str, on: Device, role: Role) -> PlannedTest:
        while role == "derived" and definition.name in definitions:  # The two would share a folder.
            definition = replace(definition, name=f"{definition.name}+")
        key = definition.name, on
        if key not in planned:
            if on != device and role != "selected":  # The same reference may run on GPUs too.
                definition = replace(definition, name=f"{definition.name}@{on}")
            relative = definition.name if role == "selected" else f"{REFERENCES}/{definition.name}"
            own: Device = "simulated" if on == "cpu" and definition.cuda_on_cpu else on
            trainer = adapter_for(definition).plan(definition, out / relative, own)
            planned[key] = PlannedTest(definition, out / relative, relative, own, trainer, label, role)
            if role != "derived":
                unlinked.append(planned[key])
        return planned[key]

    for definition in selection.tests:
        if not definition.skip:
            chain = (definition, *matches_chain(definition, definitions))
            gpus = max(one.gpus for test in chain for one in (test, *test.setup_tests))
            add(definition, definition.name, "cpu" if most_gpus and gpus > most_gpus else device, "selected")
    for test in unlinked:  # The list grows as named references are added.
        definition = test.definition
        on = "cpu" if test.device == "simulated" != device else test.device  # A reference has its own `cuda_on_cpu`.
        if definition.resume_at:
            test.references["resume"] = add(_unbroken(definition), "the unbroken run", on, "derived")
        if definition.matches:
            test.references["matches"] = add(definitions[definition.matches], definition.matches, on, "named")
        elif definition.expect.steps != 0 and not definition.fake_world:
            derived = adapter_for(definition).derive_reference(definition)
            if isinstance(derived, NoReference):
                test.why_no_reference = derived.why
            else:
                test.references["matches"] = add(derived, "one rank", on, "derived")
        for reference in test.references.values():
            reference.dependents.append(test)
    return list(planned.values())


def plan_repeat(test: PlannedTest, evidence: "Evidence", kind: Repeat, relative: str, tapes: Tapes) -> PlannedTest:
    """The test's jobs again under a control, planned from what they recorded. It changes none of the user's files."""
    definition = test.definition
    definition = replace(_plain(definition), name=relative.removeprefix(f"{REFERENCES}/"), writes=())
    if kind == "float64":
        controls = Controls(float64=True)
    elif kind == "perturbation":
        definition = replace(definition, resume_at=())
        controls = Controls(perturbation=True, stop=min(max(len(evidence.training.steps), 2), 4))
    elif kind == "random_state":
        controls = Controls(restored_steps=tuple(job.steps[0].number - 1 for job in evidence.jobs[1:]))
    elif kind == "again":
        controls = Controls(lines_below=test.against.manifest.root if test.against else None)
    elif kind == "taped":
        definition, controls = _with_tape(definition, evidence, relative, tapes)
    else:
        definition = replace(definition, replay=test.definition.replay)
        stops_early = len(evidence.jobs) == 1 and definition.replay_steps < len(evidence.training.steps)
        controls = Controls(replay_steps=definition.replay_steps, stop=definition.replay_steps if stops_early else None)
    return replace(
        test,
        definition=definition,
        folder=evidence.out / relative,
        relative_folder=relative,
        trainer=adapter_for(definition).plan(definition, evidence.out / relative, test.device),
        role="derived",
        references={},
        dependents=[],
        repeats=[],
        source=test,
        source_job=evidence.jobs[0].outcome.job_id,
        controls=controls,
        retries_used=0,
    )


def _with_tape(
    definition: TestDefinition, test: "Evidence", relative: str, tapes: Tapes
) -> tuple[TestDefinition, Controls]:
    """The job that writes a tape, or one that is fed from it. The folder's name ends in its precision and its feed."""
    from torchtitan_lite.evidence.one_rank import FLOAT64, feed_named

    base = test.manifest.repeats["taped"]
    variant = relative.removeprefix(base).split(".")[1:]
    tape = tapes.folder(test.manifest.name, base + FLOAT64 * (FLOAT64 in variant))
    ranks = len(test.jobs[0].ranks)
    controls = Controls(
        stop=len(test.training.steps),
        float64=FLOAT64 in variant,
        tape=str(tape),
        tape_bytes=room(tape) // ranks,
        syncs_batch_norm=len(test.jobs[0].batches.grid.data_parallel[0]) == ranks,
    )
    # A script that resumes by itself must not find what the other job of the pair has saved.
    definition = replace(definition, private=True, hooks=())
    for name in (name for name in variant if name != FLOAT64):
        feed = feed_named(test, name)
        runs = ((*definition.runs[0], *(definition.reference_args or ()), *feed.args),)
        env = {**definition.env, **({COUNT_VARIABLE: "1"} if COUNT_VARIABLE in definition.env else {})}
        definition = replace(definition, runs=runs, ngpu=1, nnodes=1, env=env)
        controls = replace(controls, is_fed=True, joins_batches=feed.joins)
    return definition, controls


def _unbroken(test: TestDefinition) -> TestDefinition:
    """The same test, never stopped."""
    return replace(_plain(test), name=f"{test.name}-unbroken", resume_at=(), resume_args=())


def _plain(test: TestDefinition) -> TestDefinition:
    """The same jobs, with nothing asked of them."""
    test = replace(test, matches=None, xfail=None, reference=False, profile=False, replay=False)
    return replace(test, checks=(), fail_on=(), expect=Expect(), tolerance=Tolerance())


def refuse_what_cannot_run(tests: Sequence[PlannedTest], options: RunOptions) -> None:
    """Raise `UsageError` before any rank starts, for what this machine or this output folder rules out."""
    is_local = options.launcher != "slurm"
    for test in tests:
        definition = test.definition
        OwnedFolder(options.out, test.relative_folder).refuse_if_foreign()
        adapter_for(definition).refuse_stale_files(definition, test.folder)
        if is_local and definition.nnodes > 1:
            raise UsageError(f"test {test.name!r} spans {definition.nnodes} nodes, and needs --launcher slurm")
        if options.device == "cuda" and test.device != "cuda" and definition.gpus > options.ngpu:
            raise UsageError(f"test {test.name!r} needs {definition.gpus} GPUs, and --ngpu is {options.ngpu}; raise it")
        if definition.remote_cache and not definition.program.python and (problem := missing_redis()):
            raise UsageError(f"{definition.origin}: {problem}")
        _accelerate_env(definition)
        if not is_local:
            sbatch_options(definition.slurm, f"test {test.name!r}")
    compiling = [test.name for test in tests if test.trainer.compiles == "yes"]
    if compiling and is_local and (problem := missing_compiler()):
        raise UsageError(f"{problem}. These tests need it: {', '.join(compiling)}")


def _accelerate_env(test: TestDefinition) -> dict[str, str]:
    if not test.accelerate:
        return {}
    return accelerate_launch(test.accelerate_args, test.accelerate_config, test.program.python, test.cwd).env


def start_priorities(tests: Sequence[PlannedTest]) -> dict[PlannedTest, float]:
    """Longest first, but one-rank references before that, so that each test can be judged as soon as it ends.

    Tests that compile all wait for the compiler's warm-up, which keeps one core busy. So the longest of them starts
    at once, and the others start after the longer half of all tests.
    """
    costs = {test: estimated_cost(test.definition) + test.trainer.extra_cost for test in tests}
    middle = median(costs.values())
    compiling = sorted((test for test in tests if test.trainer.compiles != "no"), key=costs.__getitem__)
    first = [*compiling[-1:], *(test for test in tests if test.role == "derived" and test.definition.ngpu == 1)]
    return costs | {test: min(costs[test], middle) for test in compiling} | dict.fromkeys(first, math.inf)


def with_failures_first(priorities: dict[PlannedTest, float], failed: frozenset[str]) -> dict[PlannedTest, float]:
    """A verdict waits for the test's references, so those start first too."""
    first = [one for test in priorities if test.name in failed for one in (test, *test.references.values())]
    others = {test: min(priority, sys.float_info.max) for test, priority in priorities.items()}
    return others | dict.fromkeys(first, math.inf)


def build_jobs(test: PlannedTest, options: RunOptions, gpus: Sequence[str] = ()) -> list[Job]:
    definition = test.definition
    owners, compared = test.owners, test.source if test.controls.float64 and test.source else test
    timeout = max(options.timeout or owner.timeout or DEFAULT_TIMEOUT for owner in owners)
    stall_timeout = max(options.stall_timeout or owner.stall_timeout or DEFAULT_STALL_TIMEOUT for owner in owners)
    warms_up = test.trainer.compiles != "no" and not definition.cold_compile_cache and not missing_compiler()
    probe = ProbeSettings(
        profile=definition.profile,
        deterministic=definition.deterministic,
        record_state=test.record_state,
        record_layers=bool(test.controls.tape or test.against)
        or any("matches" in other.references for other in (compared, *compared.dependents)),
        hooks=definition.hooks,
        shards=dict(definition.shards),
    )
    controls = replace(test.controls, seed=definition.seed, moves=definition.moves, fake_world=test.trainer.fake_world)
    return [
        Job(
            name=test.name,
            folders=JobFolders(OwnedFolder(options.out, test.relative_folder).staging, number),
            cwd=definition.cwd,
            ngpu=definition.ngpu,
            script=test.trainer.script,
            module=test.trainer.module,
            args=job.args,
            env={**_accelerate_env(definition), **definition.env},
            device=test.device,
            gpus=tuple(gpus),
            device_library=test.device_library,
            nnodes=definition.nnodes,
            python=definition.program.python,
            timeout=timeout,
            stall_timeout=stall_timeout,
            probe=replace(probe, controls=replace(controls, stop=controls.stop or job.max_steps)),
            slurm=owners[0].slurm,
            writes=definition.writes,
            preload=definition.preload,
            auto_preload=definition.auto_preload,
            learns_imports=definition.learns_imports,
            plain_fork=adapter_for(definition).plain_fork,
            warm_up=(WARM_UP,) if warms_up else (),
        )
        for number, job in enumerate(test.trainer.jobs, 1)
    ]


def build_manifest(test: PlannedTest, jobs: Sequence[Job], options: RunOptions) -> Manifest:
    definition, trainer = test.definition, test.trainer
    inside = [path for path in trainer.checkpoint_folders if test.folder in path.parents]
    no_compiler = missing_compiler() if trainer.compiles == "maybe" and options.launcher != "slurm" else None
    return Manifest(
        name=test.name,
        adapter=adapter_for(definition).name,
        ngpu=definition.ngpu,
        device=test.device,
        requires_device=options.requires_gpus,
        jobs=[
            JobManifest(
                overrides=list(plan.overrides),
                command=torchrun_command(job),
                steps=None if plan.steps is None else (plan.steps.start, plan.steps.stop),
                settings=plan.settings,
            )
            for plan, job in zip(trainer.jobs, jobs, strict=True)
        ],
        is_derived=test.role == "derived",
        references=[
            ReferenceLink(check=check, label=reference.label, folder=reference.relative_folder)
            for check, reference in test.references.items()
        ],
        repeats=test.repeat_folders,
        repeat_of=test.source_job,
        against=test.against.manifest if test.against else None,
        why_no_reference=test.why_no_reference,
        reference_args=list(definition.reference_args or ()) if test.is_taped else None,
        first_feeds=dict(options.watch.feeds.get(test.name, {})) if options.watch else {},
        if_comparable=definition.if_comparable,
        resume_at=list(definition.resume_at),
        is_script_resume=test.is_script_resume,
        replicas=definition.replicas,
        shards=dict(definition.shards),
        replay_steps=definition.replay_steps,
        expect=definition.expect,
        tolerance=definition.tolerance,
        fail_on=list(definition.fail_on),
        ignore=list(definition.ignore),
        allow_unchecked=list(definition.allow_unchecked),
        xfail=definition.xfail,
        user_checks=list(definition.checks),
        cwd=str(definition.cwd),
        keeps_checkpoints=options.keep == "all",
        checkpoint_folders=[path.relative_to(test.folder).as_posix() for path in inside],
        divisors=dict(trainer.divisors),
        hidden_precisions=list(trainer.hidden_precisions),
        fake_world=definition.fake_world,
        description=definition.description,
        tags=list(definition.tags),
        features=list(trainer.features),
        suite_file=str(definition.suite_file) if definition.suite_file else None,
        suite_line=definition.suite_line,
        rerun=rerun_command(definition, options),
        warnings=[*trainer.warnings, *filter(None, [no_compiler])],
    )


def rerun_command(definition: TestDefinition, options: RunOptions) -> str | None:
    return shlex.join([*options.rerun, "--test", definition.name]) if options.rerun else None
