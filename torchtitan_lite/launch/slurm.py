"""The launcher that submits each job to Slurm. The output folder has to be shared with the nodes."""

import contextlib
import getpass
import math
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.live import HEARTBEAT, Heartbeat, NodeState
from torchtitan_lite.core.outcome import JobOutcome, LauncherFailure
from torchtitan_lite.core.secrets import redact
from torchtitan_lite.launch.environment import hash_environment, job_environment, simulated_environment
from torchtitan_lite.launch.job import BOOT, Job, JobControl, JobSpec
from torchtitan_lite.launch.launchers import LauncherSettings
from torchtitan_lite.launch.local import probe_libraries
from torchtitan_lite.launch.slurm_node import enter_node, read_nodes
from torchtitan_lite.launch.watchdog import not_started, prepare_folders, watch

_SPARE_MINUTES = 10
_LONGEST_QUERY_INTERVAL = 10.0
_RESERVED_OPTIONS = (
    "array",
    "error",
    "job-name",
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "output",
    "requeue",
    "wait",
    "wrap",
)
_RESERVED_VARIABLES = ("SBATCH_ARRAY_INX", "SBATCH_ERROR", "SBATCH_OUTPUT", "SBATCH_REQUEUE", "SBATCH_WAIT")
_FINAL_STATES = (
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
_NEVER_STARTS = re.compile(r"Partition(Config|TimeLimit)|BadConstraints|Invalid(Account|QOS)|.*PerJob(Limit)?")
_FAILURE_STATES = {
    "NODE_FAIL": "lost a node",
    "BOOT_FAIL": "lost a node, which did not boot",
    "PREEMPTED": "was preempted by a job of higher priority",
    "SUSPENDED": "was preempted: Slurm suspended it",
    "TIMEOUT": "reached its Slurm time limit; raise `time` in the test's Slurm resources",
    "DEADLINE": "could not start before its Slurm deadline",
    "CANCELLED": "was cancelled by someone else",
}


class SlurmLauncher:
    def __init__(self, settings: LauncherSettings) -> None:
        try:
            import submitit
        except ImportError:
            raise UsageError("--launcher slurm needs submitit: pip install 'torchtitan-lite[slurm]'") from None
        if missing := [name for name in ("sbatch", "srun", "squeue", "scancel") if not shutil.which(name)]:
            raise UsageError(f"--launcher slurm needs Slurm's commands, and cannot find {', '.join(missing)}")
        self._submitit = submitit
        self._env = {**settings.env, **hash_environment({**os.environ, **settings.env}, 0)}
        self._resources = sbatch_options(settings.slurm, "--slurm")

    def run(self, job: Job, control: JobControl) -> JobOutcome:
        added = job_environment(job)
        if job.nnodes > 1:
            added = {k: v for k, v in added.items() if k in job.env or not k.endswith("_SOCKET_IFNAME")}
        spec = JobSpec.of(job, {**self._env, **added})
        flags = self._job_flags(job, spec)
        prepare_folders(job)
        running = _SlurmJob(job, spec, str(flags["job_name"]))
        try:
            executor = self._executor(running.folder, self._command_line_options(job, flags))
            executor.update_parameters(
                nodes=job.nnodes,
                signal_delay_s=0,
                wckey=None,
                stderr_to_stdout=True,
                additional_parameters=flags,
                srun_args=_srun_options(flags),
            )
            at_start = {**self._env, **job.env, **simulated_environment(job.device_library), **probe_libraries()}
            command = [job.python or sys.executable, "-u", BOOT]
            try:
                running.id = executor.submit(enter_node, command, at_start, spec.to_json()).job_id
            except self._submitit.core.utils.FailedJobError as error:
                running.kill()  # Ctrl-C may have ended sbatch after the controller took the job.
                if control.cancel.is_set():
                    return JobOutcome(ending="interrupted", launcher="slurm")
                errors = re.findall(r"^sbatch: (?:error: )?(.*)", f"{error}\n{error.__cause__}", re.MULTILINE)
                return not_started(job, "slurm", f"Slurm refused the job: {'; '.join(errors) or error}")
            return watch(job, control, running, "slurm")
        finally:
            running.close()

    def close(self) -> None:
        """Nothing outlives a job."""

    def _executor(self, folder: Path, options: list[str]) -> Any:
        class Executor(self._submitit.SlurmExecutor):  # type: ignore[name-defined]
            def _make_submission_command(self, submission_file_path: Path) -> list[str]:
                unset = [arg for name in _RESERVED_VARIABLES for arg in ("-u", name)]
                return ["env", *unset, "sbatch", *options, str(submission_file_path)]

        return Executor(folder)

    def _command_line_options(self, job: Job, flags: Mapping[str, str | int]) -> list[str]:
        """An exported `SBATCH_*` variable overrides the batch script, but not the command line."""
        asked = {**sbatch_options(job.slurm, job.name), **self._resources, "job-name": flags["job_name"]}
        return [
            f"--{name}" if value is True else f"--{name}={value}" for name, value in asked.items() if value is not False
        ]

    def _job_flags(self, job: Job, spec: JobSpec) -> dict[str, str | int]:
        asked = {**sbatch_options(job.slurm, job.name), **self._resources}
        flags: dict[str, str | int] = {
            "job-name": f"titan-test-{re.sub(r'[^A-Za-z0-9_.-]', '_', job.name)[:60]}-{spec.job_id[:8]}",
            "ntasks-per-node": 1,
            "time": math.ceil(min(job.timeout, 2**24) / 60) + _SPARE_MINUTES,
            "no-requeue": True,
        }
        if "cpus-per-gpu" not in asked:
            flags["cpus-per-task"] = max(job.ngpu // job.nnodes, job.gpus_per_node)
        if job.device == "cuda" and not any(name == "gres" or name.startswith("gpus") for name in asked):
            flags["gpus-per-node"] = job.gpus_per_node
        # submitit writes its own flags with underscores, and these replace them.
        return {name.replace("-", "_"): value for name, value in {**flags, **asked}.items() if value is not False}


def sbatch_options(resources: Mapping[str, str | int], source: str) -> dict[str, str | int]:
    """sbatch's long options. One that takes no value is given as `true`, and `false` leaves it out."""
    flags: dict[str, str | int] = {}
    for key, value in resources.items():
        name = key.removeprefix("--").replace("_", "-").lower()
        if not re.fullmatch(r"[a-z][a-z0-9-]*", name) or not str(value).isprintable():
            raise UsageError(f"{source}: {key!r} = {value!r} is not an sbatch option with a one-line value")
        if name in _RESERVED_OPTIONS:
            raise UsageError(f"{source}: the Slurm resource {key!r} is set by the runner; a test has nnodes and ngpu")
        flags[name] = {"true": True, "": True, "false": False}.get(str(value).lower(), value)
    return flags


def _srun_options(flags: Mapping[str, str | int]) -> list[str]:
    # The remaining nodes must keep running, to show which one was lost.
    options = ["--kill-on-bad-exit=0", "--wait=0", "--export=ALL"]
    if "cpus_per_task" in flags:  # In Slurm 22.05 and 23.02 srun does not inherit it from sbatch.
        options.append(f"--cpus-per-task={flags['cpus_per_task']}")
    return options


def _slurm(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=60, start_new_session=True
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


class _SlurmJob:
    """The state comes from squeue, since submitit's job state needs an accounting database."""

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
        self._state_before_cancel = ""
        self._terminated = False
        self._submit_time = self._query_time = time.monotonic()
        self._closed = threading.Event()
        self._spec.live.write(HEARTBEAT, Heartbeat(spec.job_id, time.time()))
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)
        self._heartbeat.start()

    @property
    def queued(self) -> bool:
        return self._state != "RUNNING"

    def _beat(self) -> None:
        while not self._closed.wait(2):
            self._spec.live.write(HEARTBEAT, Heartbeat(self._spec.job_id, time.time()))

    def wait(self, seconds: float) -> bool:
        time.sleep(seconds)
        nodes = self._nodes()
        self.started = self.started or all(nodes)
        ending = self._cancelled or any(node and node.done for node in nodes)
        now = time.monotonic()
        # The controller is shared, so the interval between queries grows.
        if now - self._query_time >= (
            0.5 if ending else min(_LONGEST_QUERY_INTERVAL, 0.5 + (now - self._submit_time) / 10)
        ):
            self._query_state()
            if self._refusal and not self._cancelled:
                self.kill()
        return self._state in (*_FINAL_STATES, _FORGOTTEN)

    def _query_state(self) -> None:
        answer = _slurm("squeue", "--noheader", "--states=all", f"--jobs={self.id}", "--format=%T|%r|%P")
        self._query_time = time.monotonic()
        if not self._cancelled:
            self._terminated = any(node and node.terminated for node in self._nodes())
        if answer.returncode and "Invalid job id" not in answer.stderr:
            return  # The controller may be restarting.
        state, reason, partitions, *_ = *answer.stdout.strip().split("|"), "", ""
        self._state = state or _FORGOTTEN
        if state == "PENDING" and _NEVER_STARTS.fullmatch(reason):
            self._refusal = reason
        # Slurm gives this reason for drained nodes too, and they may come back.
        if state == "PENDING" and reason == "PartitionNodeLimit" and not any(map(self._fits, partitions.split(","))):
            self._refusal = reason

    def _fits(self, partition: str) -> bool:
        shown = _slurm("scontrol", "show", "partition", partition).stdout
        limits = {name: int(value) for name, value in re.findall(r"\b(Min|Max|Total)Nodes=(\d+)", shown)}
        return limits.get("Min", 0) <= self._job.nnodes <= min(limits.get(name, math.inf) for name in ("Max", "Total"))

    def kill(self) -> None:
        if self.id:
            self._query_state()
        self._cancelled, self._state_before_cancel = True, self._state
        _slurm("scancel", *([self.id] if self.id else [f"--name={self._name}", f"--user={getpass.getuser()}"]))

    def failure(self) -> LauncherFailure | None:
        summary, state = None, self._state
        if state == "CANCELLED" and self._cancelled and self._state_before_cancel != "COMPLETING":
            state = self._state_before_cancel
        if self._refusal:
            summary = f"Slurm refused the job: it could never start ({self._refusal})"
        elif state == "OUT_OF_MEMORY":
            return LauncherFailure(
                kind="out_of_memory", summary=f"Slurm job {self.id} used more memory than it asked for"
            )
        elif state in _FAILURE_STATES:
            summary = f"Slurm job {self.id} {_FAILURE_STATES[state]}"
        elif self._terminated:
            summary = f"Slurm job {self.id} was sent SIGTERM, as when it is preempted with a grace time"
        elif lost := [node.name for node in self._nodes() if node and not node.done]:
            summary = f"Slurm job {self.id} lost a node: {', '.join(lost)} stopped answering"
        return LauncherFailure(summary=summary, output=self.last_output()) if summary else None

    def last_output(self) -> str:
        logs = [log.read_text(errors="replace")[-4000:] for log in sorted(self.folder.glob("*_log.out"))]
        return redact("".join(logs), self._spec.env, self._spec.args)

    def close(self) -> None:
        self._closed.set()
        self._heartbeat.join()
        with contextlib.suppress(OSError):
            (self._job.folders.logs / "slurm.log").write_text(self.last_output())
        shutil.rmtree(self.folder, ignore_errors=True)

    def _nodes(self) -> list[NodeState | None]:
        return read_nodes(self._spec, self._job.nnodes)
