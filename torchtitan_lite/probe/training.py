"""The instrument that records what a job trains."""

import wrapt

from torchtitan_lite.probe.context import ProbeContext


def install(context: ProbeContext) -> None:
    def hook_into(_torch: object) -> None:
        from torchtitan_lite.probe.training_hooks import TrainingHooks, make_deterministic

        TrainingHooks(context).install()
        if context.settings.deterministic:
            make_deterministic()

    # Not before the program imports torch, since it may set variables first that torch reads at import.
    wrapt.register_post_import_hook(hook_into, "torch")
