"""Imports modules before ranks are forked, and leaves out those that forks cannot share."""

import contextlib
import gc
import importlib
import os
import pickle
import pkgutil
import random
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from types import FunctionType
from typing import Any, NoReturn

from torchtitan_lite.compat.libraries import keep_operators_at_exit
from torchtitan_lite.core import file_access
from torchtitan_lite.core.moves import Moves
from torchtitan_lite.probe.control.revision import import_from_revision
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


@dataclass(frozen=True)
class Preparation:
    """What a server does before it forks. The servers of a job's preparations are each forked from the one before."""

    modules: tuple[str, ...]
    warm_ups: tuple[str, ...] = ()
    moves: Moves = ()
    program_variables: tuple[str, ...] | None = None
    """Only for modules that an earlier job imported itself: the variables that its program or its test had set."""


class _Unfit(BaseException):
    """Ends an import as soon as it is known that forks cannot share it."""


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


def preload_in_child(preparation: Preparation, preloaded: Preloaded, serve: Callable[[Preloaded], None]) -> None:
    """Call `serve` in a child that has imported the modules and called the warm-ups.

    An import cannot be undone. So after a module that spoils the child, this process imports those before that
    module, and a new child goes on with those after it.
    """
    if preparation.moves:
        import_from_revision(preparation.moves)
    modules, variables = list(preparation.modules), preparation.program_variables
    while True:
        reader, writer = os.pipe()
        if (pid := os.fork()) == 0:
            os.close(reader)
            with open(writer, "w", buffering=1) as verdict:
                is_fit = _import_checked(modules, variables, preloaded, lambda line: print(line, file=verdict))
            if is_fit:
                preloaded.warnings += _warm_up(preparation.warm_ups)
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
        index = modules.index(module)
        if not _import_checked(modules[:index], variables, preloaded, lambda line: None):
            return  # The runner hears that the server is gone.
        modules = modules[index + 1 :]
        if variables is None:
            preloaded.warnings.append(f"{module} was not preloaded, because {problem}; remove it from preload")
        else:  # Its package's other modules would most likely import it again.
            modules = [name for name in modules if name.partition(".")[0] != module.partition(".")[0]]


def rebind_torch_functions() -> None:
    """Give preloaded modules the probe's wrappers, which they would have imported in a new interpreter."""
    for namespace, name, torch_namespace, torch_name in _torch_functions:
        namespace[name] = torch_namespace[torch_name]


def _import_checked(
    modules: list[str], program_variables: Sequence[str] | None, preloaded: Preloaded, report: Callable[[str], None]
) -> bool:
    """The last line reported is a module and its problem, or empty after success."""
    import torch

    known, is_learned = set(sys.modules), program_variables is not None
    gc.disable()
    for name in modules:
        if is_learned and name in sys.modules:
            continue
        file_access.watch()  # What an import reads here is an input of every rank.
        report(f"{name} importing it ended the process")
        problem, random_before = None, _random_state()
        try:
            with _without_starting_cuda(), _recording_reads({*_RANK_VARIABLES, *(program_variables or ())}) as reads:
                _import(name)
        except BaseException as error:
            problem = f"importing it raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        if threads := threading.enumerate()[1:]:
            problem = f"it starts a thread ({threads[0].name}) when it is imported, and a fork has no threads"
        if torch.cuda.is_initialized() or torch.distributed.is_initialized():
            problem = "it starts CUDA or a process group when it is imported, and forks cannot share those"
        if is_learned and _random_state() != random_before:
            problem = "it changes the random state, so jobs with and without it would draw different numbers"
        if reads.problem or problem:
            report(f"{name} {reads.problem or problem}")
            return False
        preloaded.variables_read = {**dict.fromkeys(reads.names, name), **preloaded.variables_read}
    _find_torch_functions([name for name in sys.modules if name not in known])
    report("")
    return True


def _random_state() -> object:
    import numpy
    import torch

    return random.getstate(), pickle.dumps(numpy.random.get_state()), torch.get_rng_state().numpy().tobytes()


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


@dataclass
class _Reads:
    names: set[str] = field(default_factory=set)
    """Those that were looked up in `os.environ`."""
    problem: str = ""


@contextlib.contextmanager
def _recording_reads(unknown: set[str]) -> Iterator[_Reads]:
    """Ends an import that reads one of the `unknown` variables or parses the command line, which only ranks have."""
    reads = _Reads()
    original: Any = type(os.environ)

    def refuse(what: str) -> NoReturn:
        reads.problem = f"it reads {what} when it is imported, and that has no value before the ranks are forked"
        raise _Unfit

    class Recording(original):
        def __getitem__(self, name: str) -> str:
            reads.names.add(name)
            return refuse(name) if name in unknown else super().__getitem__(name)

    class Arguments(list[str]):
        def __getitem__(self, index: Any) -> Any:
            return refuse("the command line") if index == slice(1, None) else super().__getitem__(index)

    arguments = sys.argv
    os.environ.__class__, sys.argv = Recording, Arguments(arguments)
    try:
        yield reads
    finally:
        os.environ.__class__, sys.argv = original, arguments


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


def _warm_up(functions: Sequence[str]) -> Iterator[str]:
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
