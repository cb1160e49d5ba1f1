"""What makes two failures the same one."""

import re

from torchtitan_lite.results.model import FAILURES, Diagnosis, TestResult

Symptom = tuple[object, ...]

_RANKS = re.compile(r"\branks? \d+(?:(?:, | and |-)\d+)*(?: more)?(?: was| were)?")
# A line number is part of the place, and stays.
_NUMBER = re.compile(r"(\.py:\d+)|0x[0-9a-f]+|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
_FILE = re.compile(r"[^\s(]+\.py(?=:\d)")


def symptom_of(result: TestResult) -> Symptom | None:
    """None unless the test failed. Leaves out what changes with the number of ranks."""
    if result.status not in FAILURES:
        return None
    if result.diagnosis:
        return _of_job(result.diagnosis)
    if divergence := result.divergence:
        # Wrong data and a wrong scale both show in the gradients of step 1.
        is_scaled = "times the reference" in (divergence.pattern or "")
        return divergence.quantity, divergence.step, is_scaled
    return (_without_figures(result.reason or ""),)


def _of_job(diagnosis: Diagnosis) -> Symptom:
    if diagnosis.kind in ("crash", "infrastructure"):
        return diagnosis.kind, _without_figures(diagnosis.summary)
    # A rank that spins is caught on another line each time.
    return diagnosis.kind, diagnosis.phase, *_FILE.findall(diagnosis.summary)[:1]


def _without_figures(text: str) -> str:
    return _NUMBER.sub(lambda match: match[1] or "#", _RANKS.sub("ranks", text))
