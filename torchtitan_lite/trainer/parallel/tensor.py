"""Tensor parallel. With sequence parallel, a rank holds only its part of the positions between the linear layers."""

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from torchtitan_lite.trainer.model.experts import MoE
from torchtitan_lite.trainer.model.llama import Llama
from torchtitan_lite.trainer.options import Training


def split_block(block: nn.Module, mesh: DeviceMesh, training: Training) -> None:
    hidden = _hidden_layout(training)
    plan = {
        "attention_norm": _norm_style(training),
        "attention": PrepareModuleInput(input_layouts=(hidden, None), desired_input_layouts=(Replicate(), None)),
        "attention.wq": ColwiseParallel(),
        "attention.wk": ColwiseParallel(),
        "attention.wv": ColwiseParallel(),
        "attention.wo": RowwiseParallel(output_layouts=hidden),
        "ffn_norm": _norm_style(training),
        "feed_forward": PrepareModuleInput(input_layouts=(hidden,), desired_input_layouts=(Replicate(),)),
        "feed_forward.w1": ColwiseParallel(),
        "feed_forward.w2": RowwiseParallel(output_layouts=hidden),
        "feed_forward.w3": ColwiseParallel(),
    }
    _apply(block, mesh, plan)
    if isinstance(block.moe, MoE):
        _split_moe(block.moe, mesh, hidden)


def split_ends(model: Llama, mesh: DeviceMesh, training: Training) -> None:
    """The embedding and the head, where this stage has them. Under loss parallel the logits stay split."""
    hidden = _hidden_layout(training)
    if model.tok_embeddings is not None:
        _apply(model, mesh, {"tok_embeddings": RowwiseParallel(input_layouts=Replicate(), output_layouts=hidden)})
        model.tok_embeddings.register_forward_hook(_as_plain_tensor)
    if model.output is not None:
        logits = Shard(-1) if training.enable_loss_parallel else Replicate()
        head = ColwiseParallel(input_layouts=hidden, output_layouts=logits)
        _apply(model, mesh, {"norm": _norm_style(training), "output": head})


def _hidden_layout(training: Training) -> Placement:
    return Shard(1) if training.enable_sequence_parallel else Replicate()


def _norm_style(training: Training) -> ParallelStyle:
    return SequenceParallel() if training.enable_sequence_parallel else _Replicated()


class _Replicated(ParallelStyle):
    """Every rank runs the whole module. Its weights become DTensors, since an optimizer cannot mix the two kinds."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _replicate_parameters(module, device_mesh)
        module.register_forward_pre_hook(lambda _, args: DTensor.from_local(args[0], device_mesh, [Replicate()]))
        return module


def _split_moe(moe: MoE, mesh: DeviceMesh, hidden: Placement) -> None:
    """Every rank routes all positions through its part of the experts' hidden width, and the outputs are summed."""

    def gather(module: nn.Module, args: tuple[DTensor]) -> Tensor:
        return args[0].full_tensor(grad_placements=[Partial()])

    _replicate_parameters(moe, mesh)
    moe.register_forward_pre_hook(gather)
    parallelize_module(moe, mesh, PrepareModuleOutput(output_layouts=Partial(), desired_output_layouts=hidden))


def _replicate_parameters(module: nn.Module, mesh: DeviceMesh) -> None:
    for name, weight in list(module.named_parameters(recurse=False)):
        module.register_parameter(name, nn.Parameter(DTensor.from_local(weight.detach(), mesh, [Replicate()])))


def reduce_partial_gradients(parameters: list[nn.Parameter]) -> None:
    """Sums the partial gradients of replicated weights, such as a norm's. FSDP does this by itself."""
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
