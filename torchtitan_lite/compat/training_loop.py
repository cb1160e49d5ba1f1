"""Private places in torch where the probe watches a training loop."""

from torchtitan_lite.compat.interception import Target

DUMMY_STEP: Target = ("torch.distributed.checkpoint.state_dict", "_init_optim_state")
RECOMPUTATION: Target = ("torch.utils.checkpoint", "_recomputation_hook.__init__")
PER_OPERATOR_RECOMPUTATION: Target = ("torch.utils.checkpoint", "_CachedTorchDispatchMode.__enter__")
STAGE_FORWARD: Target = ("torch.distributed.pipelining.stage", "_PipelineStageBase.forward_one_chunk")
SCHEDULE_CREATED: Target = ("torch.distributed.pipelining.schedules", "_PipelineSchedule.__init__")

# The names under which torch.compile, the checkpoint wrapper and the first FSDP keep the module that they wrap.
WRAPPER_CHILDREN = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
