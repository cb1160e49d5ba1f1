"""Records which of a project's lines ran, and in which step first."""

import sys
import threading
from collections import defaultdict
from types import CodeType, FrameType
from typing import Any

import wrapt

from torchtitan_lite.compat.compiler import never_trace
from torchtitan_lite.core.records import LinesRecord
from torchtitan_lite.probe.context import Instrument, ProbeContext
from torchtitan_lite.probe.step import Step


class LineRecorder(Instrument):
    """Tracing slows Python down, so only a repeat has it. It does not see into compiled code."""

    subject, writes = "lines", (LinesRecord,)
    setting = "controls.lines_below"

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        # A revision's copy and an isolated job's mirror both end in the working tree's path.
        self._root = f"{context.settings.controls.lines_below}/"
        self._unseen: dict[CodeType, set[int | None]] = {}
        self._new: list[tuple[str, int]] = []
        wrapt.register_post_import_hook(self._hide_from_dynamo, "torch")
        threading.settrace(self._call)
        sys.settrace(self._call)

    def _hide_from_dynamo(self, _torch: object) -> None:
        never_trace(self._call)
        never_trace(self._line)

    def _call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        code = frame.f_code
        if self._root not in code.co_filename or "-packages/" in code.co_filename:
            return None
        if code not in self._unseen:
            self._unseen[code] = {line for _, _, line in code.co_lines()}
        return self._line

    def _line(self, frame: FrameType, event: str, _argument: Any) -> Any:
        unseen = self._unseen[frame.f_code]
        if event == "line" and frame.f_lineno in unseen:
            unseen.discard(frame.f_lineno)
            self._new.append((frame.f_code.co_filename, frame.f_lineno))
        return self._line

    def step_ended(self, step: Step) -> None:
        new, self._new = self._new, []
        by_file = defaultdict(list)
        for file, line in new:
            by_file[file.rpartition(self._root)[2]].append(line)
        if by_file:
            self.context.write(LinesRecord(step.number, dict(by_file)))
