"""What the manual says of each check and lint, for `titan-test explain` and for the page."""

import re
from functools import cache

from torchtitan_lite.core.files import packaged_folder

_LINK = re.compile(r"\[([^]]+)\]\([^)]+\)")


def explanation(name: str) -> str | None:
    """In Markdown, for a lint's id or a check's name, such as `same_data`, `lint:same_data` or `feature:tp`."""
    name = name.removeprefix("lint:")
    return explanations().get(name) or explanations().get(re.sub(r":.+", ":*", name))


@cache
def explanations() -> dict[str, str]:
    """The rows of the table of checks, then the sections on lints."""
    checks, lints = (
        _LINK.sub(r"\1", (packaged_folder("docs") / page).read_text(encoding="utf-8"))
        for page in ("checks.md", "lints.md")
    )
    found: dict[str, str] = {}
    for row in checks.split("\n\n| Check |")[1].split("\n\n")[0].splitlines()[2:]:
        names, proves, misses = (cell.strip() for cell in row.strip("|").split("|"))
        text = f"**It proves:** {proves}." + (f"\n\n**It cannot see:** {misses}." if misses else "")
        found |= dict.fromkeys(re.findall(r"`(.+?)`", names), text)
    sections = re.findall(r"^## `(\w+)`\n(.+?)(?=^## |\Z)", lints, re.MULTILINE | re.DOTALL)
    return found | {name: text.strip() for name, text in sections}
