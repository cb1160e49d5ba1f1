"""Tells the watchdog how large the rank's models are while they are built, before their memory is filled."""

import os
import weakref

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer

from torchtitan_lite.compat.tensors import local_tensor
from torchtitan_lite.core.live import LiveFolder, ModelSize
from torchtitan_lite.core.records import MemoryRecord
from torchtitan_lite.probe.context import Instrument, ProbeContext
from torchtitan_lite.probe.hardware import is_real_gpu
from torchtitan_lite.probe.step import Step

# A size is reported again once it has grown by this share, and by enough bytes to matter.
_GROWTH = 0.1
_LEAST_BYTES = 10**7


class ModelSizeReporter(Instrument):
    subject, writes = "the model's size", (MemoryRecord,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._parameters: dict[int, weakref.ref[nn.Parameter]] = {}
        self._trained: dict[int, int] = {}
        self._reported_bytes = self._new_bytes = 0
        self._hook = register_module_parameter_registration_hook(self._registered)

    def _registered(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if torch.compiler.is_compiling() or self.context.is_muted:
            return
        with self.guard():
            self._parameters[id(parameter)] = weakref.ref(parameter)
            self._new_bytes += _host_bytes(parameter)
            if self._new_bytes > max(_GROWTH * self._reported_bytes, _LEAST_BYTES if self._reported_bytes else 0):
                self._report()

    def optimizer_created(self, optimizer: Optimizer) -> None:
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"] if tensor.requires_grad]
        self._parameters |= {id(tensor): weakref.ref(tensor) for tensor in tensors}  # `to_empty` registers none.
        self._trained |= {id(tensor): _host_bytes(tensor) for tensor in tensors}
        self._report()

    def step_ended(self, step: Step) -> None:
        self._hook.remove()
        self._parameters.clear()

    def _report(self) -> None:
        self._parameters = {key: held for key, held in self._parameters.items() if held() is not None}
        weights = sum(_host_bytes(parameter) for held in self._parameters.values() if (parameter := held()) is not None)
        self._reported_bytes, self._new_bytes = weights, 0
        if self.context.is_recording and weights:
            size = ModelSize(os.getpid(), weights, min(sum(self._trained.values()), weights))
            LiveFolder(self.context.folders).write(f"rank{self.context.rank}.size", size)


def _host_bytes(tensor: torch.Tensor) -> int:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or is_real_gpu(tensor.device):
        return 0
    return local_tensor(tensor).numel() * tensor.element_size()
