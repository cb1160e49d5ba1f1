"""Each of these fails when torch moves a private API of its compiler."""

import functools
import importlib

import pytest

from torchtitan_lite.compat import compiler, inductor_cache
from torchtitan_lite.compat.compiler import count_instructions

TARGETS = {
    name: value
    for module in (compiler, inductor_cache)
    for name, value in vars(module).items()
    if not name.startswith("_") and name.isupper() and isinstance(value, tuple)
}


@pytest.mark.parametrize("name", TARGETS)
def test_what_is_intercepted_is_there(name):
    module, path = TARGETS[name]
    assert callable(functools.reduce(getattr, path.split("."), importlib.import_module(module)))


@pytest.mark.parametrize("variable", inductor_cache.SWITCHES)
def test_each_cache_has_its_switch(variable):
    module, option = inductor_cache.SWITCHES[variable]
    assert getattr(importlib.import_module(module), option) in (True, False, None)


def test_the_compiler_loads_and_keeps_its_headers_where_we_can_move_them():
    compiler.load_compiler()
    codecache = importlib.import_module("torch._inductor.codecache")
    assert codecache._HEADER_LOCK_DIR.startswith(codecache._HEADER_DIR)


def test_torchs_wait_counters_can_be_read():
    from torch.monitor import _WaitCounter

    compiler.remote_wait_counters()
    with _WaitCounter("pytorch.remote_cache.planted").guard():
        pass
    assert compiler.remote_wait_counters()["planted"]["total_calls"] == 1


def test_the_instruction_counter_gives_a_count_or_nothing():
    count = count_instructions(lambda: sum(range(10_000)))
    assert count is None or 10_000 < count < 10**9
