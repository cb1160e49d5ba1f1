"""The event stream that feeds live reporters. Events arrive one at a time, from any thread."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torchtitan_lite.results.model import RunResult, TestResult


@dataclass(frozen=True)
class RunStarted:
    out: Path
    device: str
    tests: int


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class JobsStarted:
    """The ranks of a test, or of a reference, are starting."""

    name: str
    ngpu: int
    is_reference: bool = False


@dataclass(frozen=True)
class JobProgressed:
    name: str
    phase: str
    step: int


@dataclass(frozen=True)
class JobsEnded:
    """Its ranks are gone. A test's verdict follows once its references have ended too."""

    name: str


@dataclass(frozen=True)
class RankOutput:
    """One line of a rank's log, sent only under `--verbose`."""

    name: str
    rank: int
    line: str


@dataclass(frozen=True)
class TestJudged:
    result: TestResult


@dataclass(frozen=True)
class RunFinished:
    out: Path
    result: RunResult


Event = RunStarted | Notice | JobsStarted | JobProgressed | JobsEnded | RankOutput | TestJudged | RunFinished
Listener = Callable[[Event], None]
