"""Checks: functions from a test's evidence to results. `CHECKS` lists those that apply to any trainer."""

from pkgutil import resolve_name

from torchtitan_lite.checks.base import CheckFunction

# Each is `module:function` in this package. Reports show the results in this order.
_NAMES = [
    "learning:learning",
    "trained:trained",
    "device:device",
    "learning:exchange",
    "learning:buffers",
    "restored:restored",
    "replay:replay",
    "matches:resume",
    "matches:matches",
    "metrics:metrics",
    "replicas:replicas",
    "recording:recording",
    "expectations:expectations",
    "budgets:budgets",
]
CHECKS: list[CheckFunction] = [resolve_name(f"{__name__}.{name}") for name in _NAMES]
