"""Reads TORCH_TRACE dumps: what each process compiled, and the summary over all ranks."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.folders import ATTEMPTS, COMPILE_TRACE
from torchtitan_lite.core.text import rank_list
from torchtitan_lite.evidence.traces.compile_time import CompileClock, Metric, largest_first
from torchtitan_lite.evidence.traces.reading import (
    MAX_RECORD_BYTES,
    Progress,
    TraceInput,
    find_files,
    job_number,
    rank_in_name,
)
from torchtitan_lite.results.model import CompiledFrame, CompileSummary, GraphBreak, RankCompile, Recompile

TLPARSE_FOLDER = "tlparse"


def summarize_compile(test_dir: Path) -> CompileSummary | None:
    """None when the test compiled nothing."""
    files = compile_trace_files(test_dir / COMPILE_TRACE)
    return summarize_compile_files(files) if files else None


def compile_trace_files(folder: Path) -> list[Path]:
    files = find_files(folder, (".log", ".log.gz"), skip=(TLPARSE_FOLDER, ATTEMPTS))
    return [path for path in files if path.name.startswith("dedicated_log_torch_trace")] or files


def summarize_compile_files(files: Sequence[Path], progress: Progress | None = None) -> CompileSummary:
    """A file that cannot be read gives a warning and no entry in `ranks`."""
    ranks = []
    warnings = []
    for path in files:
        try:
            rank, file_warnings = read_compile_trace(path, progress)
        except UsageError as error:
            warnings.append(str(error))
        else:
            ranks.append(rank)
            warnings += file_warnings
    ranks.sort(key=lambda rank: (rank.run, rank.rank is None, rank.rank or 0))
    return CompileSummary(
        seconds=round(_largest(ranks, lambda rank: rank.seconds), 6),
        unattributed_seconds=round(_largest(ranks, lambda rank: sum(rank.unattributed.values())), 6),
        recompiles=int(_largest(ranks, lambda rank: len(rank.recompiles))),
        graph_breaks=int(_largest(ranks, lambda rank: len(rank.graph_breaks))),
        ranks=ranks,
        warnings=warnings + _different_graphs(ranks),
    )


def _largest(ranks: list[RankCompile], metric: Callable[[RankCompile], float]) -> float:
    """The largest total of any rank over its jobs. A file that names no rank counts as a separate process."""
    totals: dict[tuple[str, int], float] = defaultdict(float)
    for index, rank in enumerate(ranks):
        totals[("file", index) if rank.rank is None else ("rank", rank.rank)] += metric(rank)
    return max(totals.values(), default=0.0)


def _different_graphs(ranks: list[RankCompile]) -> list[str]:
    jobs: dict[int, dict[frozenset[str], list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank in ranks:
        if rank.rank is not None:
            jobs[rank.run][frozenset(frame.graph for frame in rank.frames if frame.graph)].append(rank.rank)
    return [
        f"ranks compiled different graphs{f' in job {job}' if len(jobs) > 1 else ''}: "
        + " versus ".join(rank_list(group) for group in groups.values())
        for job, groups in jobs.items()
        if len(groups) > 1
    ]


_RECORD_END = re.compile(rb"\n(?=[^\t])")
_HEADER = re.compile(rb'(?:\xef\xbb\xbf)?[VIWEC]\d{4} [\d:.]+ +\d+ [^\]\n]{0,4096}\] (?=\{"(\w+)")')


class LogRecord(NamedTuple):
    """A glog prefix and a JSON object on one line, and then a payload whose lines each start with a tab."""

    kind: str
    """The first key of the JSON object; empty if the line is not a record."""
    text: bytes
    start: int
    """Where the JSON object starts."""

    def header(self) -> dict[str, Any]:
        return json.loads(self.text[self.start :].partition(b"\n")[0].decode(errors="replace"))

    def payload(self) -> str:
        return self.text.partition(b"\n\t")[2].replace(b"\n\t", b"\n").decode(errors="replace")


def read_records(source: TraceInput) -> Iterator[LogRecord]:
    pieces: list[bytes] = []
    size = 0
    newline = b""
    for block in source.blocks():
        # Only the next byte shows whether a newline ends a record, so a final newline waits for the next block.
        text = newline + block
        newline = b"\n" if text.endswith(b"\n") else b""
        *ended, rest = _RECORD_END.split(text.removesuffix(newline))
        for piece in ended:
            yield _record(b"".join([*pieces, piece]) if pieces else piece)
            pieces, size = [], 0
        pieces.append(rest)
        size += len(rest)
        if size > MAX_RECORD_BYTES:
            raise UsageError(f"{source.path}: not a TORCH_TRACE dump: a record is over {MAX_RECORD_BYTES >> 20} MiB")
    if size:
        source.cut_short |= not newline
        yield _record(b"".join(pieces))


def _record(text: bytes) -> LogRecord:
    match = _HEADER.match(text)
    return LogRecord(match[1].decode(), text, match.end()) if match else LogRecord("", text, 0)


_MAX_TEXT_LENGTH = 500
_MAX_LINES_BEFORE_A_RECORD = 10_000

_BYPASS_REASON = re.compile(r'"cache_bypass_reason": "(.+?)(?:\. |\\n|")')
_CACHE_EVENT = re.compile(r"(fx_graph|aotautograd)_cache_(hit|miss|bypass)")
_BREAK_SOURCE = re.compile(r"Graph break in user code at (.+:\d+)")
_USER_FRAME = re.compile(r'^ *File "(.+)", line (\d+)', re.MULTILINE)
_BREAK_REASON = re.compile(r"^(.+)\n +Explanation: (.*)", re.MULTILINE)
_REASON_PREFIX = re.compile(r"^(Graph Break Reason|Reason|torch\._dynamo\.exc\.\w+): ")
_GUARD_PREFIX = re.compile(r"^[-\d/!]+: ")
_CHECKPOINT_CALL = re.compile(r"higher_order\.(tag|wrap)_activation_checkpoint\(")
# What differs between ranks that run the same graph.
_INCIDENTAL = re.compile(r"^ *#.*\n|(?<=cuda):\d+|index ?= ?\d+|0x[0-9a-f]+", re.MULTILINE)


def read_compile_trace(path: Path, progress: Progress | None = None) -> tuple[RankCompile, list[str]]:
    """What the process compiled, and warnings about the file."""
    source = TraceInput(path, progress)
    reader = _Reader()
    good = bad = 0
    for record in read_records(source):
        if record.kind and reader.read(record):
            good += 1
        elif record.text.strip():
            bad += 1
        if not good and bad > _MAX_LINES_BEFORE_A_RECORD:
            break
    if not good:
        raise UsageError(f"{path}: {'not a TORCH_TRACE dump' if bad else 'the file is empty'}")
    warnings = []
    unfinished = reader.clock.unfinished
    if source.cut_short or unfinished:
        inside = f" inside {unfinished}" if unfinished else ""
        warnings.append(f"{path.name} is cut short{inside}; the results cover only what was written")
    if (unread := bad - source.cut_short) > 0:
        warnings.append(f"{path.name} has {unread} damaged record{'s' * (unread > 1)}, which the results leave out")
    result = reader.result()
    result.run = job_number(path)
    result.rank = reader.rank if (named := rank_in_name(path)) is None else named
    return result, warnings


class _Reader:
    def __init__(self) -> None:
        self.rank: int | None = None
        self.clock = CompileClock()
        self._frames: dict[str, CompiledFrame] = {}
        self._steps: dict[str, int] = {}
        self._guards: dict[str, str] = {}
        self._breaks: dict[str | None, dict[str, None]] = defaultdict(dict)
        self._cache_events: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
        self._regions: dict[str, int] = {}
        self._handlers = {
            "chromium_event": self._span,
            "artifact": self._artifact,
            "dynamo_start": self._start,
            "dynamo_output_graph": self._graph,
            "compilation_metrics": self._metrics,
            "bwd_compilation_metrics": self._metrics,
            "compilation_metrics_runtime": self._runtime_metrics,
            "bwd_compilation_metrics_runtime": self._runtime_metrics,
        }

    def read(self, record: LogRecord) -> bool:
        """False when the record is damaged."""
        if handler := self._handlers.get(record.kind):
            try:
                header = record.header()
                if type(header.get("rank")) is int:
                    self.rank = header["rank"]
                handler(_compile_id(header), header[record.kind], record)
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError):
                return False
        return True

    def _frame(self, compile_id: str) -> CompiledFrame:
        if compile_id not in self._frames:
            self._frames[compile_id] = CompiledFrame(compile_id=compile_id)
        return self._frames[compile_id]

    def _span(self, compile_id: str, _: Any, record: LogRecord) -> None:
        event = json.loads(record.payload())
        if event["ph"] == "B":
            self.clock.begin(_text(event["name"]), _microseconds(event["ts"]), compile_id)
        elif event["ph"] == "E":
            self.clock.end(_text(event["name"]), _microseconds(event["ts"]))

    def _start(self, compile_id: str, fields: Any, _: LogRecord) -> None:
        self._frame(compile_id).name = _text(fields["stack"][-1]["name"]) if fields["stack"] else ""
        if type(fields.get("step")) is int:
            self._steps[compile_id] = fields["step"]

    def _graph(self, compile_id: str, _: Any, record: LogRecord) -> None:
        code = record.payload()
        self._regions[compile_id] = len(_CHECKPOINT_CALL.findall(code))
        self._frame(compile_id).graph = hashlib.sha256(_INCIDENTAL.sub("", code).encode()).hexdigest()[:12]

    def _artifact(self, compile_id: str, fields: Any, record: LogRecord) -> None:
        name = fields["name"]
        if match := _CACHE_EVENT.fullmatch(name):
            self._cache_events[compile_id][match[1], match[2]] += 1
            if match[2] == "bypass" and (reason := _BYPASS_REASON.search(record.payload())):
                self._frame(compile_id).cache_bypass = _text(reason[1])
        elif name == "dynamo_graph_break_reason":
            self._graph_break(record.payload())
        elif name == "recompile_reasons":
            # Used only if the compile never finishes. Otherwise its metrics give the same guard in a cleaner form.
            self._guards[compile_id] = _guard(record.payload().lstrip('[\n"'))

    def _graph_break(self, text: str) -> None:
        message = text.partition("Traceback (most recent call last)")[0]
        frames = _USER_FRAME.findall(message)
        named = _BREAK_SOURCE.match(text)
        source = _text(named[1]) if named else _text(":".join(frames[-1])) if frames else None
        # When Dynamo cannot resume after a graph break, it logs the break again as a skipped frame.
        if not named and source is not None and source in self._breaks:
            return
        match = _BREAK_REASON.search(text)
        lines = message.strip().splitlines()[bool(named) :] or ["unknown"]
        reason = f"{match[1].strip()}: {match[2]}" if match else lines[0]
        self._breaks[source][_text(_REASON_PREFIX.sub("", reason))] = None

    def _metrics(self, compile_id: str, fields: Any, _: LogRecord) -> None:
        metric = _metric(fields)
        self.clock.compile_metrics.append(metric)
        frame = self._frame(compile_id)
        frame.seconds = round(frame.seconds + metric.duration_us / 1e6, 6)
        if fields.get("co_name"):
            frame.name = _text(fields["co_name"])
            frame.source = _text(f"{fields.get('co_filename')}:{fields.get('co_firstlineno')}")
        if fields.get("recompile_reason"):
            self._guards[compile_id] = _guard(fields["recompile_reason"])
        if fields.get("fail_type"):
            frame.error = _text(str(fields.get("fail_reason") or fields["fail_type"]).strip().partition("\n")[0])

    def _runtime_metrics(self, compile_id: str, fields: Any, _: LogRecord) -> None:
        self.clock.runtime_metrics.append(_metric(fields))

    def result(self) -> RankCompile:
        for compile_id, frame in self._frames.items():
            events = self._cache_events[compile_id]
            # A hit in the outer cache is logged again for each graph that it loads from the inner one.
            cache = "fx_graph" if any(kind == "fx_graph" for kind, _ in events) else "aotautograd"
            frame.cache_hits, frame.cache_misses = events[cache, "hit"], events[cache, "miss"] + events[cache, "bypass"]
            frame.is_cached = all(outcome == "hit" for _, outcome in +events) if +events else None
            frame.phases = _scale_phases(self.clock.phases_us[compile_id], frame.seconds)
        unattributed, runtime = self.clock.reconcile()
        return RankCompile(
            seconds=round(sum(frame.seconds for frame in self._frames.values()), 6),
            unattributed=unattributed,
            runtime=runtime,
            frames=list(self._frames.values()),
            recompiles=[
                Recompile(frame=self._frame(key).name or key, guard=guard, step=self._steps.get(key))
                for key, guard in self._guards.items()
            ],
            graph_breaks=[
                GraphBreak(reason=reason, source=source)
                for source, reasons in self._breaks.items()
                for reason in reasons
            ],
            checkpointed_regions=sum(self._regions.values()),
        )


def _scale_phases(phases_us: dict[str, float], seconds: float) -> dict[str, float]:
    """Scale the phases to add up to the frame's metrics, even if the trace lacks some spans or a metric."""
    spanned = sum(phases_us.values()) / 1e6
    scale = min(1.0, seconds / spanned) if spanned else 0.0
    phases = {name: value * scale / 1e6 for name, value in phases_us.items() if scale}
    if seconds - spanned > 1e-5:
        phases["other"] = seconds - spanned
    return largest_first(phases)


def _compile_id(header: dict[str, Any]) -> str:
    frame = f"{header['frame_id']}/{header.get('frame_compile_id')}" if "frame_id" in header else ""
    if "compiled_autograd_id" in header:
        return _text(f"!{header['compiled_autograd_id']}/{frame}".rstrip("/"))
    return _text(frame or "-")


def _metric(fields: dict[str, Any]) -> Metric:
    duration = _microseconds(fields.get("duration_us") or 0)
    start = _microseconds(fields.get("start_time_us") or 0)
    return Metric(start, _microseconds(fields.get("end_time_us") or start + duration), duration)


def _microseconds(value: Any) -> float:
    if not 0 <= value < 1e18:
        raise ValueError(value)
    return float(value)


def _guard(reason: str) -> str:
    return _text(" ".join(_GUARD_PREFIX.sub("", reason.strip().partition("\n")[0]).split()))


def _text(value: str) -> str:
    """Truncate, and replace lone surrogates, which JSON allows but UTF-8 does not."""
    return value[:_MAX_TEXT_LENGTH].encode(errors="replace").decode()
