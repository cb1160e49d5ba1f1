"""Pays the compiler's fixed costs once, in the server that forks the jobs that compile."""

from torchtitan_lite.compat import compiler, inductor_cache
from torchtitan_lite.launch.environment import has_gpu_driver

WARM_UP = f"{__name__}:warm_up"


def warm_up() -> None:
    import torch

    inductor_cache.adopt_environment()
    inductor_cache.repair_damaged_entries()
    compiler.load_compiler()
    # Any compile starts CUDA where there are GPUs, and no fork could use it afterwards.
    if has_gpu_driver():
        return

    def tiny(x: torch.Tensor) -> torch.Tensor:
        return torch.relu(x @ x)

    # The product needs no kernel of its own, so this builds the headers and little else.
    # It has no gradient: a backward pass may start autograd's threads, after which no fork can run one.
    with compiler.throwaway_compiles():
        torch.compile(tiny, fullgraph=True)(torch.ones(4, 4))
