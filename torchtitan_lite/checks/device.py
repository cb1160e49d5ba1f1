"""`device`: a test that was given GPUs trained on them."""

from collections.abc import Iterator

from torchtitan_lite.checks.base import CheckResult, check, failed, not_checked, passed
from torchtitan_lite.core.records import DeviceRecord
from torchtitan_lite.core.text import rank_list
from torchtitan_lite.evidence.load import Evidence


@check()
def device(evidence: Evidence) -> Iterator[CheckResult]:
    if evidence.manifest.device != "cuda" or not evidence.training.steps:
        return
    by_job = [job.records(DeviceRecord) for job in evidence.jobs if job.steps]
    without_gpu = [rank for ranks in by_job for rank, records in ranks.items() if "cuda" not in records[0].types]
    if not without_gpu:
        yield passed("device", "every rank trained on a GPU")
    elif evidence.manifest.requires_device:
        advice = "check the program's choice of device, and run `titan-test doctor` on that machine"
        yield failed("device", f"the test was to run on GPUs, but {rank_list(without_gpu)} used none; {advice}")
    else:  # Under --device auto, a script may be written for the CPU.
        yield not_checked("device", f"{rank_list(without_gpu)} used no GPU; --device cuda makes that a failure")
