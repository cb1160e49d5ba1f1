"""Reads what the checks need from a job's output files."""

import json
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from torchtitan_lite.adapters.llama.jobs import LlamaJob
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.launch.tool import RunTool
from torchtitan_lite.trainer.checkpoint_folder import CheckpointFolder
from torchtitan_lite.trainer.flavors import model_shape
from torchtitan_lite.trainer.huggingface import check_config, hf_name, is_hf_folder


class ExportedTensor(BaseModel):
    shape: tuple[int, ...]
    dtype: str
    fingerprint: str
    """Packed as float64."""


class OutputFiles(BaseModel):
    """Stored in `files.json`, so a new field needs a default."""

    checkpoint_steps: list[int]
    """The complete checkpoints in the job's checkpoint folder, after the test's last job."""
    export: dict[str, ExportedTensor] = {}
    export_error: str | None = None
    initial_weights: dict[str, ExportedTensor] = {}
    """Those in `checkpoint.initial_load_path`. Empty when they cannot be read."""
    tensorboard_files: int
    """The event files that hold metrics."""
    traces: list[str]
    """File names without their suffixes, as `memory_snapshots` are."""
    memory_snapshots: list[str]


def read_output_files(job: LlamaJob, run_tool: RunTool) -> OutputFiles:
    def stems(folder: str) -> list[str]:
        return sorted(path.name.partition(".")[0] for path in (out / folder).glob("rank*_step*.*"))

    out, checkpoints = job.config.job.dump_folder, CheckpointFolder(job.checkpoint_folder)
    events = (out / job.config.metrics.save_tb_folder).rglob("events.out.tfevents.*")
    files = OutputFiles(
        checkpoint_steps=[step for step in checkpoints.steps() if _is_complete(checkpoints.of_step(step))],
        # A tag is stored as plain text in each of its events.
        tensorboard_files=sum(b"grad_norm" in file.read_bytes() for file in events),
        traces=stems(job.config.profiling.save_traces_folder),
        memory_snapshots=stems(job.config.profiling.save_memory_snapshot_folder),
    )
    if job.exports:
        try:
            in_hf = job.config.checkpoint.last_save_in_hf
            files.export = _read_weights(checkpoints.of_step(job.last_step), in_hf, job, run_tool)
        except UsageError as error:
            files.export_error = str(error)
    if folder := job.initial_weights:
        with suppress(UsageError, KeyError):
            weights = _read_weights(folder, is_hf_folder(folder), job, run_tool)
            files.initial_weights = {name: weights[name] for name in model_shape(job.config.model).parameter_shapes()}
    return files


def _is_complete(checkpoint: Path) -> bool:
    return (checkpoint / ".metadata").is_file() or is_hf_folder(checkpoint)


def _read_weights(folder: Path, in_hf: bool, job: LlamaJob, run_tool: RunTool) -> dict[str, ExportedTensor]:
    """By the trainer's own names. Raises `UsageError` if the folder cannot be read."""
    shape, ours = model_shape(job.config.model), {}
    if in_hf:
        check_config(folder, shape)
        ours = {hf_name(name): name for name in shape.parameter_shapes()}
    tensors = json.loads(run_tool("torchtitan_lite.trainer.stored_weights", [str(folder), "hf" if in_hf else "dcp"]))
    return {ours.get(name, name): ExportedTensor(**fields) for name, fields in tensors.items()}
