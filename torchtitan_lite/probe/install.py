"""Installs the probe in a rank, before the program's first line."""

import pkgutil
from collections.abc import Iterable
from operator import attrgetter

import wrapt

from torchtitan_lite.probe.context import Instrument, ProbeContext
from torchtitan_lite.probe.control.fake_world import set_world_size
from torchtitan_lite.probe.patches import apply_patches

EARLY_INSTRUMENTS = [
    "control.revision:OtherRevision",
    "record.files:FileJournal",
    "record.lines:LineRecorder",
    "record.compiler:CompileRecorder",
    "record.memory:MemoryRecorder",
    "record.options:OptionRecorder",
    "record.imports:ImportRecorder",
]
"""These watch the import of torch too. The others start after it. All hear each event in the order of these lists."""

INSTRUMENTS = [
    "control.precision:Float64",  # The first function mode sees the calls that later ones make.
    # These replace what the job starts from and reads, before anything is recorded.
    "record.layout:LayoutRecorder",  # It only watches, and tells the next one which model is called first.
    "control.start:SameStart",
    "record.loss_terms:LossRecorder",
    "control.layers:SplitIndependentLayers",
    "control.samples:SampleTape",
    # These build the step and name the parameters, which the others read.
    "model:ParameterRegistry",
    "collectives:CollectiveCounter",
    "calls:CallTracker",
    "loop:Tracker",
    # These write records.
    "record.weights:WeightRecorder",
    "record.hooks:MetricsRecorder",
    "record.effects:EffectRecorder",
    "record.losses:LossInputsRecorder",
    "record.gradients:GradientRecorder",
    "record.optimizer:SpareParameterRecorder",
    "record.progress:SkipRecorder",
    "record.progress:HandUpdateRecorder",
    "record.inputs:InputRecorder",
    "record.inputs:ModeRecorder",
    "record.loaders:EpochRecorder",
    "record.loaders:LoaderDrawRecorder",
    "record.loaders:WorkerRecorder",
    "record.inputs:SeedRecorder",
    "record.side_state:SideStateRecorder",
    "record.side_state:LoadRecorder",
    "record.optimizer:SettingsRecorder",
    "record.optimizer:ClipRecorder",
    "record.saves:TieRecorder",
    "record.saves:SaveRecorder",
    "record.activations:ActivationRecorder",
    "record.state:StateRecorder",
    "record.step_state:StepStateRecorder",
    "record.checkpoints:CheckpointRecorder",
    "record.sites:SiteRecorder",
    "record.model_size:ModelSizeReporter",
    "replay.recorder:ReplayRecorder",
    "record.profiler:Profiler",
    "record.gpu_requests:GpuRequestRecorder",
    # These change the job. They come last, so that everything is recorded before one of them ends it.
    "perturbation.uninitialized:UninitializedRecorder",
    "perturbation.recorder:InfluenceRecorder",
    "control.random_state:CarryRandomState",
    "control.stop:Stop",
    "control.fake_world:FakeWorld",
    "record.hooks:UserHooks",
]


def install_probe(context: ProbeContext) -> None:
    def torch_imported(_torch: object) -> None:
        from torchtitan_lite.compat.precision import make_deterministic

        _start(context, INSTRUMENTS)
        if context.settings.deterministic:
            make_deterministic()

    set_world_size(context.settings)
    _start(context, EARLY_INSTRUMENTS)
    # The program imports torch itself, since it may first set variables that torch reads at import.
    wrapt.register_post_import_hook(torch_imported, "torch")


def instrument_class(name: str) -> type[Instrument]:
    return pkgutil.resolve_name(f"{__package__}.{name}")


def _start(context: ProbeContext, names: Iterable[str]) -> None:
    instruments = []
    for kind in map(instrument_class, names):
        if not kind.setting or attrgetter(kind.setting)(context.settings):
            with context.guard(kind.subject, kind.writes):
                instruments.append(kind(context))
                context.add(instruments[-1])
    apply_patches(instruments)
