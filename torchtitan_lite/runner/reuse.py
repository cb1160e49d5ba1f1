"""Decides which earlier passes are still valid, for `--changed` and `--last-failed`.

A pass is never reused if an input changed while the test ran, or if the test read a path that holds a secret.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from torchtitan_lite.adapters import adapter_for
from torchtitan_lite.core import folders
from torchtitan_lite.core.devices import Device
from torchtitan_lite.core.errors import DamagedEvidence, UsageError
from torchtitan_lite.core.file_access import Access
from torchtitan_lite.core.manifest import load, save
from torchtitan_lite.core.secrets import hide, secret_values
from torchtitan_lite.launch.command import torchrun_command
from torchtitan_lite.results.model import Environment, ReferenceRun, RunResult, TestResult
from torchtitan_lite.results.output_folder import OwnedFolder
from torchtitan_lite.runner.against.checkout import Checkout
from torchtitan_lite.runner.inputs import (
    MOST_FILES,
    Disk,
    Input,
    Kind,
    TooManyFiles,
    digest,
    inputs_of,
    relevant_variables,
    variable_hints,
)
from torchtitan_lite.runner.options import RunOptions
from torchtitan_lite.runner.plan import PlannedTest, build_jobs, plan_tests
from torchtitan_lite.runner.project import SOURCE_SUFFIXES, Tree, project_roots, read_tree
from torchtitan_lite.runner.variables import filled_texts
from torchtitan_lite.suite.loading import matches_chain
from torchtitan_lite.suite.model import Selection, TestDefinition

_NO_EFFECT_ON_A_VERDICT = frozenset({"description", "tags", "matrix", "suite_file", "suite_line", "written"})
_OF_A_CI_JOB = re.compile(
    r"(GITHUB|GITLAB|CI|ACTIONS|RUNNER|BUILDKITE)_|(HOSTNAME|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID)$"
)


def definition_digest(definition: TestDefinition) -> str:
    """A key that is newer than version 2 of the folders counts only when it is set, so their digests still match."""
    newer = {"allow_unchecked", "writes", "checked_gradients", "seed", "moves"}
    newer |= {"accelerate", "accelerate_args", "auto_preload", "learns_imports", "private"}
    fields = {**vars(definition), "checked_gradients": definition.expect.checked_gradients}
    newer |= {"shards", "setup", "setup_tests"}
    left_out = _NO_EFFECT_ON_A_VERDICT | {name for name in newer if not fields[name]}
    left_out |= {"reference_args"} if definition.reference_args is None else set()
    kept = ((name, value) for name, value in fields.items() if name not in left_out)
    return digest({name: sorted(value.items()) if isinstance(value, Mapping) else value for name, value in kept})


def definition_digests(selection: Selection, device: str) -> dict[str, str]:
    """By name, for each test that can run. A digest covers the test's references and the device too."""
    by_name = {**selection.references, **{test.name: test for test in selection.tests}}
    own = {name: definition_digest(test) for name, test in by_name.items()}
    return {
        test.name: digest(device, [own[one.name] for one in (test, *matches_chain(test, by_name))])
        for test in selection.tests
        if not test.skip
    }


def earlier_passes(last: RunResult) -> dict[str, str]:
    """By name, the digest of each test that `--last-failed` may leave out. Version 1 stored no digests."""
    passed = (test.name for test in last.tests if test.status in ("passed", "flaky", "xfailed"))
    return {name: last.definitions.get(name, "") for name in (*last.passed_earlier, *passed)}


def still_valid_passes(last: RunResult, selection: Selection, options: RunOptions, device: Device) -> dict[str, str]:
    """Those earlier passes whose tests are still defined as they were."""
    passes, now = earlier_passes(last), definition_digests(selection, device)
    if last.folder_version < 2:  # The stored commands show the program, its arguments and its variables.
        stored = {test.name: [job.command for job in test.jobs] for test in last.tests}
        for test in plan_tests(selection, options.out.absolute(), device):
            commands = [torchrun_command(job) for job in build_jobs(test, options)]
            if test.is_selected and test.name in passes and stored.get(test.name) == commands:
                passes[test.name] = now[test.name]
    return {name: earlier for name, earlier in passes.items() if now.get(name, earlier) == earlier}


class StoredPass(BaseModel):
    """`reuse.json`: a passed test's result, and all that it depended on."""

    version: Literal[2] = 2
    """A pass of version 1 did not cover the project, and is not reused."""
    settings: dict[str, str]
    """Digests, by what a message calls each."""
    recorded: list[str]
    """The optional records that the probe wrote, which depend on what else was selected."""
    variables: dict[str, str]
    projects: dict[str, str]
    """By root, the digest of each tree."""
    inputs: list[tuple[Kind, str, str]]
    """What the jobs read or name, also outside those trees: the kind, the path and the digest of each."""
    references: dict[str, str]
    """By folder, the `stamp` of the pass that this one was compared with."""
    why_incomplete: str | None
    """Why the inputs are not all known."""
    without_sources: dict[str, str] | None = None
    """What `--watch` compares after a save, in place of `projects`."""
    why_edited: str | None = None
    """A source file changed while the test ran. `--watch` minds that only if it is among the inputs."""
    result: TestResult

    @property
    def stamp(self) -> str:
        return digest(self.settings, self.projects, self.inputs, self.references)


class PassCache:
    """Stores each pass of a run in its test's folder, and finds those of earlier runs that are still valid."""

    def __init__(self, options: RunOptions, environment: Environment, disk: Disk, left_out: Sequence[Path]) -> None:
        """`left_out` are paths that do not count as part of a project."""
        self.reasons: dict[PlannedTest, str] = {}
        """Why a test that passed before has to run again."""
        self._options = options
        self._environment = environment
        self._disk = disk
        self._variables = relevant_variables()
        self._stamps: dict[PlannedTest, str] = {}
        self._found: dict[PlannedTest, TestResult | None] = {}
        self._left_out: list[Path | int] = [*left_out, options.out, 1, 2]  # The runner's output may go into a file.
        self._trees: dict[str, Tree | None] = {}
        self._stored: list[PlannedTest] = []
        self._read_by_repeats: dict[PlannedTest, list[Access]] = {}
        self._is_after_a_save = bool(options.watch and options.watch.is_after_a_save)

    def read_projects(self, tests: Iterable[PlannedTest]) -> None:
        """Call it before their jobs start."""
        for test in tests:
            self._projects(test)

    def _projects(self, test: PlannedTest) -> dict[str, Tree | None]:
        roots = [] if test.definition.moves else project_roots(test.definition)  # A revision's tree does not change.
        self._trees |= {root: read_tree(root, self._left_out, self._disk) for root in roots if root not in self._trees}
        return {root: self._trees[root] for root in roots}

    def doubt_if_edited(self) -> None:
        """Call it when the jobs are gone. A job may have seen an edit that is undone before the next run."""
        for root, before in self._trees.items() if self._stored else ():
            now = before and read_tree(root, self._left_out, self._disk)
            if before and (now is None or (now.digest, now.stamps) != (before.digest, before.stamps)):
                reason = f"{now.newest if now else root} changed during its last run"
                for test in (test for test in self._stored if root in project_roots(test.definition)):
                    with suppress(DamagedEvidence, OSError):
                        stored = load(StoredPass, test.folder / folders.REUSE)
                        forget_pass(test.folder)
                        stored.why_edited = _storable(reason, _secrets(test))
                        if now is None or _without_sources(now) != _without_sources(before):
                            stored.why_incomplete = stored.why_edited
                        save(stored, test.folder / folders.REUSE)
                        OwnedFolder(self._options.out, test.relative_folder).add_own([test.folder / folders.REUSE])

    def add_repeat(self, repeat: PlannedTest, accesses: Sequence[Access]) -> None:
        """A repeat may read source files that its test does not, as when one rank takes another branch."""
        roots = tuple(os.path.join(root, "") for root in project_roots(repeat.definition))
        out = os.path.join(os.path.realpath(self._options.out), "")
        reads = (one for one in accesses if one.kind == "read" and one.subject.endswith(SOURCE_SUFFIXES))
        self._read_by_repeats[repeat] = [
            one
            for one in reads
            if (real := os.path.realpath(one.subject)).startswith(roots) and not real.startswith(out)
        ]

    def store(self, test: PlannedTest, result: TestResult, accesses: Sequence[Access], users: Iterable[str]) -> None:
        """`users` are the user's own files in the test's folder. All else in there is the test's output."""
        definition = test.definition
        gaps = [access.subject for access in accesses if access.kind == "unseen"]
        if sum(access.kind == "start" for access in accesses) < definition.ngpu * len(test.trainer.jobs):
            gaps.append("a rank left no list of its files")
        if definition.remote_cache:
            gaps.append("it uses a remote cache")
        args = [arg for job in test.trainer.jobs for arg in job.args]
        accesses = [*accesses, *(one for repeat in test.repeats for one in self._read_by_repeats.get(repeat, ()))]
        found = inputs_of(accesses, filled_texts(definition, args), definition.cwd)
        if test.trainer.script:
            found.setdefault(Input("file", str(test.trainer.script)), False)
        if checkout := _checkout(test):
            found = checkout.outside_inputs(found)
        if len(found) > MOST_FILES:
            found = {}
            gaps.append("it reads too many files to compare")
        projects, secrets = self._projects(test), _secrets(test)
        gaps += [f"{root} holds too many files to compare" for root, tree in projects.items() if tree is None]
        own_folder, kept = os.path.join(os.path.realpath(test.folder), ""), set(users)
        inputs = []
        for one, is_generated in sorted(found.items()):
            real = os.path.join(os.path.realpath(one.path), "")
            if real.startswith(own_folder) and real[len(own_folder) : -1] not in kept:
                continue
            if one.kind in ("native", "listing") and any(
                tree and one.path in tree.folders for tree in projects.values()
            ):
                continue  # The tree covers the folder, and leaves out what the runner writes there.
            try:
                state = self._disk.state(one)
            except TooManyFiles:
                gaps.append(f"{one.path} holds too many files to compare")
                continue
            if self._disk.changed_during_run(state) and not is_generated:
                gaps.append(f"{one.path} changed during its last run")
            inputs.append((one.kind, _storable(one.path, secrets), state.digest))
        stored = StoredPass(
            settings=self._settings(test),
            recorded=self._recorded(test),
            variables=variable_hints(self._variables_of(test)),
            inputs=inputs,
            projects={_storable(root, secrets): tree.digest for root, tree in projects.items() if tree},
            without_sources={_storable(root, secrets): tree.without_sources for root, tree in projects.items() if tree},
            references={one.relative_folder: self._stamps.get(one, "") for one in test.references.values()},
            why_incomplete=_storable(gaps[0], secrets) if gaps else None,
            result=result,
        )
        self._stamps[test] = stored.stamp
        self._stored.append(test)
        save(stored, test.folder / folders.REUSE)

    def find(self, tests: Sequence[PlannedTest]) -> dict[PlannedTest, TestResult]:
        """The tests that need not run, with their stored results."""
        return {test: result for test in tests if (result := self._find(test))}

    def _find(self, test: PlannedTest) -> TestResult | None:
        if test not in self._found:
            rerun = [one.name for one in test.references.values() if not self._find(one)]
            self._found[test] = None
            for place in self._places(test):
                with suppress(DamagedEvidence, UsageError):
                    stored = load(StoredPass, place.folder / folders.REUSE)
                    if stored.result.status != "passed" and not self._is_after_a_save:
                        continue  # `--watch` stored it.
                    reason = self._change(place, stored)
                    if reason is None and not rerun:
                        vars(test).update(vars(place))  # The graph's edges lead to `test`.
                        self._stamps[test], self._found[test] = stored.stamp, stored.result
                        self.reasons.pop(test, None)
                        break
                    if self._is_after_a_save and not (reason and reason == stored.why_incomplete):
                        continue  # The user knows of the save.
                    self.reasons.setdefault(test, f"its reference {rerun[0]} runs" if rerun else str(reason))
        return self._found[test]

    def _places(self, test: PlannedTest) -> list[PlannedTest]:
        """A reference that this run leaves out may have passed as a selected test, in that test's folder."""
        if test.role != "named":
            return [test]
        folder = self._options.out / test.name
        trainer = adapter_for(test.definition).plan(test.definition, folder, test.device)
        return [replace(test, folder=folder, relative_folder=test.name, trainer=trainer), test]

    def _change(self, test: PlannedTest, stored: StoredPass) -> str | None:
        """The first reason to run the test again."""
        for name, now in self._settings(test).items():
            if stored.settings.get(name) != now:
                hints = set(variable_hints(self._variables_of(test)).items()) ^ set(stored.variables.items())
                return f"the variable {min(hints)[0]} changed" if name == "a variable" and hints else f"{name} changed"
        if stored.why_incomplete:
            return stored.why_incomplete
        if stored.why_edited and not self._is_after_a_save:
            return stored.why_edited
        if not set(self._recorded(test)) <= set(stored.recorded):
            return "another test needs more records of it"
        if stored.references != {one.relative_folder: self._stamps.get(one) for one in test.references.values()}:
            return "its reference changed"
        for kind, path, earlier in stored.inputs:
            with suppress(TooManyFiles):
                if self._disk.state(Input(kind, path)).digest == earlier:
                    continue
            return f"{path} changed"
        for root, tree in self._projects(test).items():
            before = (stored.without_sources or {}) if self._is_after_a_save else stored.projects
            digest_now = tree and (tree.without_sources if self._is_after_a_save else tree.digest)
            if tree is None or before.get(_storable(root, _secrets(test))) != digest_now:
                return _storable(f"{tree.newest if tree else root} changed", _secrets(test))
        if not OwnedFolder(self._options.out, test.relative_folder).is_intact():
            return "files of its folder changed"
        return None

    def _settings(self, test: PlannedTest) -> dict[str, str]:
        options, environment, definition = self._options, self._environment, test.definition
        flags = options.launcher, options.requires_gpus, options.timeout, options.stall_timeout, options.keep
        compared = {}
        if checkout := _checkout(test):
            compared = {"the revision": digest(checkout.tree), "an untracked file": digest(checkout.links)}
        elif test.against:
            compared = {"--against": digest(None if is_old_side(test) else test.against.manifest)}
        return {
            **compared,
            "its definition": digest(definition_digest(definition), definition.description, definition.tags),
            "its command": digest([job.args for job in test.trainer.jobs]),
            "a flag": digest(flags, options.compile_cache, sorted(options.slurm.items())),
            "the device": digest(test.device, environment.device_name, environment.platform),
            "a version": digest(environment.torchtitan_lite, environment.torch, environment.python),
            "a variable": digest(self._variables_of(test)),
        }

    def _variables_of(self, test: PlannedTest) -> dict[str, str]:
        """An old side is meant to outlast a push, and each CI job has other values for the service's variables."""
        return {
            name: value for name, value in self._variables.items() if not (_checkout(test) and _OF_A_CI_JOB.match(name))
        }

    def settle_old_sides(self, cached: Iterable[PlannedTest], result: RunResult) -> None:
        """Call it when the tests are judged. A cached old side's repeats belong to this run too."""
        verdicts = {test.name: test.change.verdict for test in result.tests if test.change}
        listed = {reference.folder for reference in result.references}
        for test in filter(is_old_side, [*cached, *self._stored]):
            if verdicts.get(test.dependents[0].name) == "not_repeatable":
                forget_pass(test.folder)  # It may depend on something that was not seen.
            for folder in set(test.repeat_folders.values()) - listed:
                if (self._options.out / folder / folders.MANIFEST).exists():
                    result.references.append(ReferenceRun(name=os.path.basename(folder), folder=folder))

    def _recorded(self, test: PlannedTest) -> list[str]:
        probe = asdict(build_jobs(test, self._options)[0].probe)
        return [name for name, value in probe.items() if value is True]


def _without_sources(tree: Tree) -> tuple[str, str]:
    return tree.without_sources, tree.other_stamps


def is_old_side(test: PlannedTest) -> bool:
    return bool(test.against and test.against.new_side)


def _checkout(test: PlannedTest) -> Checkout | None:
    return test.against.checkout if test.against else None


def _secrets(test: PlannedTest) -> list[str]:
    return secret_values({**os.environ, **test.definition.env}, test.definition.all_args)


def _storable(text: str, secrets: list[str]) -> str:
    """A path that this changes no longer matches its digest, so the test runs again."""
    return hide(text, secrets).encode(errors="replace").decode()


def forget_pass(folder: Path) -> None:
    (folder / folders.REUSE).unlink(missing_ok=True)
