"""The instrument that takes each of a job's first steps again, on a plain twin of the model.

`calls` records the real forward calls and the gradients that enter them, `twin` repeats them, `writes` follows the
real gradients to the update, and `recorder` records both. compare/replay.py compares the two.
`moments` records the modules' outputs for `matches`, which compares two tests and needs no twin.
"""

import wrapt

from torchtitan_lite.probe.context import ProbeContext


def install(context: ProbeContext) -> None:
    def start_replay(_torch: object) -> None:
        with context.guard("replay"):
            from torchtitan_lite.probe.replay.recorder import ReplayRecorder

            ReplayRecorder(context).install()

    def start_moments(_torch: object) -> None:
        with context.guard("layers"):
            from torchtitan_lite.probe.replay.moments import MomentRecorder

            MomentRecorder(context).install()

    if context.settings.record_layers:
        wrapt.register_post_import_hook(start_moments, "torch")
    if context.settings.controls.replay_steps:
        wrapt.register_post_import_hook(start_replay, "torch")
