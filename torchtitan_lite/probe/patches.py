"""Every function that the probe wraps, under the name of its handler.

A handler is an instrument's method. It is called as `handler(original, *args, **kwargs)`, in place of the function.
A function is wrapped once, when its module is imported, and only if an instrument of this job has its handler.
"""

from collections.abc import Sequence

from torchtitan_lite.compat.interception import ENGINE, MODULE_CALL, Target, intercept
from torchtitan_lite.probe.context import Instrument


def _in(module: str, *paths: str) -> list[Target]:
    return [(module, path) for path in paths]


def _scalers(method: str) -> list[Target]:
    """ShardedGradScaler overrides the methods of its base class."""
    sharded = ("torch.distributed.fsdp.sharded_grad_scaler", f"ShardedGradScaler.{method}")
    return [("torch.amp", f"GradScaler.{method}"), sharded]


def _zero_optimizers(method: str) -> list[Target]:
    return [
        ("deepspeed.runtime.zero.stage_1_and_2", f"DeepSpeedZeroOptimizer.{method}"),
        ("deepspeed.runtime.zero.stage3", f"DeepSpeedZeroOptimizer_Stage3.{method}"),
    ]


_DISTRIBUTED = "torch.distributed"
_CHECKPOINT = "torch.distributed.checkpoint"
_FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
_STAGE = "torch.distributed.pipelining.stage"
_CLIPPERS = ("clip_grad_norm_", "clip_grad_value_")
# Each release of torch has some of these.
_REDUCE_SCATTERS = [f"reduce_scatter{end}" for end in ("", "_single", "_single_coalesced", "_tensor_coalesced")]
_REDUCE_SCATTERS += ["_reduce_scatter_base"]

PATCHES: dict[str, list[Target]] = {
    # The training loop: `calls.py` and `loop.py`
    "on_module_call": [MODULE_CALL],
    "on_next_batch": _in("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__"),
    "on_engine_run": [ENGINE],
    "on_stage_input_backward": _in(_STAGE, "stage_backward_input"),
    "on_stage_weight_backward": _in(_STAGE, "stage_backward_weight"),
    "on_scale": _scalers("scale"),
    "on_scaler_update": _scalers("update"),
    "on_clip": _in("torch.nn.utils", *_CLIPPERS, "clip_grads_with_norm_")
    + _in("torch.nn.utils.clip_grad", *_CLIPPERS)
    + _in("megatron.core.optimizer.clip_grads", "clip_grad_by_total_norm_fp32"),
    "on_fsdp1_clip": _in("torch.distributed.fsdp", "FullyShardedDataParallel.clip_grad_norm_"),
    "on_deepspeed_clip": _in("deepspeed.runtime.engine", "DeepSpeedEngine.clip_fp32_gradients"),
    "on_zero_clip": _zero_optimizers("unscale_and_clip_grads"),
    "on_deepspeed_step": _in("deepspeed.runtime.engine", "DeepSpeedEngine._take_model_step"),
    "on_new_optimizer": _in("torch.optim", "Optimizer.__init__"),
    "on_state_allocation": _in("torch.distributed.checkpoint.state_dict", "_init_optim_state"),
    "on_join_exit": _in("torch.distributed.algorithms.join", "Join.__exit__"),
    # Where parameters are: `model.py`
    "on_new_fsdp_group": _in(_FSDP2, "FSDPParamGroup.__init__"),
    "on_new_zero_optimizer": _zero_optimizers("__init__"),
    # Checkpoints
    "on_save": _in("torch", "save", "serialization.save"),
    "on_safetensors_save": _in("safetensors.torch", "save_file"),
    "on_distributed_save": _in(_CHECKPOINT, "save", "state_dict_saver.save"),
    "on_async_save": _in(_CHECKPOINT, "async_save", "state_dict_saver.async_save"),
    "on_load": _in("torch", "load", "serialization.load") + _in(_CHECKPOINT, "load", "state_dict_loader.load"),
    # Communication: `collectives.py`
    "on_send": _in(_DISTRIBUTED, "ProcessGroup.send"),
    "on_receive": _in(_DISTRIBUTED, "ProcessGroup.recv"),
    "on_receive_from_any": _in(_DISTRIBUTED, "ProcessGroup.recv_anysource"),
    "on_monitored_barrier": _in(_DISTRIBUTED, "ProcessGroup.monitored_barrier"),
    "on_reduce_scatter": _in(_DISTRIBUTED, *(f"ProcessGroup.{name}" for name in _REDUCE_SCATTERS)),
    "on_destroy_group": _in(_DISTRIBUTED, "destroy_process_group", "distributed_c10d.destroy_process_group"),
    # `record/effects.py` and `record/profiler.py`
    "on_recomputation": _in("torch.utils.checkpoint", "_recomputation_hook.__init__"),
    "on_operator_recomputation": _in("torch.utils.checkpoint", "_CachedTorchDispatchMode.__enter__"),
    "on_fsdp_gather": _in(_FSDP2, "foreach_all_gather"),
    "on_new_schedule": _in("torch.distributed.pipelining.schedules", "_PipelineSchedule.__init__"),
    "on_stage_forward": _in(_STAGE, "_PipelineStageBase.forward_one_chunk"),
    "on_stage_backward": _in(_STAGE, "_PipelineStageBase.backward_one_chunk"),
    "on_stage_weight_chunk": _in(_STAGE, "_PipelineStageBase.backward_weight_one_chunk"),
    "on_profiler_start": _in("torch.autograd.profiler", "profile._prepare_trace"),
    # `record/options.py`
    "on_parse_arguments": _in("argparse", "ArgumentParser.parse_known_args"),
    "on_compose_config": _in("hydra._internal.hydra", "Hydra.compose_config"),
    "on_jsonargparse": _in("jsonargparse", "ArgumentParser.parse_args"),
    "on_tyro": _in("tyro", "cli"),
    "on_click": _in("click.core", "Command.invoke") + _in("typer._click.core", "Command.invoke"),
    # `record/loaders.py`
    "on_fetch": _in("torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch"),
    "on_next_indices": _in("torch.utils.data.dataloader", "_BaseDataLoaderIter._next_index"),
    "on_distributed_epoch": _in("torch.utils.data.distributed", "DistributedSampler.__iter__"),
    "on_sequential_epoch": _in("torch.utils.data.sampler", "SequentialSampler.__iter__"),
    "on_random_epoch": _in("torch.utils.data.sampler", "RandomSampler.__iter__", "SubsetRandomSampler.__iter__"),
    # `record/inputs.py` and `record/side_state.py`
    "on_manual_seed": _in("torch", "manual_seed"),
    "on_load_state_dict": _in("torch.nn", "Module.load_state_dict"),
    # `perturbation/`
    "on_embedding": _in("torch.nn.functional", "embedding"),
    "on_batch_norm": _in("torch.nn.functional", "batch_norm"),
    "on_sync_batch_norm": _in("torch.nn", "SyncBatchNorm.forward"),
    # `record/files.py`: these open a file outside Python, which raises no audit event
    "on_native_write": _in("torch.jit", "save")
    + _in("torch.profiler", "profile.export_chrome_trace")
    + _in("safetensors.torch", "serialize_file"),
    "on_native_read": _in("torch.jit", "load") + _in("safetensors.torch", "load_file"),
    # `record/compiler.py`. Dynamo has public callbacks, but `torch.compiler.reset()` drops them.
    "on_compile": _in("torch._dynamo.callback", "CompilationCallbackHandler.install_callbacks"),
    "on_repro_environment": _in("torch._dynamo.repro.after_aot", "generate_env_vars_string"),
    "on_cache_get": _in("torch._inductor.remote_cache", "RemoteCache.get"),
    "on_cache_put": _in("torch._inductor.remote_cache", "RemoteCache.put"),
    # `replay/`
    "on_unscale": _scalers("unscale_"),
    "on_communication_hook": _in("torch.nn.parallel", "DistributedDataParallel.register_comm_hook"),
    "on_to_local": _in("torch.distributed.tensor", "DTensor.to_local"),
    "on_device_mode_exit": _in("torch.utils._device", "DeviceContext.__exit__"),
    # `control/`
    "on_new_batch_iterator": _in("torch.utils.data.dataloader", "_BaseDataLoaderIter.__init__"),
    "on_gather": _in(_DISTRIBUTED, "all_gather", "all_gather_into_tensor", "all_gather_single"),
    "on_new_process": _in("multiprocessing.process", "BaseProcess.__init__"),
    "on_dtype_setting": _in("torch", "set_default_dtype")
    + _in("torch.distributed.fsdp", "MixedPrecisionPolicy.__init__", "MixedPrecision.__init__"),
    "on_overflow_check": _in("torch.amp", "GradScaler._check_inf_per_device"),
    "on_float8_conversion": _in("torchao.float8", "convert_to_float8_training"),
    "on_float8_forward": _in("torchao.float8.float8_linear", "Float8Linear.forward"),
    "on_init_process_group": _in(_DISTRIBUTED, "init_process_group", "distributed_c10d.init_process_group")
    + _in("torch.distributed.device_mesh", "init_process_group"),
    "on_new_group": _in(_DISTRIBUTED, "new_group", "distributed_c10d.new_group")
    + _in("torch.distributed.device_mesh", "new_group"),
    "on_new_ddp": _in("torch.nn.parallel.distributed", "DistributedDataParallel.__init__"),
}


def apply_patches(instruments: Sequence[Instrument]) -> None:
    """Where several instruments have a handler, the first one's is the outermost."""
    for name, targets in PATCHES.items():
        handlers = [getattr(instrument, name) for instrument in instruments if hasattr(instrument, name)]
        for target in targets if handlers else ():
            intercept(target, *handlers)
