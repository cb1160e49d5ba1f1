"""The instrument that records what a job trains. `loop_events` watches the training loop, and `steps` records it."""

import wrapt

from torchtitan_lite.probe.context import ProbeContext


def install(context: ProbeContext) -> None:
    def torch_imported(_torch: object) -> None:
        from torchtitan_lite.probe.loop_events import make_deterministic
        from torchtitan_lite.probe.steps import record_steps

        record_steps(context)
        if context.settings.controls.float64:
            from torchtitan_lite.probe.control.precision import compute_in_float64

            compute_in_float64()
        if context.settings.deterministic:
            make_deterministic()

    # The program imports torch itself, since it may first set variables that torch reads at import.
    wrapt.register_post_import_hook(torch_imported, "torch")
