"""The plain command that reproduces a job."""

import os
import re
import shlex

from torchtitan_lite.core.secrets import VARIABLE, is_secret, redact, redact_args
from torchtitan_lite.launch.job import Job
from torchtitan_lite.launch.placeholders import RANK_PLACEHOLDER

SIMULATED_NOTE = "# torchrun has no simulated GPUs: this uses real ones, if any"


def torchrun_command(job: Job) -> str:
    """A line for a POSIX shell that runs the job on one machine, with no probe.

    The shell reads each `{env:NAME}`, and each secret of `env`, from the variable of that name.
    """
    known = {**os.environ, **job.runner_env, **job.env}
    env = dict(job.env)
    if job.device == "cpu":
        env["CUDA_VISIBLE_DEVICES"] = ""
    if job.ngpu == 1:  # With more ranks, torchrun does this by itself.
        env.setdefault("OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "1"))
    settings = [_assignment(name, value, known) for name, value in env.items()]
    if not all(_is_shell_name(name) for name in env):
        settings.insert(0, "env")
    torchrun = [job.python, "-m", "torch.distributed.run"] if job.python else ["torchrun"]
    program = ["-m", job.module] if job.module else [str(job.script)]
    args = [*torchrun, "--standalone", "--nproc_per_node", str(job.ngpu), *program, *job.args]
    command = " ".join(map(_quoted, redact_args(args, known)))
    note = [SIMULATED_NOTE] if job.device == "simulated" else []
    if left := [match[0] for arg in job.args for match in RANK_PLACEHOLDER.finditer(arg)]:
        note.append(f"# fill in {' and '.join(dict.fromkeys(left))}")
    return " ".join(["cd", shlex.quote(str(job.cwd)), "&&", *settings, command, *note])


def _is_shell_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name))


def _assignment(name: str, value: str, known: dict[str, str]) -> str:
    secret = (is_secret(name) and not VARIABLE.search(value)) or redact(value, known) != value
    if not _is_shell_name(name):
        return _quoted(f"{name}={'' if secret else value}")
    return f'{name}="${name}"' if secret else f"{name}={_quoted(value)}"


def _quoted(text: str) -> str:
    parts = VARIABLE.split(text)  # Plain text and names alternate.
    return (
        "".join(f'"${part}"' if index % 2 else part and shlex.quote(part) for index, part in enumerate(parts)) or "''"
    )
