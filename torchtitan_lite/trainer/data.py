"""Batches of bytes. Each step's global batch depends on the seed alone; a rank takes its part of it."""

import torch
from torch import Tensor

from torchtitan_lite.trainer.corpus import load_tokens
from torchtitan_lite.trainer.options import Training
from torchtitan_lite.trainer.parallel.world import World
from torchtitan_lite.trainer.randomness import derive_seed

Batch = tuple[Tensor, Tensor]
"""Tokens, and the token that follows each."""


class Samples:
    """An endless stream of fixed-length windows of the text, shuffled anew in each epoch."""

    def __init__(self, training: Training) -> None:
        tokens = torch.frombuffer(bytearray(load_tokens(training)), dtype=torch.uint8)
        self.windows = tokens.unfold(0, training.seq_len + 1, training.seq_len)
        self.position = 0
        self._seed = training.seed
        self._epoch = -1
        self._order = torch.empty(0)

    def take(self, count: int) -> Tensor:
        chosen = []
        while count:
            epoch, start = divmod(self.position, len(self.windows))
            if epoch != self._epoch:
                generator = torch.Generator().manual_seed(derive_seed(self._seed, "epoch", epoch))
                self._epoch, self._order = epoch, torch.randperm(len(self.windows), generator=generator)
            chosen.append(self._order[start : start + count])
            self.position += len(chosen[-1])
            count -= len(chosen[-1])
        return self.windows[torch.cat(chosen)]


def local_samples(global_batch: Tensor, dp_rank: int, dp: int) -> Tensor:
    return global_batch.chunk(dp)[dp_rank]


def split_batch(global_batch: Tensor, world: World) -> list[Batch]:
    """This rank's samples and positions, as one batch for each accumulation pass."""
    degrees = world.degrees
    samples = local_samples(global_batch, world.dp_rank, degrees.dp).to(world.device, torch.long)
    tokens, targets = (t.chunk(degrees.cp, 1)[world.cp_rank].contiguous() for t in (samples[:, :-1], samples[:, 1:]))
    return list(zip(tokens.split(degrees.batch_size), targets.split(degrees.batch_size), strict=True))
