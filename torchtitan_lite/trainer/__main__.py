"""`torchrun --nproc_per_node N -m torchtitan_lite.trainer --job.config_file FILE [--section.key value ...]`"""

import logging
import os
import sys
from collections.abc import Sequence

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.trainer.config import describe_options, idle_options, load_job_config
from torchtitan_lite.trainer.validate import check_job, missing_requirement


def main(argv: Sequence[str]) -> int:
    if "--help" in argv or "-h" in argv:
        print(f"usage: {__doc__.strip('`')}\n\n{describe_options()}")
        return 0
    _log_to_stdout()
    try:
        config = load_job_config(argv)
        degrees = check_job(config, int(os.environ.get("WORLD_SIZE", 1)))
        if reason := missing_requirement(config):
            raise UsageError(reason)
        for warning in idle_options(config):
            print(f"warning: {warning}", file=sys.stderr)
        from torchtitan_lite.trainer.train import run_job  # Late, so that a bad option fails before torch loads.

        run_job(config, degrees)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


def _log_to_stdout() -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter(f"[rank {int(os.environ.get('RANK', 0))}] %(message)s"))
    log = logging.getLogger("torchtitan_lite.trainer")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


if __name__ == "__main__" and (status := main(sys.argv[1:])):
    sys.exit(status)
