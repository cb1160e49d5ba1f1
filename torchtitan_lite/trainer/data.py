"""Batches of bytes. Each step's global batch depends on the seed alone; a rank takes its part of it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchtitan_lite.trainer.corpus import training_tokens
from torchtitan_lite.trainer.options import Training
from torchtitan_lite.trainer.parallel.world import World
from torchtitan_lite.trainer.randomness import derive_seed

Batch = tuple[Tensor, Tensor]
"""Tokens, and the token that follows each."""


IGNORED = -100
"""A target that cross-entropy leaves out."""


def windows(text: bytes, seq_len: int) -> Tensor:
    """One row for each sample: its tokens, and one more for the last target."""
    return torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, seq_len + 1, seq_len)


class Samples:
    """An endless stream of fixed-length windows of the text, shuffled anew in each epoch."""

    def __init__(self, training: Training) -> None:
        self.windows = windows(training_tokens(training), training.seq_len)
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
    return _local_batches(global_batch[:, :-1], global_batch[:, 1:], world.degrees.batch_size, world)


def split_validation_batch(batch: Tensor, world: World) -> list[Batch]:
    """This rank's microbatches. Every rank must run the same collectives, so a short batch is padded."""
    padding = batch[:1].expand(-len(batch) % world.degrees.dp, -1)
    targets = torch.cat([batch[:, 1:].long(), padding_targets(padding)])
    return _local_batches(torch.cat([batch, padding])[:, :-1], targets, world.degrees.microbatch_size, world)


def padding_targets(padding: Tensor) -> Tensor:
    return torch.full(padding[:, 1:].shape, IGNORED)


def _local_batches(tokens: Tensor, targets: Tensor, size: int, world: World) -> list[Batch]:
    def local(rows: Tensor) -> Sequence[Tensor]:
        positions = local_samples(rows, world.dp_rank, world.degrees.dp).chunk(world.degrees.cp, 1)[world.cp_rank]
        return positions.to(world.device, torch.long).contiguous().split(size)

    return list(zip(local(tokens), local(targets), strict=True))
