"""Finds the user's file and line for a finding, from the probe's records."""

import os
from itertools import accumulate

from torchtitan_lite.core.records import ModuleClassesRecord, Site, SiteRecord
from torchtitan_lite.evidence.load import Evidence, JobEvidence
from torchtitan_lite.results.model import Finding, Place, Stage

_ROLES: dict[Site, str] = {
    "batch": "takes the batch",
    "forward": "calls the model",
    "backward": "starts the backward pass",
    "clipping": "clips the gradients",
    "optimizer": "creates the optimizer",
    "update": "steps the optimizer",
    "save": "saves the checkpoint",
    "load": "loads the checkpoint",
    "load_state_dict": "loads the weights",
}
_STAGE_SITES: dict[Stage | None, Site] = {
    "settings": "optimizer",
    "samples": "batch",
    "draws": "forward",
    "forward": "forward",
    "loss": "backward",
    "backward": "backward",
    "reduction": "backward",
    "clipping": "clipping",
    "update": "update",
}


def located(finding: Finding, evidence: Evidence, site: Site | None = None) -> Finding:
    """Adds the module's class, and a line: the finding's own, that of `site`, a module's `forward`, or its stage's."""
    jobs = (job for job in reversed(evidence.trained_jobs) if job.steps[0].number <= (finding.step or 1))
    job = next(jobs, evidence.jobs[-1])
    records = [record for rank in job.ranks.values() for record in rank.written(ModuleClassesRecord)]
    classes = {name: kind for record in records for name, kind in record.classes.items()}
    forwards = {kind: line for record in records for kind, line in record.forwards.items()}
    place = finding.place or _site(evidence, job, site)
    if not place and finding.module and finding.stage != "reduction":
        owners = ["", *accumulate(finding.module.split("."), "{}.{}".format)]
        kinds = (classes[name] for name in reversed(owners) if classes.get(name) in forwards)
        place = next((Place.parse(forwards[kind], f"{kind}.forward") for kind in kinds), None)
    if place := place or _site(evidence, job, _STAGE_SITES.get(finding.stage)):
        place = place.model_copy(update={"file": _below(place.path, evidence.manifest.cwd)})
    module_class = finding.module and (finding.module_class or classes.get(finding.module))
    return finding.model_copy(update={"place": place, "module_class": module_class})


def _site(evidence: Evidence, job: JobEvidence, site: Site | None) -> Place | None:
    def lines(of: JobEvidence) -> list[str]:
        return [one.place for rank in of.ranks.values() for one in rank.written(SiteRecord) if one.site == site]

    found = lines(job)
    if site == "load":  # A line that the first job ran too may only load the data.
        found = [line for line in found if line not in lines(evidence.jobs[0])][:1] or found
    return Place.parse(found[-1], _ROLES[site]) if site and found else None


def _below(path: str, folder: str) -> str:
    relative = os.path.relpath(path, folder) if os.path.isabs(path) and folder else path
    return path if relative.startswith("..") else relative
