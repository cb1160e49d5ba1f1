"""A profile or a compile trace, printed in the terminal."""

from collections.abc import Iterable, Mapping, Sequence

from torchtitan_lite.core.text import one_line, plural
from torchtitan_lite.report.console import Screen
from torchtitan_lite.results.model import CompileSummary, ProfileSummary, RankCompile

_MAX_NAME_WIDTH = 56


def print_profile(screen: Screen, summary: ProfileSummary, top: int) -> None:
    on_device = summary.self_device_us > 0
    header = ["operator", "calls", "self CPU", "share", "total CPU"]
    rows = []
    for op in summary.ops[:top]:
        row = [op.name, f"{op.calls:,}", *_times(op.self_cpu_us, op.cpu_us, summary.self_cpu_us)]
        rows.append(row + (_times(op.self_device_us, op.device_us, summary.self_device_us) if on_device else []))
    print_columns(screen, header + (["self device", "share", "total device"] if on_device else []), rows)
    if len(summary.ops) > top:
        screen.say(f"and {len(summary.ops) - top:,} more; --top 0 shows all")
    device = f", {_time(summary.self_device_us)} on the device" if on_device else ""
    screen.say(f"total self time: {_time(summary.self_cpu_us)} on the CPU{device}")
    if summary.probe_us:
        screen.say(f"the probe took {_time(summary.probe_us)} more, which no operator includes")
    if summary.ranks:
        screen.say()
        print_columns(
            screen,
            ["rank", "compute", "communication", "waiting", "probe"],
            (
                [str(r.rank), *map(_time, (r.compute_us, r.communication_us, r.waiting_us, r.probe_us))]
                for r in summary.ranks
            ),
        )
    if summary.straggler is not None:
        screen.say(f"straggler: rank {summary.straggler}, by {_time(summary.straggler_delay_us or 0)} a step")
    if summary.pipeline_idle_share is not None:
        screen.say(f"pipeline idle share: {summary.pipeline_idle_share:.1%}")


def print_compile(screen: Screen, summary: CompileSummary) -> None:
    several_runs = len({rank.run for rank in summary.ranks}) > 1
    for rank in summary.ranks:
        name = "a process with no rank" if rank.rank is None else f"rank {rank.rank}"
        run = f", run {rank.run}" if several_runs else ""
        screen.say(screen.text(f"{name}{run}: {rank.seconds:.3f} s of compiling", "bold"))
        _print_rank(screen, rank)
        screen.say()
    screen.say(
        f"largest over the ranks: {summary.seconds:.3f} s of compiling, {summary.unattributed_seconds:.3f} s "
        f"unattributed, {plural(summary.recompiles, 'recompile')}, {plural(summary.graph_breaks, 'graph break')}"
    )


def print_columns(screen: Screen, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column is aligned left, the others right."""
    table = [header, *([one_line(cell, _MAX_NAME_WIDTH) for cell in row] for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    for row in table:
        line = "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)])
        screen.say(screen.text(line.rstrip(), "bold" if row is header else ""))


def _print_rank(screen: Screen, rank: RankCompile) -> None:
    for frame in rank.frames:
        source = f" ({frame.source})" if frame.source else ""
        cache = f", cache hits {frame.cache_hits}, misses {frame.cache_misses}"
        cache *= bool(frame.cache_hits or frame.cache_misses)
        screen.say(one_line(f"[{frame.compile_id}] {frame.name}{source}: {frame.seconds:.3f} s{cache}"))
        if frame.phases:
            screen.say(f"    {_by_name(frame.phases)}")
        if frame.error:
            screen.say(f"    failed: {one_line(frame.error)}")
    for recompile in rank.recompiles:
        step = f" at step {recompile.step}" if recompile.step else ""
        screen.say(one_line(f"recompile of {recompile.frame}{step}: {recompile.guard}"))
    for graph_break in rank.graph_breaks:
        screen.say(one_line(f"graph break at {graph_break.source or 'an unknown line'}: {graph_break.reason}"))
    for title, seconds in (("unattributed", rank.unattributed), ("at run time, apart from compiling", rank.runtime)):
        if seconds:
            screen.say(f"{title}: {_by_name(seconds)}")


def _by_name(seconds: Mapping[str, float]) -> str:
    return one_line(", ".join(f"{name} {value:.3f} s" for name, value in seconds.items()))


def _times(self_us: float, total_us: float, all_us: float) -> list[str]:
    return [_time(self_us), f"{self_us / all_us:.1%}" if all_us else "", _time(total_us)]


def _time(microseconds: float) -> str:
    if microseconds < 1e3:
        return f"{microseconds:.1f} us"
    return f"{microseconds / 1e3:.2f} ms" if microseconds < 1e6 else f"{microseconds / 1e6:.3f} s"
