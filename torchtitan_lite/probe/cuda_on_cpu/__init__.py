"""The instrument that runs a script written for CUDA on CPU ranks.

The script and its libraries are told that each rank has a GPU, so they take their distributed path. Each request
for that GPU is then served by the CPU. Tensors still say that they are on the CPU, so libraries pick CPU kernels.
"""

import functools
import os

import wrapt

from torchtitan_lite.probe.context import ProbeContext

DEVICE_COUNT_VARIABLE = "TITAN_TEST_CUDA_DEVICES"
PRELOAD = f"{__name__}.preload"


def install(context: ProbeContext) -> None:
    if context.settings.cuda_on_cpu:
        wrapt.register_post_import_hook(lambda _torch: turn_on(), "torch")


@functools.cache
def turn_on() -> None:
    from torchtitan_lite.probe.cuda_on_cpu import devices, stand_ins, sync_batch_norm, unsupported

    os.environ.setdefault("USE_HUB_KERNELS", "0")  # Or transformers downloads CUDA kernels for its "cuda" models.
    devices.install()
    stand_ins.install()
    sync_batch_norm.install()
    unsupported.install()
