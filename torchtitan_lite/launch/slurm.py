"""The launcher that submits each job to Slurm. The output folder has to be shared with the nodes."""

import contextlib
import getpass
import math
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Mapping

from torchtitan_lite.errors import UsageError
from torchtitan_lite.launch.environment import job_environment
from torchtitan_lite.launch.job import Job, JobControl, JobOutcome
from torchtitan_lite.launch.local import BOOT, borrowed_libraries
from torchtitan_lite.launch.secrets import redact
from torchtitan_lite.launch.slurm_node import enter_node
from torchtitan_lite.launch.spec import JobSpec
from torchtitan_lite.launch.watchdog import not_started, prepare_folders, watch
from torchtitan_lite.probe.liveness_files import HEARTBEAT
from torchtitan_lite.results.diagnosis import Diagnosis

_SPARE_MINUTES = 10
_LONGEST_PAUSE = 10.0
_OURS_TO_SET = ("array", "error", "job-name", "nodes", "ntasks", "ntasks-per-node", "output", "requeue", "wait", "wrap")
_OVER = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
)
_FORGOTTEN = "FORGOTTEN"
# Slurm accepts such a job, and then lets it wait for ever.
_NEVER_STARTS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|Invalid(Account|QOS)|.*PerJob(Limit)?"
)
_TROUBLES = {
    "NODE_FAIL": "lost a node",
    "BOOT_FAIL": "lost a node, which did not boot",
    "PREEMPTED": "was preempted by a job of higher priority",
    "TIMEOUT": "reached its Slurm time limit; raise `time` in the test's Slurm resources",
    "DEADLINE": "could not start before its Slurm deadline",
    "CANCELLED": "was cancelled by someone else",
}


class SlurmLauncher:
    def __init__(self, env: Mapping[str, str], resources: Mapping[str, str | int]) -> None:
        try:
            import submitit
        except ImportError:
            raise UsageError("--launcher slurm needs submitit: pip install 'torchtitan-lite[slurm]'") from None
        if missing := [name for name in ("sbatch", "srun", "squeue", "scancel") if not shutil.which(name)]:
            raise UsageError(f"--launcher slurm needs Slurm's commands, and cannot find {', '.join(missing)}")
        self._submitit = submitit
        self._env = env
        self._resources = _flags(resources)

    def run(self, job: Job, control: JobControl) -> JobOutcome:
        added = job_environment(job)
        if job.nnodes > 1:
            added = {k: v for k, v in added.items() if k in job.env or not k.endswith("_SOCKET_IFNAME")}
        spec = JobSpec.of(job, {**self._env, **added})
        try:
            flags = self._job_flags(job, spec)
        except UsageError as error:
            return not_started("slurm", str(error))
        prepare_folders(job)
        running = _SlurmJob(job, spec, str(flags["job_name"]))
        try:
            executor = self._submitit.SlurmExecutor(running.folder)
            executor.update_parameters(
                nodes=job.nnodes, signal_delay_s=0, wckey=None, stderr_to_stdout=True, additional_parameters=flags
            )
            at_start = {**self._env, **job.env, **borrowed_libraries()}
            command = [job.python or sys.executable, "-u", BOOT]
            try:
                running.id = executor.submit(enter_node, command, at_start, spec.to_json()).job_id
            except self._submitit.core.utils.FailedJobError as error:
                running.kill()  # Ctrl-C may have ended sbatch after the controller took the job.
                if control.cancel.is_set():
                    return JobOutcome("interrupted", "slurm", 0.0)
                said = [line for line in f"{error}\n{error.__cause__}".splitlines() if line.startswith("sbatch:")]
                return not_started("slurm", f"Slurm refused the job: {'; '.join(said) or error}")
            return watch(job, control, running, "slurm")
        finally:
            running.close()

    def close(self) -> None:
        """Nothing outlives a job."""

    def _job_flags(self, job: Job, spec: JobSpec) -> dict[str, str | int]:
        asked = {**_flags(job.slurm), **self._resources}
        per_node = job.ngpu // job.nnodes
        flags: dict[str, str | int] = {
            "job-name": f"titan-test-{re.sub(r'[^A-Za-z0-9_.-]', '_', job.name)[:60]}-{spec.run_id[:8]}",
            "ntasks-per-node": 1,
            "time": math.ceil(min(job.timeout, 2**24) / 60) + _SPARE_MINUTES,
            "no-requeue": True,
        }
        if "cpus-per-gpu" not in asked:
            flags["cpus-per-task"] = per_node
        if job.device == "cuda" and not any(name == "gres" or name.startswith("gpus") for name in asked):
            flags["gpus-per-node"] = per_node
        # submitit writes its own flags with underscores, and these replace them.
        return {name.replace("-", "_"): value for name, value in {**flags, **asked}.items()}


def _flags(resources: Mapping[str, str | int]) -> dict[str, str | int]:
    """sbatch's long options. One that takes no value is given as `true`."""
    flags: dict[str, str | int] = {}
    for key, value in resources.items():
        name = key.removeprefix("--").replace("_", "-").lower()
        if not re.fullmatch(r"[a-z][a-z0-9-]*", name) or not str(value).isprintable():
            raise UsageError(f"the Slurm resource {key!r} = {value!r} is not an sbatch option with a one-line value")
        if name in _OURS_TO_SET:
            raise UsageError(f"the Slurm resource {key!r} is set by the runner; a test has `nnodes` and `ngpu` instead")
        flags[name] = True if str(value).lower() in ("true", "") else value
    return flags


def _slurm(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=60, start_new_session=True
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


class _SlurmJob:
    """It asks squeue, since submitit's own view of a job needs an accounting database."""

    queued = True

    def __init__(self, job: Job, spec: JobSpec, name: str) -> None:
        self.id = ""
        self.started = False
        self.warnings: list[str] = []
        self.folder = spec.folders.records / "slurm"
        self.folder.mkdir(mode=0o700, exist_ok=True)  # The submission holds the test's variables.
        self._job = job
        self._spec = spec
        self._name = name
        self._state = "PENDING"
        self._refusal = ""
        self._cancelled = False
        self._since = self._asked = time.monotonic()
        self._closed = threading.Event()
        self._spec.live.write(HEARTBEAT, run_id=spec.run_id, time=time.time())
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()

    def _beat(self) -> None:
        while not self._closed.wait(2):
            self._spec.live.write(HEARTBEAT, run_id=self._spec.run_id, time=time.time())

    def wait(self, seconds: float) -> bool:
        time.sleep(seconds)
        nodes = self._nodes()
        self.started = self.started or all(nodes)
        ending = self._cancelled or any(node.get("done") for node in nodes)
        now = time.monotonic()
        # The controller is shared, so it is asked less and less often.
        if now - self._asked >= (0.5 if ending else min(_LONGEST_PAUSE, 0.5 + (now - self._since) / 10)):
            self._ask()
        return self._state in (*_OVER, _FORGOTTEN)

    def _ask(self) -> None:
        answer = _slurm("squeue", "--noheader", "--states=all", f"--jobs={self.id}", "--format=%T|%r")
        self._asked = time.monotonic()
        if answer.returncode and "Invalid job id" not in answer.stderr:
            return  # The controller may be restarting.
        state, _, reason = answer.stdout.strip().partition("|")
        self._state = state or _FORGOTTEN
        if state == "PENDING" and _NEVER_STARTS.fullmatch(reason):
            self._refusal = reason
            self.kill()

    def kill(self) -> None:
        self._cancelled = True
        _slurm("scancel", *([self.id] if self.id else [f"--name={self._name}", f"--user={getpass.getuser()}"]))

    def trouble(self) -> Diagnosis | None:
        summary = None
        if self._refusal:
            summary = f"Slurm refused the job: it could never start ({self._refusal})"
        elif self._state == "OUT_OF_MEMORY":
            return Diagnosis(kind="out_of_memory", summary=f"Slurm job {self.id} used more memory than it asked for")
        elif self._state in _TROUBLES and not (self._state == "CANCELLED" and self._cancelled):
            summary = f"Slurm job {self.id} {_TROUBLES[self._state]}"
        elif lost := [node["name"] for node in self._nodes() if node and not node.get("done")]:
            summary = f"Slurm job {self.id} lost a node: {', '.join(lost)} stopped answering"
        return Diagnosis(kind="infrastructure", summary=summary, first_error=self.last_output()) if summary else None

    def last_output(self) -> str:
        logs = [log.read_text(errors="replace")[-4000:] for log in sorted(self.folder.glob("*_log.out"))]
        return redact("".join(logs), self._spec.env)

    def close(self) -> None:
        self._closed.set()
        self._heart.join()
        with contextlib.suppress(OSError):
            (self._job.folders.logs / "slurm.log").write_text(self.last_output())
        shutil.rmtree(self.folder, ignore_errors=True)

    def _nodes(self) -> list[dict]:
        live = self._spec.live
        names = live.names()
        return [live.read(name) if (name := f"node{node}") in names else {} for node in range(self._job.nnodes)]
