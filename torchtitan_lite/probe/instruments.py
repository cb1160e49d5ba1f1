"""The instruments that start once the program has imported torch, in the order in which they hear each event."""

from torchtitan_lite.probe.calls import CallTracker
from torchtitan_lite.probe.collectives import CollectiveCounter
from torchtitan_lite.probe.context import Instrument
from torchtitan_lite.probe.control.fake_world import FakeWorld
from torchtitan_lite.probe.control.precision import Deterministic, Float64
from torchtitan_lite.probe.control.stop import Stop
from torchtitan_lite.probe.loop import Tracker
from torchtitan_lite.probe.model import ParameterRegistry
from torchtitan_lite.probe.record.activations import ActivationRecorder
from torchtitan_lite.probe.record.effects import EffectRecorder
from torchtitan_lite.probe.record.hooks import MetricsRecorder, UserHooks
from torchtitan_lite.probe.record.inputs import InputRecorder, ModeRecorder
from torchtitan_lite.probe.record.loaders import EpochRecorder, LoaderDrawRecorder
from torchtitan_lite.probe.record.optimizer import ClipRecorder, SettingsRecorder
from torchtitan_lite.probe.record.profiler import Profiler
from torchtitan_lite.probe.record.progress import HandUpdateRecorder, SkipRecorder
from torchtitan_lite.probe.record.saves import SaveRecorder, TieRecorder
from torchtitan_lite.probe.record.state import StateRecorder
from torchtitan_lite.probe.record.weights import WeightRecorder
from torchtitan_lite.probe.replay.recorder import ReplayRecorder

INSTRUMENTS: list[type[Instrument]] = [
    # These build the step and name the parameters, which the others read.
    ParameterRegistry,
    CollectiveCounter,
    CallTracker,
    Tracker,
    # These write records.
    WeightRecorder,
    MetricsRecorder,
    EffectRecorder,
    SkipRecorder,
    HandUpdateRecorder,
    InputRecorder,
    ModeRecorder,
    EpochRecorder,
    LoaderDrawRecorder,
    SettingsRecorder,
    ClipRecorder,
    TieRecorder,
    SaveRecorder,
    ActivationRecorder,
    StateRecorder,
    ReplayRecorder,
    Profiler,
    # These change the job. They come last, so that everything is recorded before one of them ends it.
    Float64,
    Deterministic,
    Stop,
    FakeWorld,
    UserHooks,
]
