"""Rebuilds faults from public reports, and prints what catches each: `python -m benchmarks.reported_faults [OUT]`.

Each sound script is committed to a new repository and must pass. A fault is then edited into it, and it is tried
with default options: alone, and against that commit.
"""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import tomli

from torchtitan_lite.results.storage import load_results

SCRIPTS = Path(__file__).parent / "faults" / "reported"


def findings(folder: Path, report: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The checks that failed, and the lints that only warned."""
    command = [sys.executable, "-m", "torchtitan_lite", "try", report["script"], "--against", "HEAD"]
    command += ["--ngpu", str(report.get("ranks", 2)), "--device", "cpu", "--out", f"{folder}.out"]
    subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL)
    tests = load_results(Path(f"{folder}.out")).tests
    if crashed := [test.reason for test in tests if test.diagnosis]:
        raise SystemExit(f"a job in {folder}.out did not finish: {crashed[0]}")
    failed = [check.name.removeprefix("lint:") for test in tests for check in test.checks if check.passed is False]
    warned = [lint.id for test in tests for lint in test.lints if lint.id not in failed]
    return list(dict.fromkeys(failed)), list(dict.fromkeys(warned))


def repository(folder: Path, script: str, edits: list[list[str]]) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(SCRIPTS, folder)
    for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm sound"):
        subprocess.run(["git", *words.split()], cwd=folder, check=True)
    text = (folder / script).read_text(encoding="utf-8")
    for old, new in edits:
        assert text.count(old) == 1, f"{script} must have {old!r} once"
        text = text.replace(old, new)
    (folder / script).write_text(text, encoding="utf-8")
    return folder


def main(out: Path) -> int:
    reports = tomli.loads((SCRIPTS / "reports.toml").read_text(encoding="utf-8"))["report"]
    print("| Reported fault | Report | `try` fails | `try` warns | `--against` |\n|---|---|---|---|---|")
    counts = [0, 0, 0]
    for number, report in enumerate(reports, 1):
        failed, warned = findings(repository(out / str(number), report["script"], report["edits"]), report)
        # The comparison with the commit is one more check, and changes none of the others.
        alone = [name for name in failed if name != "unchanged"]
        _, name, _, issue = report["url"].split("/")
        cells = [", ".join(f"`{one}`" for one in names) for names in (alone, warned)]
        link = f"[{name} {issue}](https://github.com/{report['url']})"
        against = "fails" if failed else "missed"
        print(f"| {report['what']} | {link} | {cells[0] or ('' if warned else 'missed')} | {cells[1]} | {against} |")
        counts = [n + bool(new) for n, new in zip(counts, (alone, warned and not alone, failed), strict=True)]
    print(f"| **Of {len(reports)}** | | **{counts[0]}** | **{counts[1]} more** | **{counts[2]}** |")
    for script, report in {report["script"]: report for report in reports}.items():
        if any(found := findings(repository(out / Path(script).stem, script, []), report)):
            print(f"the sound {script} was not quiet: {found}", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else "outputs/reported_faults").absolute()))
