"""summary.md, in GitHub's Markdown."""

import re
from collections.abc import Iterable

from torchtitan_lite.core.text import duration, one_line, printable
from torchtitan_lite.report import words
from torchtitan_lite.results.model import RunResult, TestResult

# GitHub drops a step summary of more than 1 MiB, whole.
FAILURES_BYTES = 500_000
TABLE_BYTES = 400_000
TRACEBACK_LINES = 30

# An underscore inside a word is no markup. `://`, `www.` and `:name:` would become links and emoji.
_MARKUP = re.compile(r"[\\`*\[\]|~#$!@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def render_summary(result: RunResult) -> str:
    environment = result.environment
    facts = {
        "torch": environment.torch,
        "Python": environment.python,
        "commit": words.short_commit(environment.commit or ""),
    }
    facts["artifacts"] = words.sizes_line(result)
    blocks = [
        f"## titan-test: {_text(words.headline(result))}",
        _text("; ".join(f"{name} {value}" for name, value in facts.items() if value)),
        *(f"**Warning:** {_text(warning)}" for warning in result.warnings[:20]),
        *_within(FAILURES_BYTES, map(_failure, words.failures(result)), "More failures are in report.html."),
        "\n".join(
            [
                "| Test | Status | Ranks | Time | Checks | Max error | Note |",
                "|---|---|--:|--:|--:|--:|---|",
                *_within(TABLE_BYTES, map(_row, words.worst_first(result.tests)), "\nThe rest is in report.html."),
            ]
        ),
    ]
    return "\n\n".join(block for block in blocks if block) + "\n"


def _failure(test: TestResult) -> str:
    blocks = [f"### {words.STATUS_WORDS[test.status].capitalize()}: {_text(test.name)}"]
    blocks.append(f"**Cause:** {_text(words.cause(test))}")
    blocks += [f"**Also:** {_text(failure)}" for failure in words.further_failures(test)]
    if error := words.error_ending(test, TRACEBACK_LINES):
        blocks.append(_fenced("text", error))
    if test.folder:
        blocks.append(f"**Folder:** {_text(test.folder)}")
    if commands := [*filter(None, [test.rerun]), *words.torchrun_commands(test)]:
        blocks.append(_fenced("sh", commands))
    return "\n\n".join(blocks)


def _row(test: TestResult) -> str:
    took = duration(test.seconds) if test.seconds else ""
    note = one_line(words.cause(test) or "; ".join(test.warnings), 200)
    cells = [test.name, test.status, str(test.ngpu), took, words.check_count(test), words.largest_error(test), note]
    return f"| {' | '.join(map(_text, cells))} |"


def _within(budget: int, blocks: Iterable[str], ending: str) -> Iterable[str]:
    for block in blocks:
        budget -= len(block.encode()) + 2
        if budget < 0:
            yield ending
            return
        yield block


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text)).translate(_ENTITIES)


def _fenced(language: str, lines: list[str]) -> str:
    body = printable("\n".join(lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}{language}\n{body}\n{fence}"
