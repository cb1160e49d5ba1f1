"""Command-line arguments: splitting override strings, and grouping each option with its values."""

import re
import shlex
from collections.abc import Iterable, Sequence

from torchtitan_lite.core.errors import UsageError

_OPTION = re.compile(r"--?[^\W\d]")
_ESCAPE_OR_QUOTED = re.compile(r"""\\\r\n|\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_ESCAPE = re.compile(r"\\\r\n|\\.", re.DOTALL)


def split_args(texts: Iterable[str]) -> tuple[str, ...]:
    """Split as a POSIX shell would, and expand nothing."""
    args: list[str] = []
    for text in texts:
        try:
            args += shlex.split(_ESCAPE_OR_QUOTED.sub(_without_continuations, text))
        except ValueError as error:
            raise UsageError(f"cannot split {text[:200]!r} into arguments: {str(error).lower()}") from None
    return tuple(args)


def _without_continuations(match: re.Match[str]) -> str:
    """A shell drops a backslash and the line break after it, except in single quotes. shlex keeps the break."""
    if match[0].startswith("'"):
        return match[0]
    return _ESCAPE.sub(lambda escape: "" if escape[0].endswith("\n") else escape[0], match[0])


def is_option(arg: str) -> bool:
    """A negative number is a value."""
    return _OPTION.match(arg) is not None


def group_options(args: Sequence[str], only_long: bool = False) -> list[tuple[str, ...]]:
    """Each option with its values. An argument that belongs to no option, such as `model.depth=2`, stands alone.

    With `only_long`, the program takes nothing but `--options`, so every other argument is a value of the last one.
    """
    groups: list[tuple[str, ...]] = []
    takes_values = False
    for arg in args:
        starts_group = arg.startswith("--") if only_long else is_option(arg)
        if takes_values and not starts_group:
            groups[-1] += (arg,)
        else:
            groups.append((arg,))
            takes_values = only_long or (starts_group and "=" not in arg)
    return groups
