"""Imports modules before ranks are forked, and leaves out those that forks cannot share."""

import contextlib
import gc
import importlib
import os
import pkgutil
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from types import FunctionType
from typing import Any

from torchtitan_lite.compat.libraries import keep_operators_at_exit
from torchtitan_lite.core import file_access
from torchtitan_lite.probe.install import EARLY_INSTRUMENTS, INSTRUMENTS

_ALWAYS = (
    "torch",
    "torch._dynamo",  # The first optimizer imports it.
    "numpy.random",
    "torchtitan_lite.launch.restarts",
    "torchtitan_lite.launch.spawn",
    "torchtitan_lite.compat.precision",
    *(f"torchtitan_lite.probe.{name.partition(':')[0]}" for name in (*EARLY_INSTRUMENTS, *INSTRUMENTS)),
)

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

_torch_functions: list[tuple[dict[str, Any], str, dict[str, Any], str]] = []
"""The names that preloaded modules have bound with `from torch... import function`, and torch's own names."""


@dataclass
class Preloaded:
    warnings: list[str] = field(default_factory=list)
    variables_read: dict[str, str] = field(default_factory=dict)
    """For each variable that was read during an import, the preloaded module."""

    def conflict(self, env: Mapping[str, str]) -> str:
        """Why the modules would not see these variables of a test, or nothing."""
        for name, value in env.items():
            if name in self.variables_read and os.environ.get(name) != value:
                module = self.variables_read[name]
                return f"preload was skipped for this test: it sets {name}, which {module} reads when it is imported"
        return ""


def module_warned_of(warning: str) -> str | None:
    """The module that one of this file's warnings is about."""
    match = re.match(r"(\S+) was not preloaded|preload was skipped .*, which (\S+) reads", warning)
    return match and (match[1] or match[2])


def import_for_forks(modules: Sequence[str]) -> None:
    """Import torch and our own modules."""
    gc.disable()  # Imports create almost no garbage.
    for name in (*_ALWAYS, *modules):
        # A job that needs the module will show the error in its own log.
        with _without_starting_cuda(), contextlib.suppress(Exception):
            importlib.import_module(name)
    _freeze()


def preload_in_child(modules: list[str], warm_ups: list[str], serve: Callable[[Preloaded], None]) -> None:
    """Call `serve` in a child that has imported the modules and called the warm-ups.

    An import cannot be undone, so after a module that spoils the child, a new child starts without that module.
    """
    warnings: list[str] = []
    while True:
        reader, writer = os.pipe()
        if (pid := os.fork()) == 0:
            os.close(reader)
            with open(writer, "w", buffering=1) as verdict:
                preloaded = _import_checked(modules, lambda line: print(line, file=verdict))
            if preloaded:
                preloaded.warnings = [*warnings, *_warm_up(warm_ups)]
                gc.collect()
                _freeze()
                serve(preloaded)
            os._exit(0)
        os.close(writer)
        with open(reader) as verdicts:
            last = verdicts.read().splitlines()[-1]
        os.waitpid(pid, 0)
        if not last:
            return
        module, _, problem = last.partition(" ")
        warnings.append(f"{module} was not preloaded, because {problem}; remove it from preload")
        modules = [name for name in modules if name != module]


def rebind_torch_functions() -> None:
    """Give preloaded modules the probe's wrappers, which they would have imported in a new interpreter."""
    for namespace, name, torch_namespace, torch_name in _torch_functions:
        namespace[name] = torch_namespace[torch_name]


def _import_checked(modules: list[str], report: Callable[[str], None]) -> Preloaded | None:
    """The last line reported is a module and its problem, or empty after success."""
    import torch

    preloaded, known = Preloaded(), set(sys.modules)
    gc.disable()
    for name in modules:
        file_access.watch()  # What an import reads here is an input of every rank.
        report(f"{name} importing it ended the process")
        problem = None
        try:
            with _without_starting_cuda(), _recording_reads() as variables:
                _import(name)
        except BaseException as error:
            problem = f"importing it raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        if threads := threading.enumerate()[1:]:
            problem = f"it starts a thread ({threads[0].name}) when it is imported, and a fork has no threads"
        if torch.cuda.is_initialized() or torch.distributed.is_initialized():
            problem = "it starts CUDA or a process group when it is imported, and forks cannot share those"
        if read := sorted(variables.intersection(_RANK_VARIABLES)):
            problem = f"it reads {read[0]} when it is imported, and that has no value before the ranks are forked"
        if problem:
            report(f"{name} {problem}")
            return None
        preloaded.variables_read = {**dict.fromkeys(variables, name), **preloaded.variables_read}
    _find_torch_functions([name for name in sys.modules if name not in known])
    report("")
    return preloaded


def _import(name: str) -> None:
    """A module, or a name in a package that loads lazily, such as `transformers.Trainer`."""
    package, _, attribute = name.rpartition(".")
    if not package or not hasattr(importlib.import_module(package), attribute):
        importlib.import_module(name)


def _find_torch_functions(modules: list[str]) -> None:
    for module in modules:
        namespace = getattr(sys.modules[module], "__dict__", {})
        for name, value in list(namespace.items()):
            if type(value) is FunctionType and (value.__module__ or "").startswith("torch."):
                # The outermost package that has the function is the public one, which the probe wraps.
                packages = accumulate(value.__module__.split("."), "{}.{}".format)
                homes = (getattr(sys.modules.get(package), "__dict__", {}) for package in packages)
                found = ((home, key) for home in homes for key in (name, value.__name__) if home.get(key) is value)
                _torch_functions.extend((namespace, name, *place) for place in islice(found, 1))


@contextlib.contextmanager
def _recording_reads() -> Iterator[set[str]]:
    """Yields the names that are looked up in `os.environ`."""
    names: set[str] = set()
    original: Any = type(os.environ)

    class Recording(original):
        def __getitem__(self, name: str) -> str:
            names.add(name)
            return super().__getitem__(name)

    os.environ.__class__ = Recording
    try:
        yield names
    finally:
        os.environ.__class__ = original


@contextlib.contextmanager
def _without_starting_cuda() -> Iterator[None]:
    """By default, asking whether CUDA is available starts the driver, which no fork can use afterwards."""
    changes = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    if os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-"):
        changes["CUDA_VISIBLE_DEVICES"] = "0"  # torch cannot count MIG ids through NVML, and would ask the driver.
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _warm_up(functions: list[str]) -> Iterator[str]:
    """Yields a warning for each function that fails."""
    for name in functions:
        try:
            with _without_starting_cuda():
                pkgutil.resolve_name(name)()
        except Exception as error:
            yield f"the warm-up {name} failed, so this job may have been slower: {error!r:.300}"


def _freeze() -> None:
    import torch

    if torch.cuda.is_initialized() or torch.distributed.is_initialized():
        sys.exit("titan-test: the warm server started CUDA or a process group; use --launcher torchrun")
    keep_operators_at_exit()
    file_access.note_modules_for_forks()
    gc.freeze()  # Otherwise a fork's first collection would copy every page.
    gc.enable()
