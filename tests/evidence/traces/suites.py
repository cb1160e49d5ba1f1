"""Suites of the tiny trainer, whose ranks all read the same constant batch."""

import json
from pathlib import Path

PROGRAMS = Path(__file__).parent / "programs"


def suite(*tests):
    script = json.dumps(str(PROGRAMS / "train.py"))
    return f"[suite]\nscript = {script}\nngpu = 1\nignore = ['same_data']\n" + "".join(tests)


def entry(name, args="", *lines, runs=1):
    return "\n".join(["[[test]]", f'name = "{name}"', f"runs = {[[args]] * runs}", "reference = false", *lines, ""])


def dumps(run, name):
    return sorted((run.out / name / "compile_trace").rglob("dedicated_log_torch_trace_rank_*.log"))


def cache_counts(test):
    """Hits and misses, over all ranks."""
    frames = [frame for rank in test.compile.ranks for frame in rank.frames]
    return sum(frame.cache_hits for frame in frames), sum(frame.cache_misses for frame in frames)
