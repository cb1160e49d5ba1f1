"""The instrument that records what the lints and the causes of a difference need."""

import wrapt

from torchtitan_lite.probe.context import ProbeContext

SUBJECT = "lints"


def install(context: ProbeContext) -> None:
    def torch_imported(_torch: object) -> None:
        with context.guard(SUBJECT):
            from torchtitan_lite.probe.lints import forward, loaders, optimizers, weights

            calls = forward.ForwardWatcher(context)
            loaders.EpochWatcher(context, calls)
            loaders.LoaderDrawWatcher(context)
            optimizers.SettingsWatcher(context)
            optimizers.ClipWatcher(context)
            weights.watch_tensor_parallel(context)
            weights.TieWatcher(context)
            weights.SaveWatcher(context, calls)

    wrapt.register_post_import_hook(torch_imported, "torch")
