"""The launcher that runs torchrun itself."""

import shutil
import sys
from collections.abc import Mapping

from torchtitan_lite.launch.environment import job_environment
from torchtitan_lite.launch.job import Job, JobControl, JobOutcome
from torchtitan_lite.launch.lines import write_line
from torchtitan_lite.launch.local import Child, LocalJob
from torchtitan_lite.launch.spec import JobSpec
from torchtitan_lite.launch.watchdog import not_started, prepare_folders, watch


class TorchrunLauncher:
    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env

    def run(self, job: Job, control: JobControl) -> JobOutcome:
        python = shutil.which(job.python or sys.executable)
        if python is None:
            return not_started("torchrun", f"the interpreter {job.python} does not exist or cannot be run")
        prepare_folders(job)
        keeper = Child("torchtitan_lite.launch.torchrun_agent:keep_torchrun", [python], self._env)

        def last_output() -> str:
            log = job.folders.logs / "torchrun.log"
            return keeper.last_output() + (log.read_text(errors="replace")[-4000:] if log.exists() else "")

        try:
            write_line(keeper.socket, JobSpec.of(job, job_environment(job)).to_json())
            return watch(job, control, LocalJob(keeper.socket, last_output), "torchrun")
        finally:
            keeper.close(patience=10)

    def close(self) -> None:
        """Nothing outlives a job."""
