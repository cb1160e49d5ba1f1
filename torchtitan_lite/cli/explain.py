"""`titan-test explain`."""

import argparse

from rich.markdown import Markdown

from torchtitan_lite.core.errors import UsageError, did_you_mean
from torchtitan_lite.report.console import Screen
from torchtitan_lite.report.explanations import explanation, explanations


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", metavar="ID", help="a check or a lint; with none, all are listed")


def execute(args: argparse.Namespace) -> int:
    if args.id is None:
        print("\n".join(explanations()))
        return 0
    if not (text := explanation(args.id)):
        hint = did_you_mean(args.id, explanations()) or "; `titan-test explain` lists them"
        raise UsageError(f"there is no check or lint {args.id!r}{hint}")
    Screen().print(Markdown(text), soft_wrap=False)
    return 0
