"""Wraps torch's functions, as soon as their module is imported."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import wrapt

from torchtitan_lite.compat.compiler import never_trace

Target = tuple[str, str]
"""A module's name, and the dotted path of a function or method in it."""

MODULE_CALL: Target = ("torch.nn", "Module.__call__")
ENGINE: Target = ("torch.autograd", "Variable._execution_engine.run_backward")

# Dynamo goes straight to `forward` only if `Module.__call__` is the function that these modules remember.
_REMEMBER_MODULE_CALL = ("torch._dynamo.utils", "torch._dynamo.variables.nn_module")


def intercept(target: Target, *handlers: Callable[..., Any]) -> None:
    """From the module's import on, a call becomes `handler(original, *args, **kwargs)`. The first is the outermost.

    A target that this torch lacks is skipped, so that the job still trains. tests/compat fails on it.
    """

    def patch(module: ModuleType) -> None:
        if target == ENGINE:
            _make_engine_writable(module)
        *parents, name = target[1].split(".")
        try:
            owner = functools.reduce(getattr, parents, module)
            original = getattr(owner, name)
        except AttributeError:
            return
        inner = functools.reduce(lambda call, handler: functools.partial(handler, call), handlers[:0:-1], original)
        if target in (MODULE_CALL, ENGINE):
            for handler in handlers:
                never_trace(handler, trace_callees=True)
            wrapper = _untraced_wrapper(handlers[0], inner, original)
        else:
            wrapper = _wrapper(handlers[0], inner)
        functools.update_wrapper(wrapper, original)
        # pickle finds a function by these names, and the original's names may be those of an unwrapped alias.
        wrapper.__module__, wrapper.__qualname__ = target
        setattr(owner, name, wrapper)
        for dynamo in _REMEMBER_MODULE_CALL if target == MODULE_CALL else ():
            wrapt.register_post_import_hook(lambda found: setattr(found, "unpatched_nn_module_call", wrapper), dynamo)

    wrapt.register_post_import_hook(patch, target[0])


def _wrapper(handler: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    # A plain function, because dynamo cannot trace wrapt's proxies.
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs)

    return intercepted


def _untraced_wrapper(
    handler: Callable[..., Any], inner: Callable[..., Any], original: Callable[..., Any]
) -> Callable[..., Any]:
    """Dynamo compiles the same frames and graphs as without it. Global module hooks would be traced, and warned of."""
    import torch

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return handler(inner, *args, **kwargs)

    never_trace(intercepted, trace_callees=True)
    return intercepted


def _make_engine_writable(autograd: Any) -> None:
    """The engine's object is only a handle, with no state, and its type takes no attributes."""
    autograd.Variable._execution_engine = type("Engine", (type(autograd.Variable._execution_engine),), {})()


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
