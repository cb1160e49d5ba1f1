"""A suite's hook file that breaks the built-in trainer in the way that the variable FAULT names."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from torchtitan_lite import StepInfo
from torchtitan_lite.compat.interception import intercept
from torchtitan_lite.trainer.flavors import FLAVORS

Original = Callable[..., Any]
steps_done = 0


def at_each_step(info: StepInfo) -> None:
    global steps_done
    steps_done = info.step
    if os.environ["FAULT"] == "one_replica_drifts" and (info.step, info.rank) == (3, 1):
        weight = info.parameters["norm.weight"]
        with torch.no_grad():
            weight[0] = torch.nextafter(weight[0], torch.tensor(2.0))


def replaces(path: str) -> Callable[[Original], Original]:
    """When FAULT is the decorated function's name, that function wraps the trainer's `module:function`."""

    def register(fault: Original) -> Original:
        module, function = path.split(":")
        if os.environ["FAULT"] == fault.__name__:
            intercept((f"torchtitan_lite.trainer.{module}", function), fault)
        return fault

    return register


@replaces("parallel.data_parallel:shard")
def gradients_summed(original: Original, module: Any, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    module.set_gradient_divide_factor(1.0)
    module.set_force_sum_reduction_for_comms(True)


@replaces("engine:scale_loss")
def microbatches_not_averaged(original: Original, loss: Tensor, degrees: Any) -> Tensor:
    return original(loss, replace(degrees, microbatches=1))


@replaces("engine:Engine.forward_backward")
def rescaled_on_every_pass(original: Original, engine: Any, *args: Any, **kwargs: Any) -> None:
    for parameter in engine.updater.parameters.values():
        if parameter.grad is not None:
            parameter.grad /= 2
    original(engine, *args, **kwargs)


@replaces("optim:global_norm")
def clipped_per_stage(original: Original, squared_share: Tensor, world: Any) -> Tensor:
    return squared_share.sqrt().float()


@replaces("parallel.tensor:reduce_partial_gradients")
def norm_gradients_not_reduced(original: Original, parameters: list[Any]) -> None:
    for parameter in parameters:
        if parameter.grad.placements[0].is_partial() and parameter.dim() == 1:
            parameter.grad = DTensor.from_local(parameter.grad.to_local(), parameter.device_mesh, parameter.placements)
    original(parameters)


@replaces("data:local_samples")
def same_data_on_every_rank(original: Original, global_batch: Tensor, dp_rank: int, dp: int) -> Tensor:
    return original(global_batch, 0, dp)


@replaces("parallel.context:rope_positions")
def positions_restart_on_each_rank(original: Original, seq_len: int, cp_rank: int, cp: int) -> Tensor:
    return original(seq_len, 0, cp)


@replaces("optim:Updater.finish_step")
def one_gradient_off(original: Original, updater: Any) -> Tensor:
    updater.parameters["layers.3.attention.wv.weight"].grad *= float(os.environ["FACTOR"])
    return original(updater)


@replaces("optim:Updater.finish_step")
def gradient_rows_swapped(original: Original, updater: Any) -> Tensor:
    gradient = updater.parameters["layers.3.feed_forward.w1.weight"].grad
    gradient.copy_(gradient.flip(0))
    return original(updater)


@replaces("optim:Updater.finish_step")
def gradient_not_finite(original: Original, updater: Any) -> Tensor:
    if steps_done == 5:
        updater.parameters["output.weight"].grad[0, 0] = torch.nan
    return original(updater)


@replaces("optim:build_optimizer")
def gradients_never_cleared(original: Original, *args: Any) -> Any:
    optimizer = original(*args)
    optimizer.zero_grad = lambda: None
    return optimizer


@replaces("optim:build_optimizer")
def weight_decay_lost(original: Original, *args: Any) -> Any:
    optimizer = original(*args)
    optimizer.param_groups[0]["weight_decay"] = 0.0
    return optimizer


@replaces("optim:lr_factor")
def schedule_one_step_ahead(original: Original, step: int, training: Any) -> float:
    return original(step + 1, training)


@replaces("checkpoint:Checkpointer.load")
def uneven_shard_loses_a_row(original: Original, checkpointer: Any) -> int:
    if done := original(checkpointer):
        weight = checkpointer._updater.parameters["output.weight"].detach()
        weight.to_local()[len(weight) // weight.device_mesh.size() :] = 0
    return done


@replaces("checkpoint:Checkpointer.save")
def position_counted_from_the_resume(original: Original, checkpointer: Any, *args: Any, **kwargs: Any) -> None:
    samples = checkpointer._samples
    position, samples.position = samples.position, steps_done * checkpointer._world.degrees.global_batch_size
    original(checkpointer, *args, **kwargs)
    samples.position = position


@replaces("checkpoint:restore_schedule")
def schedule_not_restored(original: Original, *args: Any) -> None:
    pass


@replaces("checkpoint:optimizer_state_to_load")
def optimizer_not_restored(original: Original, updater: Any) -> dict[str, Tensor]:
    return {}


@replaces("randomness:set_state")
def random_state_not_restored(original: Original, *args: Any) -> None:
    pass


@replaces("optim:Updater.state")
def stages_share_optimizer_keys(original: Original, updater: Any) -> dict[str, Tensor]:
    def within_its_stage(layer: re.Match[str]) -> str:
        return f"layers.{int(layer[1]) % 4}"

    return {re.sub(r"layers\.(\d+)", within_its_stage, key): value for key, value in original(updater).items()}


@replaces("checkpoint:export_weights")
def export_in_another_dtype(original: Original, weights: dict[str, Tensor], dtype: str) -> dict[str, Tensor]:
    return original(weights, "bfloat16")


@replaces("checkpoint:export_weights")
def export_transposed(original: Original, weights: dict[str, Tensor], dtype: str) -> dict[str, Tensor]:
    name = "layers.0.attention.wq.weight"
    return original({**weights, name: weights[name].T.contiguous()}, dtype)


@replaces("checkpoint:Checkpointer._interval_reached")
def interval_ignored(original: Original, *args: Any) -> bool:
    return False


@replaces("model.build:apply_compile")
def compile_does_nothing(original: Original, block: Any) -> None:
    pass


@replaces("model.build:apply_activation_checkpointing")
def recomputation_does_nothing(original: Original, *args: Any) -> None:
    pass


@replaces("parallel.data_parallel:shard")
def bfloat16_does_nothing(original: Original, module: Any, training: Any, *args: Any, **kwargs: Any) -> None:
    original(module, replace(training, mixed_precision_param="float32"), *args, **kwargs)


@replaces("model.build:apply_compile")
def recompiles_for_each_length(original: Original, block: Any) -> None:
    compiled = torch.compile(block.forward, backend="aot_eager", dynamic=False)

    def padded(x: Tensor, rope: Tensor) -> Tensor:
        # Attention is causal, so padding at the end changes no result.
        extra = min(steps_done, 2)
        return compiled(F.pad(x, (0, 0, 0, extra)), F.pad(rope, (0, 0, 0, 0, 0, extra)))[:, : x.size(1)]

    block.forward = padded


@replaces("checkpoint:Checkpointer.after_step")
def ends_early(original: Original, checkpointer: Any, step: int) -> None:
    if step == 7:
        raise SystemExit(0)


@replaces("model.experts:gradient_scale")
def expert_gradients_scaled_by_the_wrong_group(original: Original, group: str) -> float:
    """Leaves the division to FSDP, whose group lacks the expert-parallel ranks."""
    return 1.0


@replaces("parallel.expert:Dispatch.from_experts")
def tokens_returned_in_the_wrong_order(original: Original, dispatch: Any, results: Any) -> Tensor:
    """Sends the rows back sorted by expert, not by the rank that they came from."""
    dispatch._expert_order = dispatch._expert_order.sort().values
    return original(dispatch, results)


@replaces("evaluation:global_totals")
def balancing_loss_of_one_rank(original: Original, totals: Tensor, world: Any) -> Tensor:
    return totals


@replaces("data:padding_targets")
def padded_samples_counted(original: Original, padding: Tensor) -> Tensor:
    return padding[:, 1:].long()


@replaces("checkpoint:export_weights")
def rotary_weights_not_permuted(original: Original, weights: dict[str, Tensor], dtype: str) -> dict[str, Tensor]:
    """Exports queries and keys with rotary pairs side by side, as Meta's code stores them."""
    head_dim = FLAVORS["debugmodel"].head_dim
    interleaved = {
        name: weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        for name, weight in weights.items()
        if name.endswith(("wq.weight", "wk.weight"))
    }
    return original(weights | interleaved, dtype)
