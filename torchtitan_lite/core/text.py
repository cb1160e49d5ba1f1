"""Numbers, ranks and untrusted text, as messages and reports show them."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import groupby

_MOST_RANKS_LISTED = 8
_STYLES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Control characters, the marks that reorder text, and what XML and UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """The text without its colours, and with every other control character spelled out."""
    lines = _STYLES.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), lines)


def one_line(text: str, limit: int = 1000) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def words(name: str) -> set[str]:
    """Those of a name in snake case or camel case, in lower case."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def share(value: float, beside: float | None = None) -> str:
    """A relative error, such as "0.77%". It has enough digits to tell it from `beside`."""

    def text(number: float, digits: int) -> str:
        return f"{float(f'{100 * number:.{digits}g}'):g}%"

    telling = (digits for digits in range(2, 7) if beside is None or text(value, digits) != text(beside, digits))
    return text(value, next(telling, 2))


def times(factor: float) -> str:
    """Such as "2 times". A factor near 1 keeps the digits that set it apart."""
    digits = next((digits for digits in range(4, 16) if float(f"{factor:.{digits - 1}g}") != 1), 16)
    return f"{factor:.{digits}g} times"


def sentences(first: str, *others: str | None) -> str:
    """Several statements on one line. One that starts with a name, such as `head.weight`, keeps its case."""
    later = [text[0].upper() + text[1:] if re.match(r"[a-z]+[ ,']", text) else text for text in others if text]
    return ". ".join([first, *later])


def see(folder: str) -> str:
    """Stored text does not depend on where the output folder is. `with_paths` fills that in."""
    return f"(see {folder} in the output folder)"


def with_paths(text: str, out: str) -> str:
    return re.sub(r"\(see (.+?) in the output folder\)", lambda match: f"(see {os.path.join(out, match[1])})", text)


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.{1 if count < 99.95 and unit != 'B' else 0}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def rank_list(ranks: Iterable[int], singular: str = "", plural: str | None = None) -> str:
    """Such as "rank 2" or "ranks 0, 2-5 and 7", followed by the form of a verb that fits."""
    ordered = sorted(set(ranks))
    if len(ordered) == 1:
        return f"rank {ordered[0]} {singular}".rstrip()
    spans = [[rank for _, rank in span] for _, span in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    parts = [part for span in spans for part in ([span] if len(span) > 3 else [[rank] for rank in span])]
    names = [f"{part[0]}-{part[-1]}" if part[1:] else str(part[0]) for part in parts]
    if len(parts) > _MOST_RANKS_LISTED:
        names[_MOST_RANKS_LISTED - 1 :] = [f"{sum(map(len, parts[_MOST_RANKS_LISTED - 1 :]))} more"]
    return f"ranks {name_list(names, len(names))} {singular if plural is None else plural}".rstrip()


def name_list(names: Sequence[str], most: int = 3) -> str:
    """Such as "a and b", or "a, b, c and 4 more"."""
    shown = [*names[:most], f"{len(names) - most} more"] if len(names) > most else list(names)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def module_list(names: Sequence[str]) -> str:
    """Such as "modules `0` and `3`". A module's name may be a bare number."""
    return f"module{'s' * (len(names) > 1)} {name_list([f'`{name}`' for name in names])}"
