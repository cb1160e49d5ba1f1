"""Keeps float32 arithmetic at full precision, whatever the program sets later."""

import functools
import os
from typing import Any

import torch


def make_deterministic() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    pin_full_precision()


@functools.cache
def pin_full_precision() -> None:
    """TF32 is turned off, and so is cuDNN's benchmark mode, which may pick other kernels in each job.

    Every public switch ends in one of these setters, including those that libraries call for the program.
    """
    native: Any = torch._C
    pinned = {
        "_set_float32_matmul_precision": "highest",
        "_set_cublas_allow_tf32": False,
        "_set_cudnn_allow_tf32": False,
        "_set_cudnn_benchmark": False,
    }
    for name, value in pinned.items():
        setter = getattr(native, name)
        setter(value)
        setattr(native, name, lambda _requested, setter=setter, value=value: setter(value))
    # These two properties hold the setters that they found at import.
    properties = vars(type(torch.backends.cudnn))
    properties["allow_tf32"].setter = native._set_cudnn_allow_tf32
    properties["benchmark"].setter = native._set_cudnn_benchmark

    set_precision = native._set_fp32_precision_setter

    def set_full_precision(backend: str, operator: str, precision: str, **options: Any) -> None:
        set_precision(backend, operator, "ieee" if precision in ("tf32", "bf16") else precision, **options)

    native._set_fp32_precision_setter = set_full_precision
