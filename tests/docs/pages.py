"""Finds the code samples, links and headings of the README and of every page under docs/.

Two options can follow the language of a fenced block:

    ```python title="extras.py"    the file that the sample stands for; the page's other samples can use that file
    ```toml norun                  validate or parse the sample, but do not run it
"""

import re
import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@dataclass(frozen=True)
class Sample:
    page: Path
    line: int
    language: str
    text: str
    title: str | None = None
    may_run: bool = True

    def __str__(self):
        return f"{self.page.stem}_{self.line}"


def parse(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def samples_of(page):
    for token in parse(page):
        if token.type == "fence":
            language, *rest = shlex.split(token.info) or ["text"]
            options = dict(option.partition("=")[::2] for option in rest)
            assert set(options) <= {"title", "norun"}, f"{page}: unknown option in ```{token.info}"
            yield Sample(page, token.map[0] + 1, language, token.content, options.get("title"), "norun" not in options)


def anchors_of(page):
    """The anchors that GitHub gives the headings."""
    tokens, seen = parse(page), Counter()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            text = "".join(child.content for child in tokens[index + 1].children)
            anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def broken_links(page):
    """Links to other hosts are not followed."""
    for token in (child for block in parse(page) for child in block.children or []):
        link = token.attrs.get("href") or token.attrs.get("src")
        if not link or (url := urlsplit(link)).scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (url.fragment and target.suffix == ".md" and url.fragment not in anchors_of(target)):
            yield link


def commands_of(sample):
    """The args of each command in a shell sample, without comments, leading variables and redirections."""
    for line in sample.text.replace("\\\n", " ").splitlines():
        if sample.language == "console" and not line.startswith("$ "):
            continue
        args = []
        for arg in [*shlex.split(line.removeprefix("$ "), comments=True), ";"]:
            if arg in (";", "&&", "||", "|", ">", ">>"):
                if args:
                    yield args
                args = []
            elif args or not re.match(r"\w+=", arg):
                args.append(arg)


SAMPLES = [sample for page in PAGES for sample in samples_of(page)]
