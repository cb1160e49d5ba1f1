"""The argument list of one run."""

import re
from collections.abc import Sequence
from pathlib import Path

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.suite.model import TestDefinition

_PLACEHOLDER = re.compile(r"\{(output_dir|ngpu)\}")
_SET_BY_THE_RUNNER = {
    "--job.config_file": "name the job config with the key 'config'",
    "--job.dump_folder": "each test writes into its own folder, which arguments can name as {output_dir}",
}


def job_arguments(test: TestDefinition, words: Sequence[str], output_dir: Path) -> list[str]:
    """What follows the script or module on the command line. Braces other than our two placeholders stay text."""
    values = {"output_dir": str(output_dir), "ngpu": str(test.ngpu)}
    filled = [_PLACEHOLDER.sub(lambda match: values[match[1]], word) for word in (*test.program.args, *words)]
    if test.program.config is None:
        return filled
    for word in filled:
        option = word.partition("=")[0]
        if advice := _SET_BY_THE_RUNNER.get(option[:2] + option[2:].replace("-", "_")):
            raise UsageError(f"the runner sets {option}; {advice}")
    return ["--job.config_file", str(test.program.config), *filled, "--job.dump_folder", str(output_dir)]
