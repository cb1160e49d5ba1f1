"""Seeds Python, numpy and torch before a script's first line, so that two jobs of one script can be equal."""

import random
import zlib

import wrapt

from torchtitan_lite.probe.context import ProbeContext


def seed_generators(context: ProbeContext) -> None:
    """Each rank and job gets its own seed, as it would from the system, so a script that lacks a seed still fails."""
    if (test_seed := context.settings.controls.seed) is None:
        return
    seed = zlib.crc32(f"{test_seed} {context.folders.run} {context.rank}".encode())
    random.seed(seed)
    wrapt.register_post_import_hook(lambda numpy_random: numpy_random.seed(seed ^ 1), "numpy.random")
    wrapt.register_post_import_hook(lambda torch: torch.manual_seed(seed ^ 2), "torch")
