"""`device`: a test that was given GPUs trained on them."""

from collections.abc import Iterator

from torchtitan_lite.checks.base import CheckResult, check, failed, not_checked, passed
from torchtitan_lite.core.records import DeviceRecord
from torchtitan_lite.core.text import rank_list
from torchtitan_lite.evidence.load import Evidence


@check()
def device(evidence: Evidence) -> Iterator[CheckResult]:
    manifest = evidence.manifest
    if manifest.device == "cpu" or not evidence.training.steps:
        return
    gpu = "simulated GPU" if manifest.device == "simulated" else "GPU"
    by_job = [job.records(DeviceRecord) for job in evidence.jobs if job.steps]
    without_gpu = [rank for ranks in by_job for rank, records in ranks.items() if "cuda" not in records[0].types]
    if not without_gpu:
        yield passed("device", f"every rank trained on a {gpu}")
    elif manifest.requires_device:
        advice = "check the program's choice of device, and run `titan-test doctor` on that machine"
        yield failed("device", f"the test was to run on {gpu}s, but {rank_list(without_gpu)} used none", fix=advice)
    elif manifest.device == "cuda":  # Under --device auto or `cuda_on_cpu`, a script may be written for the CPU.
        yield not_checked("device", f"{rank_list(without_gpu)} used no GPU", fix="--device cuda makes that a failure")
