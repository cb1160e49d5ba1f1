"""Checks: functions from a test's evidence to results. `CHECKS` lists those that apply to any trainer."""

from torchtitan_lite.checks import budgets, matches, replicas, trained
from torchtitan_lite.checks.base import CheckFunction

CHECKS: list[CheckFunction] = [
    trained.trained,
    matches.resume,
    matches.matches,
    replicas.replicas,
    budgets.budgets,
]
