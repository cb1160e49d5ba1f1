"""Finds the padding and the packed documents in a batch of tokens, from the tensors that come with it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchtitan_lite.core.text import words

_DOCUMENT_WORDS = frozenset({"doc", "docs", "document", "documents", "seq", "sequence"})


@dataclass
class Structure:
    """Of [rows, positions] tokens. A part is declared if the model itself is told about it."""

    padding: Tensor
    documents: Tensor
    """Each position's document in its row, or -1 for none."""
    declares_padding: bool
    declares_documents: bool


def structure_of(ids: Tensor, given: Mapping[str, Tensor], loaded: Mapping[str, Tensor]) -> Structure:
    """`given` has the model's other inputs, and `loaded` the loader's batch, by name."""
    declared = next(_padding_masks(ids, given), None)
    padding = declared if declared is not None else next(_padding_masks(ids, loaded), _padding_runs(ids))
    told = next(_documents(ids, padding, given), None)
    documents = told if told is not None else next(_documents(ids, padding, loaded), torch.zeros_like(ids))
    return Structure(padding, documents, declared is not None, told is not None)


def _padding_masks(ids: Tensor, tensors: Mapping[str, Tensor]) -> Iterator[Tensor]:
    """A mask of either polarity that covers only one token, and only at the ends of rows."""
    for tensor in tensors.values():
        if tensor.numel() != ids.numel() or not ((tensor == 0) | (tensor == 1)).all():
            continue
        mask = (tensor.T if tensor.shape == ids.T.shape != ids.shape else tensor.reshape(ids.shape)).bool()
        for padding in (~mask, mask):
            starts = ~padding & pad(padding[:, :-1], (1, 0), value=True)
            counts = padding.sum(1)
            is_ragged = counts.min() != counts.max() or counts.max() > 1
            if len(ids[padding].unique()) == 1 and (starts.sum(1) == 1).all() and is_ragged:
                yield padding


def _padding_runs(ids: Tensor) -> Tensor:
    """Without a mask: one token that only fills the ends of rows, to different lengths."""
    for flip in ((), (1,)):
        rows = ids.flip(flip)
        is_filler = rows == rows[:, 0].mode().values
        runs = is_filler.cumprod(1).bool()
        if torch.equal(runs, is_filler) and len(runs.sum(1).unique()) > 1 and runs.sum(1).max() > 2:
            return pad(runs[:, 1:], (0, 1)).flip(flip)  # The innermost may mark the text's start or end.
    return torch.zeros_like(ids, dtype=torch.bool)


def _documents(ids: Tensor, padding: Tensor, tensors: Mapping[str, Tensor]) -> Iterator[Tensor]:
    for name, tensor in tensors.items():
        if tensor.is_floating_point() or tensor.dtype == torch.bool or _holds_the_tokens(tensor, ids):
            continue
        if (starts := _document_starts(name, tensor.long(), padding)) is not None:
            documents = starts.cumsum(1)
            # Padding's positions may all be 0, which makes documents of one token.
            is_single = starts & pad(starts[:, 1:], (0, 1), value=True)
            documents = documents.masked_fill(padding | is_single, -1)
            if any(len(row[row >= 0].unique()) > 1 for row in documents):
                yield documents


def _holds_the_tokens(tensor: Tensor, ids: Tensor) -> bool:
    """As they are, or shifted as targets. Toy data often counts up and wraps, as positions do."""
    if tensor.numel() != ids.numel():
        return False
    values = tensor.T if tensor.shape == ids.T.shape != ids.shape else tensor.reshape(ids.shape)
    return torch.equal(values, ids) or torch.equal(values[:, :-1], ids[:, 1:])


def _document_starts(name: str, tensor: Tensor, padding: Tensor) -> Tensor | None:
    """From boundaries such as `cu_seqlens`, from positions that restart, or from each token's document."""
    total = padding.numel()
    if tensor.numel() != total:
        bounds = tensor.flatten()
        if not 2 < len(bounds) < total or bounds[0] != 0 or bounds[-1] != total or (bounds.diff() < 0).any():
            return None
        return torch.zeros(total + 1, dtype=torch.bool).index_fill(0, bounds, True)[:-1].view_as(padding)
    values = tensor.T if tensor.shape == padding.T.shape != padding.shape else tensor.reshape(padding.shape)
    steps, inside = values.diff(dim=1), ~padding[:, 1:] & ~padding[:, :-1]
    if not inside.any():
        return None
    rises = (steps == 1)[inside]
    if rises.float().mean() >= 0.5:
        restarts = values[:, 1:][inside][~rises]
        is_structure = bool((restarts == values[~padding].min()).all())
        starts = steps != 1
    else:
        # Two values may as well be a prompt and its answer.
        is_named = len(values[~padding].unique()) > 2 or not _DOCUMENT_WORDS.isdisjoint(words(name))
        is_structure = is_named and "type" not in words(name) and bool((rises | (steps == 0)[inside]).all())
        starts = steps != 0
    return pad(starts, (1, 0), value=True) if is_structure else None
