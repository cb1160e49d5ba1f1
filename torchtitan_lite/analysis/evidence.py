"""What each rank of a running or failed job has told about itself."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.live import LiveFolder

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe.*gloo|gloo.*(Broken pipe|Read error|Connection refused"
    r"|Socket closed|Socket unexpectedly closed|Timed out waiting|pair closure|connectFullMesh)|ncclRemoteError"
    r"|remote process exited|NCCL communicator was aborted|Watchdog caught collective|DistNetworkError|DistStoreError",
    re.IGNORECASE | re.DOTALL,
)
# NCCL's watchdog aborts the rank that waits, and leaves only a line in its log.
_NCCL_GAVE_UP = re.compile(rb"Watchdog caught collective operation timeout|ncclRemoteError")
_LAST_WORDS_BYTES = 1 << 16
_FAULTHANDLER_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]|[/\\]lib(64)?[/\\]python3|^<|torchtitan_lite[/\\](launch|probe)")
_PROBE = re.compile(r"torchtitan_lite[/\\](launch|probe|compat)[/\\]|runpy(\.py|>)$|[/\\]wrapt[/\\]")


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


@dataclass
class RankEvidence:
    rank: int
    process: dict[str, Any]
    progress: dict[str, Any]
    snapshot: dict[str, Any]
    error: dict[str, Any]
    stack_text: str = ""
    aborted_by_nccl: bool = False

    @property
    def exit_code(self) -> int | None:
        """None for a rank that runs, or that ran until the job was ended."""
        return self.process.get("exit_code")

    @property
    def alive(self) -> bool:
        return self.exit_code is None

    @property
    def stopped(self) -> bool:
        return self.process.get("stopped", False)

    @property
    def failed(self) -> bool:
        return bool(self.exit_code or self.error or "Fatal Python error" in self.stack_text)

    @property
    def ended(self) -> bool:
        """Its program is over, with no error. The process may still be on its way out."""
        return not self.failed and (self.exit_code == 0 or self.progress.get("ended", False))

    @property
    def is_victim(self) -> bool:
        """It failed only because a peer went away or never came."""
        if self.aborted_by_nccl:
            return True
        if not _LOST_PEER.search(self.error.get("traceback", "")):
            return False
        # A download in a data loader can lose its connection too.
        return bool(re.search(r"gloo|nccl|Dist\w+Error|torch[/\\]distributed", self.error["traceback"], re.IGNORECASE))

    @property
    def phase(self) -> str:
        return self.error.get("phase") or self.progress.get("phase", "launch")

    @property
    def steps_done(self) -> int:
        return self.progress.get("steps_done", 0)

    @property
    def communication(self) -> dict[str, Any]:
        return self.snapshot or self.progress

    @property
    def counts(self) -> dict[str, int] | None:
        """The collectives that it has started on each channel, which is a group's backend. None when it cannot say."""
        return self.communication.get("counts", {} if self.snapshot or self.progress.get("ended") else None)

    def members(self, channel: str) -> list[int]:
        return self.communication.get("members", {}).get(channel.partition("/")[0], [])

    def history(self, channel: str) -> list[dict[str, Any]]:
        return self.snapshot.get("history", {}).get(channel, [])

    @property
    def messages(self) -> list[dict[str, Any]]:
        """Its sends and its receives, counted for each group and peer."""
        return self.communication.get("messages", [])

    def is_in(self, *functions: str) -> bool:
        return any(frame.function in functions for frame in self.frames)

    @property
    def frames(self) -> list[Frame]:
        """The main thread's stack, outermost first, without the launcher's and the probe's frames."""
        frames = self.error.get("frames") or self.snapshot.get("frames") or self.progress.get("exit_frames")
        if not frames:
            threads = [text for text in self.stack_text.split("\n\n") if "boot.py" in text or "submitit" in text]
            frames = _FAULTHANDLER_FRAME.findall((threads or [self.stack_text])[-1])[::-1]
        stack = [Frame(file, int(line or 0), function) for file, line, function in frames]
        start = max((i for i, frame in enumerate(stack) if frame.function == "run_rank"), default=0)
        return [frame for frame in stack[start:] if not _PROBE.search(frame.file)]

    @property
    def place(self) -> str | None:
        """The innermost line of the user's own code, as `train.py:88`."""
        frames = self.frames
        own = [frame for frame in frames if not _LIBRARY.search(frame.file) and "torchinductor" not in frame.file]
        ours = [frame for frame in frames if "torchtitan_lite" in frame.file]
        for frame in (own or ours or frames)[-1:]:
            return f"{frame.file.rpartition('/')[2]}:{frame.line}"
        return None


def read_evidence(folders: JobFolders, world_size: int) -> list[RankEvidence]:
    live = LiveFolder(folders)
    names = live.names()

    def read(rank: int, kind: str) -> dict[str, Any]:
        return live.read(name) if (name := f"rank{rank}.{kind}") in names else {}

    return [
        RankEvidence(
            rank,
            read(rank, "process"),
            read(rank, "progress"),
            read(rank, "snapshot"),
            read(rank, "error"),
            stack := live.stack_text(f"rank{rank}"),
            "error: Aborted" in stack and bool(_NCCL_GAVE_UP.search(end_of_log(folders, rank, _LAST_WORDS_BYTES))),
        )
        for rank in range(world_size)
    ]


def end_of_log(folders: JobFolders, rank: int, size: int) -> bytes:
    """Whole lines only."""
    try:
        with folders.log(rank).open("rb") as log:
            start = log.seek(max(0, log.seek(0, 2) - size))
            return log.read().partition(b"\n")[2] if start else log.read()
    except OSError:
        return b""
