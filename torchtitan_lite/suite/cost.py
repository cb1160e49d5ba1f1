"""What a test costs, judged from its definition alone, so that every machine agrees."""

from collections.abc import Sequence

from torchtitan_lite.suite.model import TestDefinition
from torchtitan_lite.suite.words import group_options

# In units of one rank training a small model for ten steps.
_START = 0.5
_COMPILE = 5.0
_USUAL_STEPS = 10
_MOST_STEPS = 100_000
_SLOWER = {"tensor_parallel_degree": 2.0, "context_parallel_degree": 1.5}


def estimated_cost(test: TestDefinition) -> float:
    """Above 0. Only the ratios between tests mean anything."""
    runs = sum(_run_cost((*test.program.args, *words)) for words in test.runs)
    if test.resume_at:
        runs = 2 * runs + _START * len(test.resume_at)
    return test.ngpu * runs


def _run_cost(words: Sequence[str]) -> float:
    options = {}
    for first, *values in group_options(words):
        option, equals, attached = first.partition("=")
        name = option.rpartition(".")[2].lstrip("-").replace("-", "_")
        options[name] = (attached if equals else "".join(values[:1]) or "true").lower()
    steps = options.get("steps", "")
    training = min(float(steps), _MOST_STEPS) / _USUAL_STEPS if steps.isdecimal() else 1.0
    for name, factor in _SLOWER.items():
        if options.get(name, "1") != "1":
            training *= factor
    compiles = options.get("compile", "false") not in ("false", "0", "no", "off")
    return _START + training + _COMPILE * compiles
