"""Keeps the references of commands, flags and suite keys equal to what the product takes."""

import argparse
import re
from importlib import import_module
from types import SimpleNamespace
from typing import get_args

import pytest

import torchtitan_lite
from tests.docs.pages import PAGES
from tests.helpers import ROOT
from torchtitan_lite.cli.main import COMMANDS
from torchtitan_lite.compare.tolerances import DEFAULTS
from torchtitan_lite.core.manifest import Expect, Tolerance
from torchtitan_lite.pytest_plugin import pytest_addoption
from torchtitan_lite.results.model import Stage, Status
from torchtitan_lite.suite.entries import Entry, SuiteTable


def sections(page, level="##"):
    """The text under each heading of that level, by its title."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return dict(re.findall(rf"^{level} (.+?)\n(.*?)(?=^#{{1,{len(level)}}} |\Z)", text, re.MULTILINE | re.DOTALL))


def first_column(text):
    """The code spans in the first cells of a text's tables."""
    cells = re.findall(r"^\|((?:\\\||[^|\n])+)\|", text, re.MULTILINE)
    return [span.replace("\\|", "|") for cell in cells for span in re.findall(r"`(.+?)`", cell)]


def documented_flags(title):
    """Each flag with its value, from the command's own table and from the groups of flags that it links to."""
    page = sections("commands.md")
    groups = [
        f"{group.capitalize()} flags" for group in re.findall(r"\(#(\w+)-flags\)", page[title].partition("###")[0])
    ]
    return dict(span.partition(" ")[::2] for name in (title, *groups) for span in first_column(page[name]))


def test_the_reference_has_every_command():
    assert {title.strip("`") for title in sections("commands.md") if title.startswith("`")} == set(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_reference_has_every_flag_of_a_command(name):
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f"torchtitan_lite.cli.{COMMANDS[name][0]}").add_arguments(parser)
    actions, documented = parser._option_string_actions, documented_flags(f"`{name}`")
    assert documented.keys() == actions.keys()
    for flag, value in documented.items():
        assert bool(value) == (actions[flag].nargs != 0), flag
        if "|" in value:
            assert value.split("|") == list(actions[flag].choices), flag


def test_the_reference_has_every_option_of_the_pytest_plugin():
    flags, settings = [], []
    group = SimpleNamespace(addoption=lambda flag, **_: flags.append(flag))
    pytest_addoption(SimpleNamespace(getgroup=lambda *_: group, addini=lambda name, *_, **__: settings.append(name)))
    assert documented_flags("pytest").keys() == set(flags)
    assert settings and all(f"`{name}`" in sections("commands.md")["pytest"] for name in settings)


def test_the_reference_has_every_suite_key_once():
    page = sections("suites.md")
    assert sorted(first_column(page["Keys"])) == sorted(Entry.model_fields | SuiteTable.model_fields)
    assert sorted(first_column(page["`expect`"])) == sorted(Expect.model_fields)


def test_the_table_of_tolerances_has_the_defaults():
    table = [line for line in sections("checks.md")["Tolerances"].splitlines() if line.startswith("| ")]
    (_, *keys), *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in table)
    assert set(keys) == set(Tolerance.model_fields)
    assert {
        precision: dict(zip(keys, map(float, values), strict=True))
        for precisions, *values in rows
        for precision in precisions.lower().split(", ")
    } == DEFAULTS


def test_the_manual_has_every_status_and_stage():
    assert set(first_column(sections("checks.md")["Statuses"])) == set(get_args(Status))
    assert first_column(sections("checks.md", "###")["`matches`"]) == list(get_args(Stage))


def test_the_manual_shows_every_public_name_and_the_readme_lists_every_page():
    readme, *pages = PAGES
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    assert [name for name in torchtitan_lite.__all__ if name not in text] == []
    assert [page.name for page in pages if f"](docs/{page.name})" not in readme.read_text(encoding="utf-8")] == []
