"""Loads a function that a suite names as `file.py:function` or `module:function`."""

import hashlib
import sys
from collections.abc import Callable
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import Any


def load_callable(name: str) -> Callable[..., Any]:
    location, _, function = name.rpartition(":")
    module = _load_file(Path(location)) if location.endswith(".py") else import_module(location)
    return getattr(module, function)


def short_name(name: str) -> str:
    location, _, function = name.rpartition(":")
    return f"{Path(location).name}:{function}"


def _load_file(path: Path) -> ModuleType:
    module_name = f"_titan_test_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if module_name not in sys.modules:
        spec = util.spec_from_file_location(module_name, path)
        if spec is None or spec.loader is None:
            raise ImportError(f"cannot load {path}")
        module = sys.modules[module_name] = util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[module_name]
            raise
    return sys.modules[module_name]
