"""The flags that choose tests, shared by `run`, `list`, `shrink` and `bisect`."""

import argparse
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from torchtitan_lite.core.arguments import split_args
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.secrets import redact_args
from torchtitan_lite.runner.selection import Criteria, load_tests, select
from torchtitan_lite.suite.config_dir import default_config_dir
from torchtitan_lite.suite.model import DEFAULT_NGPU, MAX_RANKS, MAX_SHARDS, Selection, TestDefinition
from torchtitan_lite.suite.shards import recorded_seconds


def add_selection_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("choosing tests").add_argument
    ranks = count_up_to(MAX_RANKS)
    add(
        "--ngpu",
        type=ranks,
        default=DEFAULT_NGPU,
        metavar="N",
        help="the most ranks a test may have, and the size of the GPU pool (default %(default)s)",
    )
    add("--min-ngpu", type=ranks, default=1, metavar="N", help="leave out tests with fewer ranks")
    add(
        "--config_dir",
        type=Path,
        metavar="DIR",
        help="take the TOML files here that have a [suite] table (default ./train_configs, else the packaged copy)",
    )
    add("--suite", type=Path, action="append", default=[], metavar="FILE", help="a .toml or .py suite; repeatable")
    add(
        "--test",
        "--test_name",
        action="append",
        default=[],
        metavar="NAME",
        help="only these tests: names or globs, repeatable or with commas, or 'all'",
    )
    add("--exclude", action="append", default=[], metavar="NAME", help="leave out these tests; written like --test")
    add("--tag", action="append", default=[], help="only tests with one of these tags; written like --test")
    add("--override", action="append", default=[], metavar="TEXT", help="arguments added to every job; repeatable")
    add(
        "--fake-world",
        type=count_up_to(2**17),
        metavar="N",
        help="one step of each test in one process that simulates N ranks; nothing is trained",
    )
    add("--shard", type=_shard, metavar="I/N", help="only part I, from 1, of N parts of about equal cost")
    add("--durations", type=Path, metavar="FILE", help="balance shards by the times in this results.json")


def select_tests(args: argparse.Namespace, only: Collection[str] | None = None) -> Selection:
    """`only` narrows the selection by exact names. It, or a shard, may leave nothing."""
    return select(load_tests(args.suite, args.config_dir), criteria_from(args), only)


def select_one(tests: Sequence[TestDefinition], criteria: Criteria, name: str) -> Selection:
    selection = select(tests, replace(criteria, tests=[name], shard=None))
    test, *others = selection.tests
    if others:
        raise UsageError(f"{name!r} names {len(others) + 1} tests; choose one, such as {test.name!r}")
    if (criteria.tests or criteria.shard) and not select(tests, criteria, only=[test.name]).tests:
        raise UsageError(f"--test or --shard leaves out {test.name!r}")
    if test.skip:
        raise UsageError(f"{test.name!r} is skipped: {test.skip}")
    return selection


def note_unused_suites(args: argparse.Namespace) -> None:
    """Someone who has just written a suite here expects it to run."""
    suites = [] if args.suite or args.config_dir else sorted(Path().glob("*suite*.toml"))
    if suites and default_config_dir() != Path.cwd():
        folder, name = default_config_dir(), shlex.quote(suites[0].name)
        which = f"the tests in {folder.name}/" if folder.parent == Path.cwd() else "the built-in tests"
        print(f"note: with no --suite, this takes {which}, not those in {name}; add --suite {name}", file=sys.stderr)


def criteria_from(args: argparse.Namespace) -> Criteria:
    return Criteria(
        ngpu=args.ngpu,
        min_ngpu=args.min_ngpu,
        tests=args.test,
        exclude=args.exclude,
        tags=args.tag,
        overrides=args.override,
        fake_world=args.fake_world,
        shard=args.shard,
        seconds=recorded_seconds(args.durations) if args.durations else {},
    )


def selection_flags(args: argparse.Namespace) -> list[str]:
    """The flags that, followed by `--test NAME`, give the same test again."""
    flags = ["--config_dir", str(args.config_dir)] if args.config_dir else []
    for suite in args.suite:
        flags += ["--suite", str(suite)]
    if args.ngpu != DEFAULT_NGPU:
        flags += ["--ngpu", str(args.ngpu)]
    if args.fake_world:
        flags += ["--fake-world", str(args.fake_world)]
    for text in args.override:
        split = list(split_args([text]))
        masked = redact_args(split, os.environ)
        flags += ["--override", text if masked == split else shlex.join(masked)]
    return flags


def count_up_to(most: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not re.fullmatch(r"\s*[0-9]{1,9}\s*", text) or not 1 <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {most}")
        return int(text)

    return count


def number_or_nan(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= MAX_SHARDS:
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with 1 <= I <= N <= {MAX_SHARDS}, such as 1/3")
    return int(match[1]), int(match[2])
