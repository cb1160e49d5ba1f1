"""`{env:NAME}` in a suite. Plans, manifests and commands keep the name, and only a running job gets the value.

The launcher needs the values of `env` and `remote_cache`. Each rank fills in its own arguments.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.outcome import JobOutcome
from torchtitan_lite.core.secrets import fill_variables, named_variables
from torchtitan_lite.launch.job import Job, JobControl, Launcher
from torchtitan_lite.suite.model import TestDefinition

_NAMED_VARIABLE = "TITAN_TEST_NAMED"


def filled_texts(test: TestDefinition, args: Iterable[str]) -> list[str]:
    """The arguments and the values of `env`, as a rank gets them. Raises `UsageError` if a variable is not set."""
    try:
        env = _filled(test.env)
        fill_variables(test.remote_cache or "", os.environ)
        known = {**os.environ, **env}
        return [*(fill_variables(arg, known) for arg in args), *env.values()]
    except UsageError as error:
        raise UsageError(f"{test.origin}: {error}") from None


@dataclass(frozen=True)
class FillingLauncher:
    launcher: Launcher

    def run(self, job: Job, control: JobControl) -> JobOutcome:
        env = _filled(job.env)
        if names := named_variables([*job.env.values(), *job.runner_env.values()]):
            # This tells the job's processes which values to mask.
            env[_NAMED_VARIABLE] = " ".join(f"{{env:{name}}}" for name in names)
        return self.launcher.run(replace(job, env=env, runner_env=_filled(job.runner_env)), control)

    def close(self) -> None:
        self.launcher.close()


def _filled(env: Mapping[str, str]) -> dict[str, str]:
    return {name: fill_variables(value, os.environ) for name, value in env.items()}
