"""Pairs the parameters of a test with those of its reference, across wrappers and splits by hand."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from torchtitan_lite.core.records import ParameterShard, Part, SplitsRecord
from torchtitan_lite.evidence.copies import Copies
from torchtitan_lite.evidence.step_tables import Fingerprints, Layout, StepTables, local_gradients
from torchtitan_lite.evidence.training import AVERAGE_PREFIX, TrainedStep, Training, shapes_of


def comparable(training: Training, reference: Training) -> tuple[Training, Training]:
    """The two with equal names where only wrappers make them differ, and without gradients that either lacks."""
    if reference.splits:
        training, reference = _in_pieces(training, reference, reference.splits)
    if training.shapes.keys() != reference.shapes.keys():
        ours, theirs = _without_wrappers(training.shapes), _without_wrappers(reference.shapes)
        if sorted(map(ours, training.shapes)) == sorted(map(theirs, reference.shapes)):
            parameters = {theirs(name): name for name in reference.shapes}
            buffers = {theirs(name): name for name in reference.buffer_shapes}
            training = _renamed(training, lambda name: parameters.get(ours(name)) or buffers.get(ours(name), name))
    if unknown := frozenset(training.unknown_gradients | reference.unknown_gradients):
        given = _summed_gradients(training, reference)
        training = _with_tables(
            training, lambda step: replace(step.tables, without_gradient=unknown, given_gradients=given[step.number])
        )
        lacking = unknown.difference(*given.values())
        reference = _with_tables(reference, lambda step: replace(step.tables, without_gradient=lacking))
    return training, reference


def with_splits(training: Training, splits: SplitsRecord) -> Training:
    """The ranks' training as a one-rank job found it to be laid out, under that job's names."""
    copies = Copies({(part.rank, part.name): part for part in splits.parts})
    unknown = {part.whole for part in splits.parts if part.name in training.unknown_gradients}
    training = replace(training, copies=copies, unknown_gradients=training.unknown_gradients | unknown)
    return _laid_out(training, copies.part)


def _laid_out(training: Training, part_of: Callable[[int, ParameterShard], Part]) -> Training:
    layouts = [Layout.of(by_rank, part_of) for by_rank in training.parameters]
    shapes = {name: shape for by_rank in training.parameters for name, shape in shapes_of(by_rank, part_of).items()}
    return _with_tables(replace(training, shapes=shapes), lambda s: replace(s.tables, parameters=layouts[s.job - 1]))


def _in_pieces(training: Training, reference: Training, splits: SplitsRecord) -> tuple[Training, Training]:
    padded = {(part.whole, part.piece) for part in splits.parts if part.is_padded}
    reference = _laid_out(reference, lambda rank, s: Part(rank, s.name, s.name, s.piece, (s.name, s.piece) in padded))
    training = with_splits(training, splits)
    # A one-rank job that could not read a parameter in pieces leaves the shapes apart, and so the two incomparable.
    in_pieces = {shard.name for by_rank in reference.parameters for shard in by_rank.get(0, ()) if shard.piece}
    training.shapes |= {name: reference.shapes[name] for name in in_pieces & training.shapes.keys()}
    return training, reference


def _summed_gradients(training: Training, reference: Training) -> dict[int, Fingerprints]:
    """By step: what an optimizer that reduces out of sight should arrive at. The weights show whether it did.

    Projections add up and norms do not, so the norm is the reference's.
    """
    names = training.unknown_gradients - reference.unknown_gradients
    given: dict[int, Fingerprints] = defaultdict(dict)
    takes_mean = None
    for ours, theirs in zip(training.steps, reference.steps, strict=False):
        expected = theirs.gradients
        local = local_gradients(ours.tables, names & expected.keys())
        if takes_mean is None and any(rows.any() for rows in local.values()):
            of_means, of_sums = (
                sum(np.linalg.norm(combine(rows[:, 1:], 0) - expected[name][1:]) for name, rows in local.items())
                for combine in (np.mean, np.sum)
            )
            takes_mean = of_means <= of_sums
        for name, rows in local.items():
            given[ours.number][name] = np.r_[expected[name][0], rows[:, 1:].sum(0) / (len(rows) if takes_mean else 1)]
    return given


def _with_tables(training: Training, tables: Callable[[TrainedStep], StepTables]) -> Training:
    return replace(training, steps=[replace(step, tables=tables(step)) for step in training.steps])


def _without_wrappers(names: Iterable[str]) -> Callable[[str], str]:
    """A function that drops from a name each module that holds all of its parent's parameters."""
    children: dict[str, set[str]] = defaultdict(set)
    for name in names:
        for parent, child in _path_segments(name):
            children[parent].add(child)

    def shorten(name: str) -> str:
        prefix = match[0] if (match := AVERAGE_PREFIX.match(name)) else ""
        *modules, (_, attribute) = _path_segments(name.removeprefix(prefix))
        return prefix + ".".join([*(child for parent, child in modules if children.get(parent) != {child}), attribute])

    return shorten


def _path_segments(name: str) -> Iterator[tuple[str, str]]:
    """Each part of a dotted name, after the text that precedes it."""
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", name)), len(name) + 1]
    return ((name[:start], name[start : stop - 1]) for start, stop in pairwise(starts))


def _renamed(training: Training, new_name: Callable[[str], str]) -> Training:
    layouts = {layout for step in training.steps for layout in (step.tables.parameters, step.tables.buffers)}
    new = {layout: layout.renamed(new_name) for layout in layouts}
    return replace(
        training,
        steps=[
            replace(s, tables=replace(s.tables, parameters=new[s.tables.parameters], buffers=new[s.tables.buffers]))
            for s in training.steps
        ],
        shapes={new_name(name): shape for name, shape in training.shapes.items()},
        buffer_shapes={new_name(name): shape for name, shape in training.buffer_shapes.items()},
        unknown_gradients=set(map(new_name, training.unknown_gradients)),
    )
