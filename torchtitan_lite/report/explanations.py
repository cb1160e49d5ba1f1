"""What the manual says of each check, diagnosis and lint, for `titan-test explain` and for the page."""

import re
from functools import cache

from torchtitan_lite.core.files import packaged_folder
from torchtitan_lite.core.manifest import Expect

_LINK = re.compile(r"\[([^]]+)\]\([^)]+\)")
_SECTION = re.compile(r"^#+ (`.+`)\n((?s:.+?))(?=^#+ |\Z)", re.MULTILINE)


def explanation(name: str) -> str | None:
    """In Markdown, for a lint's id or a check's name, such as `same_data`, `lint:same_data` or `feature:tp`."""
    name, sections = name.removeprefix("lint:"), explanations()
    if name not in sections and name in Expect.model_fields:  # These checks are reported under their keys.
        name = "trained" if name == "steps" else "budgets" if name.startswith("max_") else "expectations"
    return sections.get(name) or sections.get(re.sub(r":.+", ":*", name))


@cache
def explanations() -> dict[str, str]:
    """The sections whose headings are one or more names in backticks."""
    pages = ((packaged_folder("docs") / page).read_text(encoding="utf-8") for page in ("checks.md", "lints.md"))
    return {
        name: _LINK.sub(r"\1", text).strip()
        for page in pages
        for heading, text in _SECTION.findall(page)
        for name in re.findall(r"`(.+?)`", heading)
    }
