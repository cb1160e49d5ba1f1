"""The suite's own hooks, called in each rank at every step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torchtitan_lite.core.callables import load_callable, short_name
from torchtitan_lite.probe.api import StepInfo


class HookFailed(BaseException):
    """Not an `Exception`, so that a training loop's own `except Exception` does not swallow it."""


class UserHooks:
    def __init__(self, names: Sequence[str]) -> None:
        self._hooks = []
        for name in names:
            with _naming(name, "could not be loaded"):
                self._hooks.append((name, load_callable(name)))

    def call(self, info: StepInfo) -> None:
        for name, hook in self._hooks:
            with _naming(name, f"failed at step {info.step}"):
                hook(info)


@contextmanager
def _naming(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise HookFailed(f"hook {short_name(name)} {what}: {type(error).__name__}: {error}") from error
