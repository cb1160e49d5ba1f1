"""The layout of an output folder."""

from dataclasses import dataclass
from pathlib import Path

RESULTS = "results.json"
JUNIT = "junit.xml"
SUMMARY = "summary.md"
REPORT = "report.html"
EARLIER_FAILURES = "earlier_failures.json"
REFERENCES = "_references"
RUNNING = "_running"
"""The runner's own files of each test whose jobs run."""
STORES = f"{RUNNING}/.changes"
"""What each running test has changed in its own view of the files."""
MOVED = "_moved"
"""Files that were in a test's way, and that may be the user's."""
PENDING_RESULTS = "results.pending.jsonl"
PREVIOUS_RESULTS = "results.previous.json"
"""The last verdicts, while results.json says that a later run did not start."""
RESERVED_NAMES = frozenset(
    {RESULTS, PENDING_RESULTS, PREVIOUS_RESULTS, EARLIER_FAILURES, JUNIT, SUMMARY, REPORT, "compare.html"}
    | {REFERENCES, RUNNING, MOVED}
)

LOGS = "logs"
RECORDS = "records"
COMPILE_TRACE = "compile_trace"
PROFILE_TRACE = "profile_trace"
TENSORBOARD = "tb"
CHECKPOINT = "checkpoint"
ATTEMPTS = "attempts"
CHANGED_FILES = "changed_files"
"""After a failure: the files that the jobs wrote below their working directory."""

# Inside `records`, since a script may well write a manifest.json of its own into the test's folder.
MANIFEST = f"{RECORDS}/manifest.json"
FILE_EVIDENCE = f"{RECORDS}/files.json"
USER_CHECKS = f"{RECORDS}/user_checks.json"
OWNERSHIP = f"{RECORDS}/ownership.json"
REUSE = f"{RECORDS}/reuse.json"


@dataclass(frozen=True)
class JobFolders:
    """The paths of one job of the test in `test_dir`. `run` is the job's number, from 1.

    While jobs run, `test_dir` is the test's staging folder, and not the `{output_dir}` that the program sees.
    """

    test_dir: Path
    run: int = 1

    @property
    def logs(self) -> Path:
        return self.test_dir / LOGS / f"run{self.run}"

    @property
    def records(self) -> Path:
        return self.test_dir / RECORDS / f"run{self.run}"

    @property
    def outcome(self) -> Path:
        return self.records / "outcome.json"

    @property
    def compile_trace(self) -> Path:
        return self._one_per_rank(COMPILE_TRACE)

    @property
    def profile_trace(self) -> Path:
        return self._one_per_rank(PROFILE_TRACE)

    def log(self, rank: int) -> Path:
        return self.logs / f"rank{rank}.log"

    def record_file(self, rank: int) -> Path:
        return self.records / f"rank{rank}.jsonl"

    def _one_per_rank(self, kind: str) -> Path:
        # Trace viewers expect one file per rank in a folder, so later jobs get a subfolder.
        return self.test_dir / kind if self.run == 1 else self.test_dir / kind / f"run{self.run}"
