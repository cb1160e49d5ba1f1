"""Adapters: what the runner must know about one kind of trainer."""

import pkgutil
from functools import cache

from torchtitan_lite.adapters.base import Adapter
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.suite.model import TestDefinition

# Imported on first use, so that a suite of scripts never loads the built-in trainer.
_ADAPTERS = {"script": f"{__name__}.script:ScriptAdapter", "llama": f"{__name__}.llama.adapter:LlamaAdapter"}


@cache
def adapter_named(name: str) -> Adapter:
    if name not in _ADAPTERS:
        raise UsageError(f"the adapter {name!r} is from a later release; upgrade torchtitan-lite")
    return pkgutil.resolve_name(_ADAPTERS[name])()


def adapter_for(test: TestDefinition) -> Adapter:
    return adapter_named("llama" if test.program.config else "script")
