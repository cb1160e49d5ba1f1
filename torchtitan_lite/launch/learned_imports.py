"""For `preload = "auto"`: what one job of a program imported itself is preloaded for the program's later jobs."""

import threading
from collections import defaultdict
from collections.abc import Hashable

from torchtitan_lite.core.outcome import JobOutcome
from torchtitan_lite.launch.job import Job
from torchtitan_lite.launch.preload import Preparation

# Each preparation keeps a server. The first holds most; a later one has what only a resume or a replay imports.
_MOST_PREPARATIONS = 3


class LearnedImports:
    def __init__(self) -> None:
        self._preparations: dict[Hashable, list[Preparation]] = defaultdict(list)
        self._lock = threading.Lock()

    def preparations(self, job: Job) -> list[Preparation]:
        with self._lock:
            return list(self._preparations[_program(job)]) if job.learns_imports else []

    def learn(self, job: Job, outcome: JobOutcome) -> None:
        """A module that the server has left out is not tried again."""
        with self._lock:
            known = self._preparations[_program(job)]
            tried = {name for preparation in known for name in preparation.modules}
            new = dict.fromkeys(name for rank in outcome.imports for name in rank.modules if name not in tried)
            if new and outcome.finished and len(known) < _MOST_PREPARATIONS:
                variables = {*job.env, *(name for rank in outcome.imports for name in rank.variables)}
                known.append(Preparation(tuple(new), program_variables=tuple(sorted(variables))))


def _program(job: Job) -> Hashable:
    before = job.preload, job.warm_up, job.probe.controls.moves
    return job.script, job.module, job.cwd, job.device_library, frozenset(job.env.items()), before
