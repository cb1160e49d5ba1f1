"""The hardware's count of this thread's instructions."""

from collections.abc import Callable


def count_instructions(work: Callable[[], object]) -> int | None:
    """None where the counters do not work, as in most containers and virtual machines."""
    from torch._C import _instruction_counter

    try:
        descriptor = _instruction_counter.start()
    except RuntimeError:
        return None
    if descriptor < 0:  # torch reports most failures only so, and would go on to count 2**64 - 1.
        return None
    work()
    count = int(_instruction_counter.end(descriptor))
    return count if 0 < count < 2**63 else None
