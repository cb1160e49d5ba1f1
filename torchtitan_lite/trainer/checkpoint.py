"""Saving, exporting and loading through torch's distributed checkpoint."""

import logging
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.trainer import huggingface, randomness
from torchtitan_lite.trainer.checkpoint_folder import CheckpointFolder, Manifest
from torchtitan_lite.trainer.data import Samples
from torchtitan_lite.trainer.flavors import model_shape
from torchtitan_lite.trainer.optim import Updater
from torchtitan_lite.trainer.options import JobConfig
from torchtitan_lite.trainer.parallel.world import World
from torchtitan_lite.trainer.validate import check_initial_weights

log = logging.getLogger(__name__)


def export_weights(weights: dict[str, Tensor], dtype: str) -> dict[str, Tensor]:
    return {name: weight.to(getattr(torch, dtype)) for name, weight in weights.items()}


def to_hf(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {huggingface.hf_name(name): weight for name, weight in weights.items()}


def optimizer_state_to_load(updater: Updater) -> dict[str, Tensor]:
    return updater.state()


def restore_schedule(updater: Updater, manifest: Manifest) -> None:
    updater.schedule_position = manifest.schedule_position


def restore_data_position(samples: Samples, manifest: Manifest) -> None:
    samples.position = manifest.data_position


class _PublishingWriter(dcp.FileSystemWriter):
    """torch calls `finish` on one rank, after all have written, also for a save in the background."""

    publish: Callable[[], None]

    def finish(self, *args: Any, **kwargs: Any) -> None:
        super().finish(*args, **kwargs)
        self.publish()


class _PublishingHuggingFaceWriter(_PublishingWriter, dcp.HuggingFaceStorageWriter):
    """Each rank writes its shards to a subfolder, and `finish` joins them."""


class Checkpointer:
    def __init__(self, config: JobConfig, world: World, updater: Updater, samples: Samples) -> None:
        self._config, self._settings = config, config.checkpoint
        self._world, self._updater, self._samples = world, updater, samples
        self._folder = CheckpointFolder(config.job.dump_folder / self._settings.folder)
        self._layout = world.degrees.by_name()
        self._random_key = f"random.rank{world.rank}"
        self._last_save = time.monotonic()
        self._pending: Any = None
        self._background_group = None
        if self._settings.enable_checkpoint or config.training.stop_after_step:
            if world.rank == 0:
                self._folder.recover()
            dist.barrier()
            if self._settings.async_mode == "async":
                # Collectives from a second thread would pair up with training's on a shared group.
                self._background_group = dist.new_group(backend="gloo")

    def load(self) -> int:
        """Returns the number of steps already done."""
        manifest = self._choose() if self._settings.enable_checkpoint else None
        if manifest is None or manifest.weights_only:
            if folder := self._folder.of_step(manifest.step) if manifest else self._settings.initial_load_path:
                self._load_weights(folder)
            return 0
        state = self._weights() | optimizer_state_to_load(self._updater)
        same_ranks = (manifest.layout, manifest.device) == (self._layout, self._world.device.type)
        if same_ranks:
            state[self._random_key] = randomness.get_state(self._world.device)
        _read(state, dcp.FileSystemReader(self._folder.of_step(manifest.step)))
        restore_schedule(self._updater, manifest)
        restore_data_position(self._samples, manifest)
        if same_ranks:
            randomness.set_state(state[self._random_key], self._world.device)
        else:
            randomness.seed_rank(self._config.training.seed, self._world.rank, manifest.step)
        log.info("Resuming from %s", self._folder.of_step(manifest.step))
        return manifest.step

    def after_step(self, step: int) -> None:
        training, settings = self._config.training, self._settings
        if settings.enable_checkpoint and step == training.steps:
            self.save(step, weights_only=settings.exports)
        elif step == training.stop_after_step or (settings.enable_checkpoint and self._interval_reached(step)):
            self.save(step, weights_only=False)

    def save(self, step: int, weights_only: bool) -> None:
        self.wait()
        dtype = self._settings.export_dtype if weights_only and step else "float32"
        state = export_weights(self._weights(), dtype)
        if not weights_only:
            state |= {**self._updater.state(), self._random_key: randomness.get_state(self._world.device)}
        positions = self._samples.position, self._updater.schedule_position
        manifest = Manifest(step, weights_only, dtype, self._layout, self._world.device.type, *positions)
        in_hf, folder = weights_only and step > 0 and self._settings.last_save_in_hf, self._folder.partial(step)
        writer = _PublishingWriter(folder)
        if in_hf:
            state = to_hf(state)
            writer = _PublishingHuggingFaceWriter(str(folder), save_distributed=True, enable_consolidation=True)
        writer.publish = lambda: self._publish(manifest, in_hf)
        if self._background_group is not None:
            self._pending = dcp.async_save(state, storage_writer=writer, process_group=self._background_group)
        else:
            dcp.save(state, storage_writer=writer)
        self._last_save = time.monotonic()

    def wait(self) -> None:
        """Waits for a background save, and raises its error."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _publish(self, manifest: Manifest, in_hf: bool) -> None:
        if in_hf:
            folder, config = self._folder.partial(manifest.step), self._config
            shutil.rmtree(folder / "sharded")
            huggingface.write_config(folder, model_shape(config.model), config.training.seq_len, manifest.dtype)
        self._folder.publish(manifest)
        log.info("Saved %s", self._folder.of_step(manifest.step))
        if self._settings.keep_latest_k:
            self._folder.keep_latest(self._settings.keep_latest_k, manifest.step)

    def _weights(self) -> dict[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self._updater.parameters.items()}

    def _interval_reached(self, step: int) -> bool:
        if self._settings.interval_type == "steps":
            return step % self._settings.interval == 0
        # Clocks differ, and all ranks must save the same step.
        reached_here = time.monotonic() - self._last_save >= self._settings.interval
        return bool(self._world.sum(torch.tensor(reached_here)))

    def _choose(self) -> Manifest | None:
        """`checkpoint.load_step` if set, else the latest checkpoint that is not an export."""
        steps, wanted = self._folder.steps(), self._settings.load_step
        if wanted in steps:
            return self._folder.manifest(wanted)
        if wanted >= 0:
            raise UsageError(
                f"checkpoint.load_step {wanted}: {self._folder.path} has checkpoints only for the steps {steps}"
            )
        manifests = (self._folder.manifest(step) for step in reversed(steps))
        return next((manifest for manifest in manifests if not manifest.weights_only or manifest.step == 0), None)

    def _load_weights(self, folder: Path) -> None:
        check_initial_weights(self._config, folder)
        if huggingface.is_hf_folder(folder):
            _read(to_hf(self._weights()), dcp.HuggingFaceStorageReader(str(folder)))
        else:
            _read(self._weights(), dcp.FileSystemReader(folder))
        log.info("Starting from the weights in %s", folder)


def _read(state: dict[str, Tensor], reader: dcp.FileSystemReader) -> None:
    try:
        dcp.load(state, storage_reader=reader)
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise UsageError(f"{reader.path}: damaged, or saved for another model: {cause!r}") from None
