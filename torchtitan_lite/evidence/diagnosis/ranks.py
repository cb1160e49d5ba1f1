"""What the diagnosis knows about each rank, and the phrases that describe it."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property

from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.live import Collective, Communication, Frame, LiveFolder, RankState
from torchtitan_lite.core.source_files import LIBRARY, PROBE
from torchtitan_lite.core.text import rank_list
from torchtitan_lite.results.model import DiagnosisKind, Place

NO_CULPRIT = "the evidence does not show which rank is at fault"
SAME_COLLECTIVES = "make every rank call the same collectives in the same order: look for a branch that only some take"

_FAULTHANDLER_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_MAIN_THREAD = re.compile(r"boot\.py|submitit|in run_as_worker")


@dataclass(frozen=True)
class Cause:
    kind: DiagnosisKind
    summary: str
    culprits: list[int] = field(default_factory=list)
    first_error: str | None = None
    evidence: tuple[str, ...] = ()
    fix: str | None = None
    at: "Rank | None" = None
    """The rank whose line shows the cause."""

    def adding(self, *evidence: str | None) -> "Cause":
        return replace(self, evidence=(*self.evidence, *filter(None, evidence)))


class Rank(RankState):
    """A rank of a job that has ended."""

    @cached_property
    def communication(self) -> Communication:
        return self.snapshot.communication if self.snapshot else self.progress.communication or Communication()

    @property
    def communication_is_known(self) -> bool:
        """False for a rank that was killed, or that could not answer the watchdog."""
        return bool(self.snapshot or self.progress.communication)

    def members(self, channel: str) -> list[int]:
        return self.communication.members.get(channel.partition("/")[0], [])

    def history(self, channel: str) -> list[Collective]:
        return self.communication.history.get(channel, [])

    def is_in(self, *functions: str) -> bool:
        return any(frame.function in functions for frame in self.frames)

    @cached_property
    def frames(self) -> list[Frame]:
        """The main thread's stack, outermost first, without the launcher's and the probe's frames."""
        stack = (
            (self.error and self.error.frames)
            or (self.snapshot and self.snapshot.frames)
            or self.progress.exit_frames
            or self._faulthandler_frames()
        )
        start = max((i for i, frame in enumerate(stack) if frame.function in ("run_rank", "run_as_worker")), default=0)
        return [frame for frame in stack[start:] if not PROBE.search(frame.file)]

    def _faulthandler_frames(self) -> list[Frame]:
        main_threads = [text for text in self.stack_text.split("\n\n") if _MAIN_THREAD.search(text)]
        found = _FAULTHANDLER_FRAME.findall((main_threads or [self.stack_text])[-1])
        return [Frame(file, int(line), function) for file, line, function in reversed(found)]

    @property
    def place(self) -> Place | None:
        """The innermost line of the user's own code."""
        users = [frame for frame in self.frames if not LIBRARY.search(frame.file)]
        trainers = [frame for frame in self.frames if "torchtitan_lite" in frame.file]
        for frame in (users or trainers or self.frames)[-1:]:
            return Place.parse(f"{frame.file}:{frame.line}", f"in {frame.function}" * (frame.function != "<module>"))
        return None

    @property
    def location(self) -> str | None:
        """Such as `train.py:88`."""
        return f"{place.file.rpartition('/')[2]}:{place.line}" if (place := self.place) else None

    @property
    def at(self) -> str:
        """Such as " in train.py:88", or nothing when the location is unknown."""
        return f" in {self.location}" if self.location else ""


def read_ranks(folders: JobFolders, world_size: int) -> list[Rank]:
    return [Rank(**vars(state)) for state in LiveFolder(folders).ranks(world_size)]


def describe_states(ranks: list[Rank]) -> str:
    """Such as "it is stuck in train.py:88" for one rank, or "ranks 0 and 1 are stuck in train.py:88"."""
    states: dict[str, list[int]] = {}
    for rank in ranks:
        states.setdefault(_state(rank), []).append(rank.rank)
    if len(ranks) == 1:
        return f"it {next(iter(states))}"
    return ", ".join(rank_list(group, state, state.replace("is ", "are ", 1)) for state, group in states.items())


def _state(rank: Rank) -> str:
    if rank.process.stopped:
        return f"is stopped by a signal{rank.at}"
    if rank.alive and rank.is_in("_shutdown"):
        return "is waiting for a thread that does not end"
    if rank.alive:
        return f"is stuck{rank.at}" if rank.location else f"is stuck in {rank.phase}"
    return f"exited with code {rank.exit_code}{rank.at}"


def describe_group(channel: str, members: list[int], world_size: int) -> str:
    """Such as " among ranks 0 and 2", or nothing for a group of all ranks."""
    return "" if channel.startswith("0/") or len(members) == world_size else f" among {rank_list(members)}"
