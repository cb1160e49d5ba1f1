"""Checkpoints appear at the interval, and an export holds what was asked for."""

from collections.abc import Iterator, Sequence

from torchtitan_lite.analysis.differences import weight_errors, worst
from torchtitan_lite.analysis.exports import METADATA, DamagedExport, read_export
from torchtitan_lite.analysis.records import JobRecords
from torchtitan_lite.analysis.training import TrainedStep, Training
from torchtitan_lite.checks.finding import Finding, failed, not_checked, passed
from torchtitan_lite.core.records import SaveRecord
from torchtitan_lite.results.model import Divergence
from torchtitan_lite.suite.trainer_runs import TrainerRun
from torchtitan_lite.trainer.checkpoint_folder import CheckpointFolder
from torchtitan_lite.trainer.flavors import model_shape

# A few times the dtype's rounding, since a fingerprint only estimates the difference.
_EXPORT_ERROR = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def check_checkpoints(
    runs: Sequence[TrainerRun], records: Sequence[JobRecords], training: Training
) -> Iterator[Finding]:
    if not any(run.saves for run in runs):
        return
    problem = next(_wrong_saves(runs, records), None) or next(_wrong_folders(runs), None)
    saves = ", ".join(str(step) for run in runs for step in run.saves)
    yield failed("checkpoints", problem) if problem else passed("checkpoints", f"saved after steps {saves}")
    for number, run in enumerate(runs, 1):
        if not run.exports:
            continue
        later = [other for other in runs[number:] if other.checkpoint_folder == run.checkpoint_folder]
        if any(run.steps[-1] in other.saves or run.steps[-1] not in other.leaves for other in later):
            yield not_checked("export", f"a later run replaced the export of run {number}")
        elif steps := training.steps_of_job(number):
            yield _check_export(run, steps[-1])


def _wrong_saves(runs: Sequence[TrainerRun], records: Sequence[JobRecords]) -> Iterator[str]:
    for run, job in zip(runs, records, strict=True):
        by_clock = run.config.checkpoint.interval_type != "steps"
        for rank, kinds in job.items():
            seen = sorted({run.steps.start - 1 + save.steps_done for save in kinds.all(SaveRecord)})
            if not set(run.saves) <= set(seen) or (seen != run.saves and not by_clock):
                yield f"rank {rank} saved after steps {seen}, but checkpoints were due after {run.saves}"


def _wrong_folders(runs: Sequence[TrainerRun]) -> Iterator[str]:
    last_users = {run.checkpoint_folder: run for run in runs if run.saves}
    for path, run in last_users.items():
        folder = CheckpointFolder(path)
        whole = [step for step in folder.steps() if (folder.of_step(step) / METADATA).is_file()]
        # The folder may also hold checkpoints that the test did not plan: the clock's, or those that it started from.
        users = [other for other in runs if other.checkpoint_folder == path]
        if users[0].loads is None and all(other.config.checkpoint.interval_type == "steps" for other in users):
            if whole != list(run.leaves):
                yield f"{path.name}/ holds the steps {whole}, and should hold {list(run.leaves)}"
        elif run.saves[-1] not in whole:
            yield f"{path.name}/ holds the steps {whole}, and lacks step {run.saves[-1]}"


def _check_export(run: TrainerRun, last: TrainedStep) -> Finding:
    def wrong(parameter: str | None, detail: str, error: float | None = None, tolerance: float = 0.0) -> Finding:
        divergence = Divergence(
            step=last.number, quantity="export", parameter=parameter, error=error, tolerance=tolerance
        )
        return failed("export", detail, divergence)

    dtype = run.config.checkpoint.export_dtype
    shapes = model_shape(run.config.model).parameter_shapes()
    try:
        tensors = {t.name: t for t in read_export(CheckpointFolder(run.checkpoint_folder).of_step(run.steps[-1]))}
    except DamagedExport as error:
        return wrong(None, f"the export cannot be opened: {error}")
    for name in {**shapes, **tensors}:
        if name not in tensors:
            return wrong(name, f"the export lacks {name}")
        if name not in shapes:
            return wrong(name, f"the export holds {name}, which is no weight of the model")
        if tensors[name].shape != shapes[name]:
            return wrong(name, f"the export's {name} has shape {list(tensors[name].shape)}, not {list(shapes[name])}")
        if tensors[name].dtype != dtype:
            return wrong(name, f"the export's {name} is {tensors[name].dtype}, but {dtype} was asked for")
    exported = {name: tensor.fingerprint for name, tensor in tensors.items()}
    furthest, limit = worst("weights", weight_errors(exported, last.weights, shapes)), _EXPORT_ERROR[dtype]
    if furthest.error > limit:
        detail = f"the export's {furthest.parameter} is {furthest.error:.1e} from the trained one (tolerance {limit:g})"
        return wrong(furthest.parameter, detail, furthest.error, limit)
    return passed("export", f"{len(tensors)} weights in {dtype}, within {furthest.error:.1e} of the trained ones")
