"""`titan-test list`."""

import argparse
import json
import os
import sys
from typing import Any

from torchtitan_lite.cli.selection import (
    add_selection_arguments,
    count_up_to,
    criteria_from,
    note_unused_suites,
    select_tests,
)
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.secrets import redact, redact_args
from torchtitan_lite.core.text import plural
from torchtitan_lite.runner.selection import Candidates, load_tests
from torchtitan_lite.suite.model import MAX_SHARDS, Selection, TestDefinition

LIST_SCHEMA = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the tests as JSON")
    parser.add_argument(
        "--github-matrix",
        type=count_up_to(MAX_SHARDS),
        metavar="N",
        help="print up to N shards, with the ranks that each needs, for fromJSON in a workflow",
    )
    add_selection_arguments(parser)


def execute(args: argparse.Namespace) -> int:
    note_unused_suites(args)
    if args.github_matrix:
        print(json.dumps({"include": _matrix_jobs(args)}))
    elif args.json:
        print(json.dumps({"schema": LIST_SCHEMA, "tests": [_as_json(test) for test in select_tests(args).tests]}))
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print(_table(select_tests(args)).encode(encoding, "replace").decode(encoding))
    return 0


def _matrix_jobs(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Fewer shards than were asked for, when that many would leave one with nothing to run."""
    if args.shard:
        raise UsageError("--github-matrix plans every shard, so it does not take --shard")
    candidates = Candidates(load_tests(args.suite, args.config_dir), criteria_from(args))
    runnable = len(candidates.ranks_needed(candidates.unsharded()))
    for count in range(min(args.github_matrix, runnable), 0, -1):
        ranks = [candidates.ranks_needed(shard) for shard in candidates.shards(count)]
        if all(ranks):
            return [
                {"shard": f"{index}/{count}", "index": index, "ngpu": max(needs)}
                for index, needs in enumerate(ranks, 1)
            ]
    raise UsageError("every test is skipped; `titan-test list` shows why")


def _as_json(test: TestDefinition) -> dict[str, Any]:
    """`env` and `remote_cache` stay out: they may hold secrets."""
    program, env = test.program, {**os.environ, **test.env}

    def masked(text: str | None) -> str | None:
        return text and redact(text, env, test.all_args)

    return {
        "name": test.name,
        "description": masked(test.description),
        "ngpu": test.ngpu,
        "nnodes": test.nnodes,
        "tags": test.tags,
        "skip": masked(test.skip),
        "xfail": masked(test.xfail),
        "config": program.config and str(program.config),
        "script": program.script and str(program.script),
        "module": program.module,
        "args": redact_args(program.args, env),
        "runs": [redact_args((*program.args, *overrides), env)[len(program.args) :] for overrides in test.runs],
        "matches": test.matches,
        "resume_at": test.resume_at,
        "suite_file": str(test.suite_file),
        "suite_line": test.suite_line,
    }


def _table(selection: Selection) -> str:
    rows = [("NAME", "RANKS", "TAGS", "DESCRIPTION")]
    rows += [(test.name, str(test.ngpu), _one_line(",".join(test.tags)), _about(test)) for test in selection.tests]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = [
        f"{name:{widths[0]}}  {ranks:>{widths[1]}}  {tags:{widths[2]}}  {about}" for name, ranks, tags, about in rows
    ]
    total = plural(len(selection.tests), "test")
    if skipped := sum(1 for test in selection.tests if test.skip):
        total += f", {skipped} of them skipped"
    if selection.references:
        total += f"; also run as references: {', '.join(selection.references)}"
    return "\n".join([*map(str.rstrip, lines), "", total])


def _about(test: TestDefinition) -> str:
    notes = {"skipped:": test.skip} if test.skip else {"matches": test.matches, "expected to fail:": test.xfail}
    about = " ".join([test.description, *(f"({label} {text})" for label, text in notes.items() if text)])
    return _one_line(redact(about, test.env, test.all_args))


def _one_line(text: str) -> str:
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())
