"""A test runner for distributed PyTorch training.

The names in `__all__` are the public Python API. Submodules are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchtitan_lite.compile_cost.definition import CompileBenchmark
    from torchtitan_lite.probe.api import StepInfo, log_metrics
    from torchtitan_lite.results.model import TestResult
    from torchtitan_lite.suite.definitions import OverrideDefinitions

__all__ = ["CompileBenchmark", "OverrideDefinitions", "StepInfo", "TestResult", "log_metrics"]

# Loaded on first use, so that importing the package costs a training script or pytest nothing.
_HOMES = {
    "CompileBenchmark": "compile_cost.definition",
    "OverrideDefinitions": "suite.definitions",
    "StepInfo": "probe.api",
    "TestResult": "results.model",
    "log_metrics": "probe.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
