"""A job as it is sent to the processes that start it. They may run under another Python, so it travels as JSON."""

from __future__ import annotations

import json
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchtitan_lite.core.folders import JobFolders
from torchtitan_lite.core.live import LiveFolder
from torchtitan_lite.probe.context import ProbeSettings

if TYPE_CHECKING:
    from torchtitan_lite.launch.job import Job


@dataclass(frozen=True)
class JobSpec:
    run_id: str
    test_dir: str
    run: int
    cwd: str
    ngpu: int
    script: str | None
    module: str | None
    args: list[str]
    env: dict[str, str]
    device: str
    probe: dict[str, Any]

    @staticmethod
    def of(job: Job, env: dict[str, str]) -> JobSpec:
        return JobSpec(
            run_id=str(uuid.uuid4()),
            test_dir=str(job.folders.test_dir.absolute()),
            run=job.folders.run,
            cwd=str(job.cwd.absolute()),
            ngpu=job.ngpu,
            script=str(job.script) if job.script else None,
            module=job.module,
            args=list(job.args),
            env=env,
            device=job.device,
            probe=asdict(job.probe),
        )

    @staticmethod
    def from_json(text: str) -> JobSpec:
        return JobSpec(**json.loads(text))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def folders(self) -> JobFolders:
        return JobFolders(Path(self.test_dir), self.run)

    @property
    def live(self) -> LiveFolder:
        return LiveFolder(self.folders)

    @property
    def settings(self) -> ProbeSettings:
        fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in self.probe.items()}
        return ProbeSettings(**fields)
