"""What the commands that read traces share: finding the files, and showing progress."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.folders import RECORDS, RESULTS
from torchtitan_lite.core.text import one_line
from torchtitan_lite.evidence.traces.reading import Progress

_QUIET_BELOW_BYTES = 8 << 20


def trace_files(path: Path, subfolder: str, find: Callable[[Path], list[Path]], what: str) -> list[Path]:
    """The trace files that `path` names: one file, a test's folder, or any folder of traces."""
    if not path.exists():
        raise UsageError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path]
    if (path / subfolder).is_dir():
        path /= subfolder
    elif tests := sorted(folder.parent for folder in path.glob(f"*/{subfolder}")):
        if len(tests) > 1:
            raise UsageError(f"{path}: holds the traces of {len(tests)} tests; name one, such as {tests[0]}")
        path = tests[0] / subfolder
    elif (path / RESULTS).exists() or (path / RECORDS).is_dir():
        raise UsageError(f"{path}: no test here left a {what}")
    if files := find(path):
        return files
    raise UsageError(f"{path}: holds no {what}")


@contextmanager
def reading_progress(files: Sequence[Path]) -> Iterator[Progress | None]:
    """On standard error: a bar in a terminal, and otherwise a line every 10%."""
    total = sum(path.stat().st_size for path in files)
    if total < _QUIET_BELOW_BYTES:
        yield None
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress as Bar

        with Bar(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("reading", total=total)
            yield lambda count: bar.advance(task, count)
    else:
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            before, done = done, done + count
            if done * 10 // total > before * 10 // total:
                print(f"read {done / total:.0%} of {total / 1e6:,.0f} MB", file=sys.stderr, flush=True)

        yield advance


def warn(warnings: Sequence[str]) -> None:
    for warning in warnings:
        print(f"warning: {one_line(warning)}", file=sys.stderr)
