"""Tensor parallel, with sequence parallel: between the linear layers a rank holds its part of the positions."""

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from torchtitan_lite.trainer.model.llama import Llama

BY_POSITION = Shard(1)


def split_block(block: nn.Module, mesh: DeviceMesh) -> None:
    plan = {
        "attention_norm": SequenceParallel(),
        "attention": PrepareModuleInput(input_layouts=(BY_POSITION, None), desired_input_layouts=(Replicate(), None)),
        "attention.wq": ColwiseParallel(),
        "attention.wk": ColwiseParallel(),
        "attention.wv": ColwiseParallel(),
        "attention.wo": RowwiseParallel(output_layouts=BY_POSITION),
        "ffn_norm": SequenceParallel(),
        "feed_forward": PrepareModuleInput(input_layouts=(BY_POSITION,), desired_input_layouts=(Replicate(),)),
        "feed_forward.w1": ColwiseParallel(),
        "feed_forward.w2": RowwiseParallel(output_layouts=BY_POSITION),
        "feed_forward.w3": ColwiseParallel(),
    }
    _apply(block, mesh, plan)


def split_ends(model: Llama, mesh: DeviceMesh, loss_parallel: bool) -> None:
    """The embedding and the head, where this stage has them. Under loss parallel the logits stay split."""
    if model.tok_embeddings is not None:
        _apply(model, mesh, {"tok_embeddings": RowwiseParallel(input_layouts=Replicate(), output_layouts=BY_POSITION)})
        model.tok_embeddings.register_forward_hook(_as_plain_tensor)
    if model.output is not None:
        head = ColwiseParallel(input_layouts=BY_POSITION, output_layouts=Shard(-1) if loss_parallel else Replicate())
        _apply(model, mesh, {"norm": SequenceParallel(), "output": head})


def reduce_partial_gradients(parameters: list[nn.Parameter]) -> None:
    """A norm's gradient covers only this rank's positions, so it is summed. FSDP does this by itself."""
    for parameter in parameters:
        grad = parameter.grad
        if isinstance(parameter, DTensor) and isinstance(grad, DTensor) and grad.placements != parameter.placements:
            parameter.grad = grad.redistribute(placements=parameter.placements)


def _apply(module: nn.Module, mesh: DeviceMesh, plan: dict[str, ParallelStyle]) -> None:
    # Every rank has drawn the same weights, so nothing is broadcast.
    parallelize_module(module, mesh, plan, src_data_rank=None)


def _as_plain_tensor(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
    # The output is an unfinished collective. The first block would get a graph of its own, whose backward fails.
    return output.clone()
