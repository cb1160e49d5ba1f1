"""Writing suite entries back as TOML."""

import json
import shlex
from collections.abc import Sequence

from torchtitan_lite.suite.words import group_options


def toml_value(value: object) -> str:
    """A string, number, boolean, list or table, on one line."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(key)} = {toml_value(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_value, value))}]"
    # JSON's escapes are TOML's too, but JSON lets DEL through.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def override_strings(words: Sequence[str]) -> list[str]:
    """One string for each option and its values. Splitting them gives the words back."""
    return [" ".join(map(_quoted, group)) for group in group_options(words)]


def _key(key: str) -> str:
    return key if key.isascii() and key.isidentifier() else toml_value(key)


def _quoted(word: str) -> str:
    """No shell reads this, so braces and the like need no quotes."""
    plain = word and not any(character.isspace() or character in "'\"\\" for character in word)
    return word if plain else shlex.quote(word)
