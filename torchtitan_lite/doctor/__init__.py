"""`titan-test doctor`: inspects this machine, then runs jobs whose right verdicts are known."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Row:
    """One line of the doctor's table."""

    subject: str
    status: Literal["ok", "problem", "not tried"]
    detail: str
    fix: str = ""


def ok(subject: str, detail: str) -> Row:
    return Row(subject, "ok", detail)


def problem(subject: str, detail: str, fix: str) -> Row:
    return Row(subject, "problem", detail, fix)
