"""Follows the recipes of docs/architecture.md in a copy of the package, and keeps the page's lists true."""

import gzip
import re
import shutil

from tests.docs.pages import samples_of
from tests.helpers import ROOT, run_suite
from tests.runner.tiny_suite import HEAD, entry
from torchtitan_lite.core.records import RECORD_KINDS

PAGE = ROOT / "docs" / "architecture.md"
TEXT = PAGE.read_text(encoding="utf-8")


def insert_after(path, anchor, line):
    text = path.read_text()
    assert anchor in text
    path.write_text(text.replace(anchor, anchor + line, 1))


def test_the_recipes_add_a_check_a_lint_a_record_and_a_launcher(tmp_path):
    package = shutil.copytree(ROOT / "torchtitan_lite", tmp_path / "torchtitan_lite")
    (tmp_path / "docs").symlink_to(ROOT / "docs")  # The page quotes the manual.
    for sample in samples_of(PAGE):
        if sample.title:
            with (tmp_path / sample.title).open("a") as file:
                file.write(sample.text)
    check_line, lint_line, launcher_line = re.findall(r'`("[^`]+",)`', TEXT)
    insert_after(package / "checks" / "__init__.py", "_MODULES = [", check_line)
    insert_after(package / "core" / "manifest.py", "LintId = Literal[", lint_line)
    insert_after(package / "launch" / "launchers.py", "LAUNCHERS = {", launcher_line)
    insert_after(package / "probe" / "install.py", '"record.profiler:Profiler",', '"record.threads:ThreadRecorder",')

    suite = HEAD + entry("falls") + entry("rises", "scale 20")
    run = run_suite(tmp_path, suite, "--launcher", "serial", env={"PYTHONPATH": str(tmp_path)})

    assert run.check("falls", "loss_falls").passed and run["falls"].status == "passed"
    assert run["rises"].status == "failed" and "the loss went from 60 to 540" in run["rises"].reason
    assert [[lint.id for lint in run[name].lints] for name in ("falls", "rises")] == [[], ["huge_gradient"]]
    assert "loss_falls" in (run.out / "report.html").read_text()
    assert run["falls"].jobs[0].launcher == "serial"
    assert gzip.decompress((run.out / "falls/records/run1/rank0.jsonl.gz").read_bytes()).count(b'"threads"') == 2


def test_the_page_lists_every_kind_of_record():
    table = TEXT.partition("## Records")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\|([^|]+)\|", table, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == set(RECORD_KINDS)


def test_every_source_file_that_the_page_names_exists():
    named = re.findall(r"`((?:\w+/)+\w+\.py)`", TEXT)
    assert named
    assert [
        name for name in named if not any((root / name).exists() for root in (ROOT, ROOT / "torchtitan_lite"))
    ] == []
