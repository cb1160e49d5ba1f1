"""Wraps torch's functions, as soon as their module is imported."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import wrapt

Target = tuple[str, str]
"""A module's name, and the dotted path of a function or method in it."""


def intercept(target: Target, around: Callable[..., Any]) -> None:
    """From the module's import on, a call becomes `around(original, *args, **kwargs)`.

    A target that this torch lacks is skipped, so that the job still trains. tests/compat fails on it.
    """

    def patch(module: ModuleType) -> None:
        *parents, name = target[1].split(".")
        try:
            owner = functools.reduce(getattr, parents, module)
            original = getattr(owner, name)
        except AttributeError:
            return

        # A plain function, because dynamo cannot trace wrapt's proxies.
        @functools.wraps(original)
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        # pickle finds a function by these names, and the original's names may be those of an unwrapped alias.
        intercepted.__module__, intercepted.__qualname__ = target
        setattr(owner, name, intercepted)

    wrapt.register_post_import_hook(patch, target[0])


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for the length of a block. An inherited attribute is inherited again afterwards."""
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, own[name])
        else:
            delattr(owner, name)
