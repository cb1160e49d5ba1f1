"""torch's Python operator libraries, which unregister their operators one by one when the process exits."""

import weakref
from typing import Any, cast


def keep_operators_at_exit() -> int:
    """Spares each fork that work for the libraries that exist now. Returns how many there are."""
    registry = cast(Any, weakref.finalize)._registry
    exits = [one for one, entry in list(registry.items()) if getattr(entry.func, "__name__", "") == "_del_library"]
    for finalizer in exits:
        finalizer.atexit = False
    return len(exits)
