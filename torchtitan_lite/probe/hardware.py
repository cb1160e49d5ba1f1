"""What a rank's devices add to its results: their generators, TF32, and kernels that add in any order."""

from typing import Any

import torch

from torchtitan_lite import simulated_gpu


def generators() -> list[torch.Generator]:
    """The CPU's and every GPU's, since a script may draw on a device that it never made current."""
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


def random_states() -> list[torch.Tensor]:
    return [generator.get_state() for generator in generators()]


def is_real_gpu(device: torch.device) -> bool:
    """A simulated GPU runs the CPU's kernels, which repeat their results and have no TF32."""
    return device.type == "cuda" and not simulated_gpu.is_on()


def allowed_tf32(device: torch.device) -> list[str]:
    """The kinds of operator that may use TF32. cuDNN's operators do by default."""
    backends: Any = torch.backends
    settings = {"matmul": backends.cuda.matmul, "conv": backends.cudnn.conv, "rnn": backends.cudnn.rnn}
    return [kind for kind, setting in settings.items() if is_real_gpu(device) and setting.fp32_precision == "tf32"]


def free_gpu_bytes(device: torch.device) -> int:
    """The driver counts the blocks in torch's cache as used."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
