"""Turns a selection into pieces of work: the tests, and the references that they need."""

from dataclasses import dataclass, field
from pathlib import Path

from torchtitan_lite.core.folders import REFERENCES
from torchtitan_lite.runner.references import one_rank_reference, unbroken_run, why_not_derived
from torchtitan_lite.suite.model import Selection, TestDefinition
from torchtitan_lite.suite.trainer_runs import TrainerRun, trainer_runs


@dataclass(eq=False)
class Work:
    """A test or a reference: jobs in a row that share a folder."""

    test: TestDefinition
    folder: Path
    runs: list[TrainerRun]
    is_selected: bool = False
    is_derived: bool = False
    """The runner made it up, so it only has to train."""
    label: str = ""
    """What a comparison calls it."""
    reference: "Work | None" = None
    why_no_reference: str | None = None
    unbroken: "Work | None" = None
    records_state: bool = False
    records_buffers: bool = False
    dependents: list["Work"] = field(default_factory=list)

    @property
    def relative_folder(self) -> str:
        return _relative_folder(self.test, self.is_selected)

    @property
    def needs(self) -> list["Work"]:
        return [work for work in (self.reference, self.unbroken) if work is not None]

    @property
    def compiles(self) -> bool:
        return any(run.config.training.compile for run in self.runs)


def plan_work(selection: Selection, out: Path) -> list[Work]:
    """The selected tests that are not skipped, in order, and then their references."""
    works: dict[tuple[str, bool], Work] = {}

    def add(test: TestDefinition, label: str, is_selected: bool = False, is_derived: bool = False) -> Work:
        key = test.name, is_derived
        if key not in works:
            folder = out / _relative_folder(test, is_selected)
            works[key] = Work(test, folder, trainer_runs(test, folder), is_selected, is_derived, label)
        return works[key]

    for test in selection.tests:
        if not test.skip:
            add(test, test.name, is_selected=True)
    for test in selection.references.values():
        add(test, test.name)
    for work in list(works.values()):
        test = work.test
        if test.matches:
            work.reference = works[test.matches, False]
            # Statistics such as a batch norm's depend on the number of ranks, so only a resume is held to them.
            if len(test.runs) > 1 and test.ngpu == work.reference.test.ngpu:
                work.records_buffers = work.reference.records_buffers = True
        elif test.expect.steps != 0 and (not work.runs or any(run.steps for run in work.runs)):
            work.why_no_reference = why_not_derived(test, work.runs)
            if work.why_no_reference is None:
                work.reference = add(one_rank_reference(test, work.runs), "one rank", is_derived=True)
        if test.resume_at:
            work.unbroken = add(unbroken_run(test), "the unbroken run", is_derived=True)
            work.records_state = work.unbroken.records_state = True
        for needed in work.needs:
            needed.dependents.append(work)
    return list(works.values())


def _relative_folder(test: TestDefinition, is_selected: bool) -> str:
    return test.name if is_selected else f"{REFERENCES}/{test.name}"
