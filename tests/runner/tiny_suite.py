from pathlib import Path

TINY = Path(__file__).parent / "programs" / "tiny.py"
HEAD = f'[suite]\nscript = "{TINY}"\nngpu = 1\n'


def entry(name, arguments="train", *lines):
    return "\n".join(["[[test]]", f'name = "{name}"', f'overrides = ["{arguments}"]', *lines, ""])


def statuses(result):
    return {test.name: test.status for test in result.tests}
