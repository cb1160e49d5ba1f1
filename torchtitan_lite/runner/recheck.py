"""Judges a finished output folder again, without training and without its suite."""

from pathlib import Path

from torchtitan_lite.checks.user_checks import call_user_check, stored_outcomes
from torchtitan_lite.core import folders
from torchtitan_lite.core.errors import DamagedEvidence
from torchtitan_lite.core.manifest import Manifest, Tolerance, UserCheckOutcomes, load
from torchtitan_lite.core.text import name_list
from torchtitan_lite.evidence.load import Evidence
from torchtitan_lite.results.model import FOLDER_VERSION, RunResult, TestResult
from torchtitan_lite.runner.judge import Verdict, judge
from torchtitan_lite.runner.store import without_secrets

_TOLERANCE_NOTE = "judged again with the tolerance"


class Recheck:
    def __init__(self, out: Path, tolerance: Tolerance) -> None:
        self.notes: list[str] = []
        """What was kept as it was stored, and why."""
        self._out = out
        self._tolerance = tolerance
        self._references: dict[str, Verdict] = {}
        self._kept_checks: dict[str, None] = {}

    def run(self, stored: RunResult) -> RunResult:
        if stored.folder_version < FOLDER_VERSION:
            self.notes.append(f"this is a version {stored.folder_version} folder; its stored verdicts are kept")
            return stored
        if not any(test.jobs for test in stored.tests):  # After a failed start, saving would drop the last verdicts.
            return stored
        # A test with no jobs was skipped or never judged. Its folder, if any, is from an earlier run.
        tests = [self._judge_again(test) if test.jobs else test for test in stored.tests]
        if self._kept_checks:
            names = name_list(list(self._kept_checks))
            self.notes.append(f"the stored outcome of {names} is kept, since its code or its checkpoints are absent")
        warnings = [warning for warning in stored.warnings if not warning.startswith(_TOLERANCE_NOTE)]
        if given := self._tolerance.model_dump(exclude_none=True):
            warnings.append(f"{_TOLERANCE_NOTE} {', '.join(f'{key}={value:g}' for key, value in given.items())}")
        result = stored.model_copy(update={"tests": tests, "warnings": warnings})
        result.require_a_comparison()
        return result

    def _judge_again(self, stored: TestResult) -> TestResult:
        try:
            result = self._verdict(str(stored.folder), ()).result
        except DamagedEvidence as error:
            update: dict[str, object] = {
                "status": "failed",
                "reason": str(error),
                "checks": [],
                "comparisons": [],
                "divergence": None,
                "change": None,
            }
            return stored.model_copy(update=update)
        of_the_run = {"artifact_bytes", "cached", "started", "suite_file", "suite_line", "rerun"}
        return without_secrets(result.model_copy(update=stored.model_dump(include=of_the_run)))

    def _verdict(self, folder: str, dependents: tuple[str, ...]) -> Verdict:
        if folder in dependents or not (self._out / folder).resolve().is_relative_to(self._out.resolve()):
            raise DamagedEvidence(f"{folder} is outside the output folder, or is a reference of itself")
        if folder in self._references:
            return self._references[folder]
        for link in load(Manifest, self._out / folder / folders.MANIFEST).references:
            try:
                self._references[link.folder] = self._verdict(link.folder, (*dependents, folder))
            except DamagedEvidence as error:
                self._references[link.folder] = Verdict(TestResult(name=link.label, status="failed", reason=str(error)))
        return judge(self._out, folder, self._references, self._user_checks, self._tolerance)

    def _user_checks(self, evidence: Evidence, result: TestResult) -> UserCheckOutcomes:
        """A check runs again where its code is found, unless it could miss deleted checkpoints or private files."""
        outcomes, manifest = stored_outcomes(evidence, result), evidence.manifest
        kept = [evidence.folder / path for path in (folders.CHECKPOINT, *manifest.checkpoint_folders)]
        lost_checkpoints = folders.CHECKPOINT in evidence.files.sizes and not any(path.exists() for path in kept)
        lost_files = lost_checkpoints or evidence.jobs[-1].outcome.has_private_files
        for function in manifest.user_checks:
            if self._code_is_present(function, manifest.cwd) and not lost_files:
                outcomes.by_function[function] = call_user_check(function, manifest.cwd, result)
            else:
                self._kept_checks[f"check:{function.rpartition(':')[2]}"] = None
        return outcomes

    def _code_is_present(self, function: str, cwd: str) -> bool:
        """Only beside the suite or at the path that it named: a downloaded folder must not bring code of its own."""
        location = function.rpartition(":")[0]
        if not location.endswith(".py"):
            location = str(Path(cwd, *location.split(".")))
        files = [Path(location), Path(f"{location}.py")]
        return any(file.exists() and not file.resolve().is_relative_to(self._out.resolve()) for file in files)
