"""Chooses a few outputs of one backward pass, and the parts of the inputs that must have no influence on them."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torchtitan_lite.core.records import LeakRule
from torchtitan_lite.probe.losses import Edge, Prediction
from torchtitan_lite.probe.perturbation.structure import Structure


@dataclass(eq=False)
class Source:
    """An input in floating point, or the embeddings of an input's tokens."""

    edge: Edge
    shape: tuple[int, ...]
    """Of the floating-point input, or of the tokens."""
    structure: Structure | None = None
    """For tokens, with the samples in rows."""
    is_time_first: bool = False
    is_predicted: bool = False
    """Whether the loss's targets are these tokens."""


@dataclass(eq=False)
class Region:
    """A part of a source, as a mask over its first dimensions. It breaks the rule if it gets any gradient."""

    rule: LeakRule
    source: Source
    mask: Tensor
    is_declared: bool = True


@dataclass
class Question:
    sources: Sequence[Source]
    rows: int | None
    """The number of samples, if the first dimension is known or taken to count them."""
    prediction: Prediction | None = None
    regions: list[Region] = field(default_factory=list)
    earlier: Region | None = None
    """The tokens before the chosen output, which a sequence model does use."""
    padding_reaches_loss: bool = False

    def narrow(self, gradient: Tensor, rng: random.Random) -> None:
        """Zeroes the outputs' real gradient in place, except at the outputs that it chooses, and fills in `regions`."""
        tokens = next((s for s in self.sources if s.is_predicted), None) or next(
            (s for s in self.sources if s.structure and tuple(gradient.shape[:2]) == s.shape and gradient.ndim > 2),
            None,
        )
        by_cell = tokens or any(s.shape[:2] == gradient.shape[:2] for s in self.sources if len(s.shape) > 2)
        grid = self._as_grid(gradient) if by_cell and (self.prediction or gradient.ndim > 2) else gradient.unsqueeze(1)
        live = (grid != 0).reshape(*grid.shape[:2], -1).any(2).cpu()
        kept = torch.zeros_like(live)
        if (cell := self._choose(live, tokens, rng)) is not None:
            row, column = cell
            kept[row, column] = True
            if self.prediction and tokens and tokens.structure:
                documents = tokens.structure.documents[row]
                kept[row, :column] = (live[row] & ~tokens.structure.padding[row, : live.size(1)])[:column]
                kept[row, :column] &= documents[:column] == documents[column]
            self.regions = [region for region in self._regions(row, column, tokens) if region.mask.any()]
        grid[~kept.to(grid.device)] = 0

    def _as_grid(self, gradient: Tensor) -> Tensor:
        """A view whose first dimensions are the samples and the positions."""
        if not self.prediction:
            return gradient
        rows, columns = self.prediction.agrees.shape
        if gradient.ndim == 4:  # A cross entropy over [rows, classes, positions].
            gradient = gradient.movedim(1, -1)
        if self.prediction.is_time_first:
            return gradient.view(columns, rows, -1).transpose(0, 1)
        return gradient.view(rows, columns, -1)

    def _choose(self, live: Tensor, tokens: Source | None, rng: random.Random) -> tuple[int, int] | None:
        """An output that reaches the loss, and to which as many rules as possible apply."""
        columns = live.size(1)
        score = torch.ones_like(live, dtype=torch.long)
        for source in self.sources:
            if source.structure and len(source.structure.padding) == len(live):
                score += source.structure.padding.any(1, keepdim=True)
        if tokens and tokens.structure:
            padding, documents = tokens.structure.padding, tokens.structure.documents
            # The last of a left padding rightly predicts the first token.
            self.padding_reaches_loss = bool(
                (live[:, : padding.size(1) - 1] & (padding[:, 1:] & padding[:, :-1])[:, :columns]).any()
            )
            first = documents.masked_fill(documents < 0, documents.size(1) + 1).amin(1, keepdim=True)
            score += 2 * (documents > first)[:, :columns]
            live = live & ~padding[:, :columns]
        if self.prediction:
            live = live & self.prediction.agrees
            score += (live.flip(1).cumsum(1).flip(1) > 1) & (live.cumsum(1) > 1)
        best = (live & (score == (score * live).max())).nonzero().tolist()
        return tuple(rng.choice(best)) if best else None

    def _regions(self, row: int, column: int, tokens: Source | None) -> Iterator[Region]:
        for source in self.sources:
            if source.shape[source.is_time_first] == self.rows:
                yield from self._other_samples(source, row)
            if (structure := source.structure) is None:
                continue
            in_row = torch.zeros_like(structure.padding)
            in_row[row if len(in_row) == (self.rows or 1) else slice(None)] = True
            if source is tokens or source.is_predicted:
                position = torch.arange(in_row.size(1))
                if self.prediction:
                    own = column + self.prediction.offset - self.prediction.shift
                    self.earlier = _region("future_leak", source, in_row & (position < own))
                    is_sure = source.edge[0] is self.prediction.tokens.node and not self.prediction.is_assumed
                    yield _region("future_leak", source, in_row & (position > own), is_sure)
                    in_row &= position <= own
                documents = structure.documents
                if documents[row, column] >= 0:
                    others = in_row & (documents >= 0) & (documents != documents[row, column])
                    # A model that reads in both directions may restart its positions for a pair of texts.
                    yield _region("document_leak", source, others, structure.declares_documents and source.is_predicted)
            yield _region("padding_leak", source, in_row & structure.padding, structure.declares_padding)

    def _other_samples(self, source: Source, row: int) -> Iterator[Region]:
        others = torch.arange(self.rows or 0) != row
        if source.is_time_first:
            yield Region("sample_leak", source, others.expand(source.shape))
        else:
            # Unshifted targets agree with the tokens whichever dimension counts the samples.
            yield Region("sample_leak", source, others, self.prediction is not None and self.prediction.shift == 1)


def _region(rule: LeakRule, source: Source, mask: Tensor, is_declared: bool = True) -> Region:
    """From a mask with the samples in rows."""
    return Region(rule, source, (mask.T if source.is_time_first else mask).reshape(source.shape), is_declared)


def reaches(gradient: Tensor, region: Region) -> bool:
    if gradient.shape[: region.mask.ndim] != region.mask.shape:
        return False
    return bool(gradient[region.mask.to(gradient.device)].any())


def breaks_rule(gradient: Tensor, region: Region) -> bool:
    """For the gradient of the region's own source."""
    # With time in the first dimension, the samples are the columns.
    has_columns = region.rule == "sample_leak" and not region.is_declared and gradient.ndim > 2 and gradient.size(1) > 1
    stays_in_column = has_columns and int((gradient != 0).flatten(2).any(2).any(0).sum()) == 1
    return not stays_in_column and reaches(gradient, region)
