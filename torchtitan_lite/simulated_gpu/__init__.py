"""Simulated GPUs: a device named `cuda`, registered with torch's dispatcher and served by the CPU's kernels.

`native/` is the device. The modules here supply what a CUDA build of torch binds to Python. They follow torch's private
APIs throughout, and tests/simulated_gpu fails when one moves.
"""

import os
from types import ModuleType

LIBRARY_VARIABLE = "TITAN_TEST_SIMULATED_GPU"
"""The built device. A process that `launch.boot` starts with this variable has simulated GPUs."""
COUNT_VARIABLE = "TITAN_TEST_CUDA_DEVICES"
"""How many are installed. `CUDA_VISIBLE_DEVICES` chooses among them."""


def is_on() -> bool:
    return LIBRARY_VARIABLE in os.environ


def install() -> None:
    """Call it before torch is imported. torch's own Python code then runs as it does on a machine with GPUs."""
    import wrapt

    def bindings_loaded(bindings: ModuleType) -> None:
        from torchtitan_lite.simulated_gpu import driver

        driver.install(bindings)

    def torch_imported(_torch: ModuleType) -> None:
        from torchtitan_lite.simulated_gpu import libraries, operators

        operators.install()
        libraries.install()

    wrapt.register_post_import_hook(bindings_loaded, "torch._C")
    wrapt.register_post_import_hook(torch_imported, "torch")


def needs_gpu(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"{what} needs a real GPU, and this rank has a simulated one. "
        "Turn that feature off for this test, or run the test on a GPU"
    )
