"""What a compile benchmark is."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CompileBenchmark:
    """A family of graphs for `titan-test compile-cost`."""

    name: str
    build: Callable[[int], tuple[Callable[..., Any], Sequence[Any]]]
    """Given a size, returns a function or module, and its arguments. Larger sizes must give larger graphs."""
    sizes: Sequence[int]
    backend: str = "aot_eager_decomp_partition"
    """The default runs Dynamo, AOTAutograd, inductor's decompositions and the partitioner, and builds no kernel."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[\w.+-]+", self.name):
            raise ValueError(f"a benchmark's name holds letters, digits and _.+- only, not {self.name!r}")
        sizes = list(self.sizes)
        if not sizes or any(type(size) is not int for size in sizes) or sizes != sorted(set(sizes)):
            raise ValueError(f"the sizes of {self.name!r} must be whole numbers in rising order, not {self.sizes!r}")
