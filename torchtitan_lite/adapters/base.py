"""The interface of an adapter. Loading and listing tests use it, so this module imports nothing slow."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from torchtitan_lite.launch.tool import RunTool
from torchtitan_lite.suite.model import TestDefinition

_PLACEHOLDER = re.compile(r"\{(output_dir|ngpu)\}")


@dataclass(frozen=True)
class JobPlan:
    overrides: tuple[str, ...]
    """As reports show them."""
    args: tuple[str, ...]
    """All that follows the script or module on the command line."""
    steps: range | None = None
    """The trainer's own step numbers, where they are known."""
    max_steps: int | None = None
    """For a trainer that the probe has to stop: the test's step after which it does."""
    settings: dict[str, Any] = field(default_factory=dict)
    """JSON that the manifest stores for the adapter's own checks."""


@dataclass(frozen=True)
class TrainerPlan:
    """How one test runs on its trainer. `divisors` and `hidden_precisions` are explained in `Manifest`."""

    jobs: Sequence[JobPlan]
    script: Path | None = None
    module: str | None = None
    compiles: Literal["no", "maybe", "yes"] = "no"
    """With `maybe` it gets the compiler's warm-up. With `yes` it is also refused without a C++ compiler."""
    features: Sequence[str] = ()
    warnings: Sequence[str] = ()
    checkpoint_folders: Sequence[Path] = ()
    divisors: Mapping[str, int] = field(default_factory=dict)
    hidden_precisions: Sequence[str] = ()
    extra_cost: float = 0.0
    """What `estimated_cost` cannot tell from the overrides."""
    fake_world: int | None = None
    """The ranks of `--fake-world`, for a trainer that needs the probe to fake its process group."""


@dataclass(frozen=True)
class NoReference:
    why: str | None
    """None for a test that needs no reference."""


class Adapter(ABC):
    name: ClassVar[str]
    preload: ClassVar[tuple[str, ...]] = ()
    """Modules that the warm server imports before it forks ranks."""
    plain_fork: ClassVar[bool] = False
    """See `Job.plain_fork`."""
    checks: ClassVar[str | None] = None
    """A module that registers the checks of this trainer alone."""

    @abstractmethod
    def validate(self, test: TestDefinition) -> str | None:
        """Raise `UsageError` for a test that can run nowhere. Return what this machine lacks to run it, if anything."""

    @abstractmethod
    def plan(self, test: TestDefinition, folder: Path, device: str) -> TrainerPlan:
        """The jobs of a valid test, with `resume_at` spelled out."""

    @abstractmethod
    def derive_reference(self, test: TestDefinition) -> TestDefinition | NoReference:
        """The reference of a test that names none. Tests that can share one get equal definitions."""

    def fake_world_jobs(self, test: TestDefinition, ranks: int) -> tuple[tuple[str, ...], ...]:
        """Each job's overrides under `--fake-world`. By default only the first runs, since it saves nothing."""
        return test.runs[:1]

    def refuse_stale_files(self, test: TestDefinition, folder: Path) -> None:  # noqa: B027
        """Raise `UsageError` if files of an earlier run, outside the test's folder, would change what it trains."""

    def read_output_files(self, plan: TrainerPlan, run_tool: RunTool) -> list[dict[str, Any]]:
        """For each job, JSON with what the adapter's checks need from files that may be deleted or left behind."""
        return []


def fill_placeholders(test: TestDefinition, overrides: Sequence[str], folder: Path) -> tuple[str, ...]:
    """The suite's `args`, then the overrides. Braces other than `{output_dir}` and `{ngpu}` stay text."""
    values = {"output_dir": str(folder), "ngpu": str(test.fake_world or test.ngpu)}
    return tuple(_PLACEHOLDER.sub(lambda match: values[match[1]], arg) for arg in (*test.program.args, *overrides))
