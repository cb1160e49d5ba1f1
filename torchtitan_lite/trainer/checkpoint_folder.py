"""The folder of a job's checkpoints. A checkpoint gets its name, `step-N`, only once it is complete."""

import json
import re
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.core.files import read_text

MANIFEST = "trainer.json"
MANIFEST_VERSION = 1
_PARTIAL, _REPLACED, _DELETED = ".partial", ".replaced", ".deleted"


@dataclass(frozen=True)
class Manifest:
    step: int
    weights_only: bool
    dtype: str
    layout: dict[str, int]
    device: str
    data_position: int
    schedule_position: int
    version: int = MANIFEST_VERSION


class CheckpointFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def of_step(self, step: int, suffix: str = "") -> Path:
        return self.path / f"step-{step}{suffix}"

    def partial(self, step: int) -> Path:
        return self.of_step(step, _PARTIAL)

    def steps(self, suffix: str = "") -> list[int]:
        names = (re.fullmatch(rf"step-(0|[1-9][0-9]*){re.escape(suffix)}", p.name) for p in self.path.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def manifest(self, step: int) -> Manifest:
        path = self.of_step(step) / MANIFEST
        try:
            fields = json.loads(read_text(path))
            if fields["version"] != MANIFEST_VERSION:
                raise UsageError(f"{path}: has version {fields['version']}; this trainer reads {MANIFEST_VERSION}")
            return Manifest(**fields)
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"{path}: damaged; choose another checkpoint with checkpoint.load_step") from None

    def publish(self, manifest: Manifest) -> None:
        step = manifest.step
        (self.partial(step) / MANIFEST).write_text(json.dumps(asdict(manifest), indent=1), encoding="utf-8")
        if self.of_step(step).exists():
            self.of_step(step).rename(self.of_step(step, _REPLACED))
        self.partial(step).rename(self.of_step(step))
        shutil.rmtree(self.of_step(step, _REPLACED), ignore_errors=True)

    def keep_latest(self, count: int, newest: int) -> None:
        """Never deletes a seed checkpoint, or one after `newest` that an earlier job saved."""
        for step in [step for step in self.steps() if 0 < step <= newest][:-count]:
            shutil.rmtree(self.of_step(step).rename(self.of_step(step, _DELETED)))

    def recover(self) -> None:
        """Cleans up after an interrupted save."""
        for step in self.steps(_REPLACED):
            if not self.of_step(step).exists():
                self.of_step(step, _REPLACED).rename(self.of_step(step))
        for suffix in (_PARTIAL, _REPLACED, _DELETED):
            for step in self.steps(suffix):
                shutil.rmtree(self.of_step(step, suffix))
