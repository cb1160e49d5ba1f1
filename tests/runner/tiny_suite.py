from pathlib import Path

HEAD = f'[suite]\nscript = "{Path(__file__).parent / "programs" / "tiny.py"}"\nngpu = 1\n'


def entry(name, arguments="train", *lines):
    return "\n".join(["[[test]]", f'name = "{name}"', f'overrides = ["{arguments}"]', *lines, ""])


def statuses(result):
    return {test.name: test.status for test in result.tests}
