"""A job's view of the files on one machine: `open_view` makes it, and each rank calls `enter`."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torchtitan_lite.launch.isolation import kernel, mirror, mounts
from torchtitan_lite.launch.isolation.policy import Policy
from torchtitan_lite.launch.job import BOOT, LIBRARIES_VARIABLE, JobSpec

Level = Literal["overlay", "landlock", "python"]
LEVEL = "level"
"""A file in the store, through which the runner learns what another machine offered."""


class View(NamedTuple):
    policy: Policy
    level: Level
    staging: str
    """Where a process inside finds the staging folder."""
    holder: int = 0
    """The process whose namespaces make the view."""
    problem: str = ""
    """Why the level is not `overlay`."""

    @staticmethod
    def of(fields: Sequence[Any]) -> "View":
        return View(Policy(*fields[0]), *fields[1:])

    @property
    def cwd(self) -> str:
        is_mirrored = self.level != "overlay" and self.policy.rule(self.policy.cwd) == "private"
        return (mirror.root(self.policy) if is_mirrored else "") + self.policy.cwd


@contextmanager
def with_view(spec: JobSpec, env: Mapping[str, str], nnodes: int = 0) -> Iterator[JobSpec]:
    """The spec for this machine's ranks, while they run. `env` is what their own variables are added to."""
    if spec.isolation is None:
        yield spec
        return
    with open_view(Policy(*spec.isolation), {**env, **spec.env}, nnodes) as view:
        yield replace(spec, view=view)


@contextmanager
def open_view(policy: Policy, env: Mapping[str, str], nnodes: int = 0) -> Iterator[View]:
    """At the best level that this machine offers. `env` is the job's whole environment.

    A node of a Slurm job gives `nnodes`. It goes on to supervise the ranks, and ends any other child that it has.
    """
    policy = policy.on_this_machine(env)
    level_file = Path(policy.store, LEVEL)
    earlier = level_file.read_text() if level_file.exists() else None
    problem = "an overlay is not shared between nodes" if nnodes > 1 else "the test's first job had no overlay"
    if nnodes <= 1 and earlier in (None, "overlay"):
        # No overlay can cover a temporary folder that has mounts in it.
        for wanted in [policy, *[policy._replace(is_private=False)] * policy.is_private]:
            with _holder(wanted, detached=nnodes > 0) as answer:
                if "holder" in answer:
                    level_file.write_text("overlay")
                    yield View(wanted, "overlay", answer["staging"], int(answer["holder"]))
                    return
        problem = answer["problem"]
        if earlier:
            raise OSError(f"cannot show this job the files that the test's earlier jobs wrote: {problem}")
    policy = policy._replace(is_private=False)
    view = View(policy, "landlock" if kernel.has_landlock() else "python", policy.staging, problem=problem)
    if view.cwd != policy.cwd:
        mirror.create(policy)
    level_file.write_text(view.level)
    yield view


@contextmanager
def _holder(policy: Policy, detached: bool) -> Iterator[dict[str, str]]:
    with subprocess.Popen(
        [sys.executable, "-S", BOOT, f"{mounts.__name__}:hold", "detached" if detached else ""],
        env={**os.environ, LIBRARIES_VARIABLE: ""},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # Only the runner handles Ctrl-C.
    ) as process:
        assert process.stdin and process.stdout
        print(json.dumps(policy), file=process.stdin, flush=True)
        line = process.stdout.readline()
        if detached:
            process.wait()
        try:
            yield json.loads(line) if line.startswith("{") else {"problem": f"its process failed: {line.strip()}"}
        finally:
            with suppress(OSError):  # Closing would not do, since a rank that cannot be killed may share the pipe.
                os.write(process.stdin.fileno(), b"\n")
            process.stdout.read()  # Until the overlays are unmounted.


def enter(view: View) -> None:
    """Put this process, which must have one thread, and its descendants under the kernel's part of the isolation."""
    if view.level == "overlay":
        is_new_user_namespace = not os.path.samefile("/proc/self/ns/user", f"/proc/{view.holder}/ns/user")
        if is_new_user_namespace:
            kernel.join_namespace(view.holder, "user")
        kernel.join_namespace(view.holder, "mnt")
        if is_new_user_namespace and os.geteuid() != 0:
            kernel.drop_capabilities()
    elif view.level == "landlock":
        policy = view.policy
        # Landlock can allow only what exists.
        for path in (*policy.writes, *(path for path in policy.shared if os.path.isdir(os.path.dirname(path)))):
            with suppress(OSError):
                os.makedirs(os.path.dirname(path) if Path(path).suffix else path, exist_ok=True)
                if path in policy.writes:
                    Path(path).open("x").close()
        allowed = (*policy.shared, *policy.writes, policy.own, policy.staging, policy.store)
        kernel.allow_writes_only_to(filter(os.path.exists, allowed))
