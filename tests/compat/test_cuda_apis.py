"""Each of these fails when torch moves or renames something that `cuda_on_cpu` replaces."""

import inspect
from pkgutil import resolve_name

import pytest

from torchtitan_lite.compat import cuda
from torchtitan_lite.probe.cuda_on_cpu.devices import CONVERSIONS

TARGETS = {name: value for name, value in vars(cuda).items() if name.isupper() and isinstance(value, tuple)}
HISTORY = [("torch.cuda.memory", name) for name in cuda.MEMORY_HISTORY]


@pytest.mark.parametrize("target", [*TARGETS.values(), *HISTORY], ids=":".join)
def test_a_private_function_is_there(target):
    assert callable(resolve_name(":".join(target)))


@pytest.mark.parametrize("target", CONVERSIONS, ids=":".join)
def test_a_converted_argument_has_its_name(target):
    assert CONVERSIONS[target].keys() <= inspect.signature(resolve_name(":".join(target))).parameters.keys()
