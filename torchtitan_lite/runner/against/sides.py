"""Adds each selected test's old side to the plan: the same test on another revision, or under another interpreter."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from torchtitan_lite.adapters import adapter_for
from torchtitan_lite.core.errors import UsageError, did_you_mean
from torchtitan_lite.core.file_access import Access
from torchtitan_lite.core.folders import REFERENCES
from torchtitan_lite.core.manifest import AgainstManifest, SourceEvidence
from torchtitan_lite.core.text import name_list
from torchtitan_lite.results.model import OldSide
from torchtitan_lite.runner.against.checkout import Checkout
from torchtitan_lite.runner.against.git import GitError, Repository
from torchtitan_lite.runner.against.interpreters import interpreter, is_current
from torchtitan_lite.runner.against.sources import Sources
from torchtitan_lite.runner.options import Against
from torchtitan_lite.runner.plan import PlannedTest, _plain
from torchtitan_lite.suite.model import Selection, TestDefinition


@dataclass(frozen=True)
class Side:
    """What a planned test is in a comparison of two sides."""

    manifest: AgainstManifest
    sources: Sources | None
    copies: Mapping[str, str] = field(default_factory=dict)
    new_side: PlannedTest | None = None
    """Set on an old side."""

    @property
    def checkout(self) -> Checkout | None:
        """That of an old side."""
        return self.sources.old if self.sources and self.new_side else None

    def evidence(self, accesses: Sequence[Access]) -> SourceEvidence | None:
        return self.sources.evidence(accesses, self.new_side is not None, self.copies) if self.sources else None


class Sides:
    def __init__(self, against: Against, sources: Sources | None, python: str | None = None) -> None:
        """`python` is the new side's interpreter."""
        self._against, self._sources = against, sources
        self._copies: dict[str | None, dict[str, str]] = {}
        commit, name = sources.old.commit if sources else "", against.revision or ""
        revision = commit[:7] if commit.startswith(name) else f"{name} ({commit[:7]})"
        label = " under ".join(filter(None, [revision, against.python]))
        packages = {}
        if against.python:
            old, new = interpreter(against.python).packages, interpreter(python).packages
            packages = {
                name: (old.get(name), new.get(name)) for name in sorted({*old, *new}) if old.get(name) != new.get(name)
            }
        self.description = OldSide(label=label, commit=commit or None, python=against.python, packages=packages)

    @staticmethod
    def of(against: Against, selection: Selection, out: Path) -> "Sides":
        """The working tree is the new side."""
        python = next((test.program.python for test in selection.tests), None)
        if not against.revision:
            return Sides(against, None, python)
        repository = find_repository(selection.tests, "--against")
        commit = repository.merge_base(against.revision, "--against")
        return Sides(against, Sources(Checkout(repository, commit, out), None), python)

    @property
    def notices(self) -> list[str]:
        if self._against.python:
            return [f"Packages that differ: {name_list(self.description.package_changes, 8) or 'none'}."]
        is_same = self._sources and not self._sources.changed
        return (
            [f"No file differs from {self.description.label}, so each test is compared with itself."] if is_same else []
        )

    def new_selection(self, selection: Selection) -> Selection:
        """On the new side's revision, if that is not the working tree. Raises `UsageError` if it lacks a program."""
        if not self._sources or not (checkout := self._sources.new):
            return selection
        references = {name: self._on(checkout, test) for name, test in selection.references.items()}
        return replace(
            selection, tests=tuple(self._on(checkout, test) for test in selection.tests), references=references
        )

    def add_to_plan(self, tests: list[PlannedTest], selection: Selection, out: Path) -> None:
        definitions = {test.name: test for test in selection.tests}
        _refuse_unknown_globs(self._against.accept, [*definitions, *selection.left_out])
        for test in [test for test in tests if test.is_selected]:
            definition = test.definition
            if definition.fake_world:
                raise UsageError("--fake-world trains nothing, so there is nothing to compare; leave it out")
            if definition.xfail or definition.expect.steps == 0:
                continue
            manifest = AgainstManifest(
                label=self.description.label,
                is_accepted=any(_is_named(test.name, glob) for glob in self._against.accept),
                root=str(self._sources.old.root) if self._sources else None,
                packages=self.description.package_changes,
            )
            test.against = Side(manifest, self._sources, self._copies_for(definition))
            try:
                tests.append(old := self._old_side(test, definitions[test.name], manifest, out))
            except UsageError as error:
                manifest.why_new = str(error)
                continue
            test.references["unchanged"] = old

    def _old_side(self, test: PlannedTest, today: TestDefinition, manifest: AgainstManifest, out: Path) -> PlannedTest:
        """Raises `UsageError` with the reason why the old revision has no such test."""
        python = self._against.python or today.program.python
        definition = replace(today, program=replace(today.program, python=python), writes=())
        definition = self._on(self._sources.old, definition) if self._sources else definition
        definition = replace(_plain(definition), name=f"{test.name}@old")
        relative = f"{REFERENCES}/{definition.name}"
        trainer = adapter_for(definition).plan(definition, out / relative, test.device)
        old = PlannedTest(definition, out / relative, relative, test.device, trainer, manifest.label, "derived")
        if not old.repeat_folders:
            raise UsageError("it would write over checkpoints outside the test's folder")
        old.against = Side(manifest, self._sources, self._copies_for(definition), new_side=test)
        old.dependents.append(test)
        manifest.has_other_arguments = _words(definition) != _words(test.definition)
        return old

    def _on(self, checkout: Checkout, test: TestDefinition) -> TestDefinition:
        definition = checkout.definition(test, self._against)
        if isinstance(definition, str):
            if self._sources and self._sources.new is None:
                raise UsageError(definition)
            definition = checkout.relocated(test)  # A bisection may go back to before the test was written.
        for path in filter(None, (definition.program.script, definition.program.config, definition.cwd)):
            if not path.exists():
                raise UsageError(f"it has no {os.path.relpath(path, checkout.path)}")
        copies = self._copies_for(test).items()
        # A copy that differs from the working tree may be another version, which the new side uses as it is.
        current = [copy for copy in copies if is_current(*copy, checkout.root, checkout.working_files)]
        return replace(definition, moves=checkout.moves(current))

    def _copies_for(self, test: TestDefinition) -> dict[str, str]:
        """Under --against-python, what that interpreter has installed is the old side as it stands."""
        python = test.program.python
        if self._sources is None or (python and python == self._against.python):
            return {}
        if python not in self._copies:
            old, asked = self._sources.old, interpreter(python)
            tracked = {f"{old.root}/{name}" for name in old.working_files}
            sides = (old.path, old.files), (old.root, old.working_files)
            self._copies[python] = dict(copy for root, files in sides for copy in asked.copies(root, files, tracked))
        return self._copies[python]


def find_repository(tests: Sequence[TestDefinition], flag: str) -> Repository:
    """That of the working directory, as for git itself, unless only the tests' own files are in one."""
    files = [file for test in tests for file in (test.program.script, test.program.config) if file]
    places = list(dict.fromkeys([*(file.resolve().parent for file in files), *(test.cwd.resolve() for test in tests)]))
    found, errors = [], []
    for folder in dict.fromkeys([Path.cwd(), *places]):
        try:
            found.append(repository := Repository.around(folder))
        except GitError as error:
            errors.append(error)
            continue
        if any(place.is_relative_to(repository.root) for place in places):
            return repository
    if not found:
        raise UsageError(f"{flag} needs a git repository around the working directory or the script; {errors[0]}")
    return found[0]


def _is_named(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


def _refuse_unknown_globs(globs: Sequence[str], names: Sequence[str]) -> None:
    for glob in globs:
        if not any(_is_named(name, glob) for name in names):
            hint = did_you_mean(glob, names) or "; `titan-test list` shows the tests"
            raise UsageError(f"--accept: no test is named {glob!r}{hint}")


def _words(test: TestDefinition) -> list[str]:
    tree, copy = test.moves[0] if test.moves else ("", "")
    return [word.replace(copy, tree) for word in (*test.all_args, *map("=".join, sorted(test.env.items())))]
