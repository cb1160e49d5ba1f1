"""The jobs of a test's `setup`. They run before the test's own, in its folder and in its view of the files.

So each repeat and each retry starts from fresh files too, and no test waits for another.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torchtitan_lite.adapters import adapter_for
from torchtitan_lite.core.folders import RECORDS, SETUP, JobFolders
from torchtitan_lite.core.outcome import JobOutcome
from torchtitan_lite.evidence.diagnosis import diagnose
from torchtitan_lite.launch.job import Job
from torchtitan_lite.runner.options import RunOptions
from torchtitan_lite.runner.plan import PlannedTest, build_jobs


def run_setups(
    test: PlannedTest, options: RunOptions, gpus: Sequence[str], run: Callable[[Job], JobOutcome]
) -> str | None:
    """Returns why the test cannot start, if a job did not finish."""
    for position, definition in enumerate(test.definition.setup_tests, 1):
        trainer = adapter_for(definition).plan(definition, test.folder, test.device)
        setup = PlannedTest(definition, test.folder, test.relative_folder, test.device, trainer, test.label, "named")
        setup.device_library = test.device_library
        place = f"{RECORDS}/{SETUP}{position}"
        for job in build_jobs(setup, options, gpus[: definition.gpus]):
            job = replace(job, folders=JobFolders(job.folders.test_dir / place, job.folders.run))
            if not (outcome := run(job)).finished:
                diagnosis = diagnose(job.folders, outcome)
                why = diagnosis.summary if diagnosis else "it was stopped"
                return f"its setup, {definition.name}, did not finish (see {test.relative_folder}/{place}): {why}"
    return None
