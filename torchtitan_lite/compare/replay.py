"""Combines the ranks' twins as the layout implies, and compares them with the real gradients."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median

import numpy as np

from torchtitan_lite.compare.differences import GRADIENT_FLOOR
from torchtitan_lite.compare.layers import FirstWrongLayer, Layer, Measured, first_wrong_in_replay
from torchtitan_lite.core.fingerprints import Floats, pack, unpack
from torchtitan_lite.core.records import Deviation, Reading, Reason, ReplayedParameter, ReplayRecord, StepRecord
from torchtitan_lite.core.text import rank_list
from torchtitan_lite.evidence.copies import Copies
from torchtitan_lite.evidence.load import Evidence, JobEvidence
from torchtitan_lite.evidence.step_tables import unreduced_gradients
from torchtitan_lite.evidence.training import TrainedStep

# How many times the measured noise an error may be. docs/measurements.md has the measurements behind it.
NOISE_MARGIN = 3.0
# One rounding may move a tensor by this share of its precision's epsilon, which is 3.5 times its mean effect.
_ROUNDING_MARGIN = 0.75
_LENGTH_SHARE = 0.4
_MANY_ELEMENTS = 1024
_SMALLEST_TOLERANCE = 1e-5
# With more noise than this, agreement would prove nothing.
_LARGEST_TOLERANCE = 0.6
_EPSILONS = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_FLOAT16_SMALLEST = 2.0**-24


@dataclass
class ReplayedStep:
    number: int
    not_checked: Reason | None = None
    """Why the step proves nothing."""
    gradients: dict[str, Measured] = field(default_factory=dict)
    """By parameter, on its worst rank."""
    factor: float = 1.0
    """Every real gradient is this many times the twins' mean."""
    ranks: int = 1
    is_exact: bool = False
    has_stale_gradient: bool = False
    is_unreduced: bool = False
    """Whether the copies of a wrong gradient differ between ranks."""
    edits: list[tuple[str, str]] = field(default_factory=list)
    """The script's line and the parameter, for each change of a gradient after its reduction."""
    outside_functions: list[str] = field(default_factory=list)
    """Hand-written backward passes that no twin ran."""
    clipping: tuple[Measured, list[str]] | None = None
    """The error of the clipping factor, and what was seen."""
    buffers: dict[str, Measured] = field(default_factory=dict)
    first_wrong: FirstWrongLayer = field(default_factory=FirstWrongLayer)


@dataclass
class _Group:
    """The ranks over which one parameter's gradient is averaged."""

    name: str
    members: dict[int, ReplayedParameter]
    real: list[Floats]
    expected: Floats
    noises: Floats
    """What each perturbed twin's mean differs by."""
    scale: float = 0.0
    tolerance: float = 0.0
    length_tolerance: float = math.inf

    @property
    def noise(self) -> float:
        return float(np.linalg.norm(self.noises, axis=1).max())

    def along(self, vector: Floats) -> float:
        """The part of a difference that lengthens or shortens the gradient, relative to the scale."""
        return abs(float(vector @ self.expected)) / self.scale**2 if self.scale else 0.0

    def measure(self, factor: float = 1.0) -> Measured:
        gaps = [real / factor - self.expected for real in self.real]
        if not np.isfinite(gaps).all() or (np.any(gaps) and not self.scale):
            return Measured(math.inf, self.tolerance)
        distance = Measured(max(math.hypot(*gap) for gap in gaps) / (self.scale or 1), self.tolerance)
        length = Measured(max(map(self.along, gaps)), self.length_tolerance)
        return length if not distance.is_wrong and length.excess > distance.excess else distance


def replayed_steps(evidence: Evidence) -> Iterator[ReplayedStep]:
    for job in evidence.jobs:
        steps = job.steps[: evidence.manifest.replay_steps]
        records: list[dict[int, ReplayRecord]] = [{} for _ in steps]
        for rank, own in job.ranks.items():
            for record in own.all(ReplayRecord):
                if record.step <= len(steps):
                    records[record.step - 1][rank] = replace(record, parameters=list(map(replace, record.parameters)))
        for by_rank in records:
            _name_and_join_slices(by_rank, evidence.training.copies)
        for step, by_rank, edits in zip(steps, records, _keep_reduced_readings(records), strict=True):
            yield replace(_compare_step(evidence, job, step, by_rank), edits=edits)


def _name_and_join_slices(records: Mapping[int, ReplayRecord], copies: Copies) -> None:
    """Each piece of a split by hand gets its own name, and a rank with slices of a gradient gets all of it."""
    sliced: dict[str, dict[str, list[ReplayedParameter]]] = defaultdict(lambda: defaultdict(list))
    for rank, record in records.items():
        for parameter in record.parameters:
            if part := copies.parts.get((rank, parameter.name)):
                parameter.name = f"{part.whole} (piece {part.piece})" if part.piece else part.whole
            if parameter.slices is not None:
                sliced[parameter.name][parameter.slices].append(parameter)
    for by_slices in sliced.values():
        read = [[(unpack(p.readings[0].sketch), p.norm) for p in holders] for holders in by_slices.values()]
        for holders in by_slices.values():
            for copy, parameter in enumerate(holders):  # Under hybrid sharding each slice has several holders.
                parts = [own[copy % len(own)] for own in read]
                parameter.readings = [Reading(pack(np.sum([values for values, _ in parts], axis=0)), None)]
                parameter.norm = math.hypot(*(norm for _, norm in parts))


def _keep_reduced_readings(steps: Sequence[Mapping[int, ReplayRecord]]) -> list[list[tuple[str, str]]]:
    """Leaves each parameter one reading: its gradient as the reduction left it. Returns each step's later edits.

    A reduction has ended once the ranks hold the same values. In one by hand, scaling by a constant belongs to it.
    """
    found, active_steps = [], Counter[tuple[int, str]]()
    factors: dict[tuple[int, str, str], list[float]] = defaultdict(list)
    for index, records in enumerate(steps):
        held = [(rank, p) for rank, record in records.items() for p in record.parameters if p.readings]
        holders = Counter((p.name, sketch) for _, p in held for sketch in {reading.sketch for reading in p.readings})
        for rank, parameter in held:
            counts = [holders[parameter.name, reading.sketch] for reading in parameter.readings]
            parameter.readings = parameter.readings[counts.index(max(counts)) :]
            active_steps[rank, parameter.name] += bool(unpack(parameter.readings[0].sketch).any())
            for old, new in pairwise(parameter.readings):
                if new.line:
                    factor = _scaling(old, new, parameter) if max(counts) > 1 and not parameter.is_wrapped else None
                    found.append((index, rank, parameter, new.line, factor, max(counts)))
                    factors[rank, parameter.name, new.line] += [factor] if factor else []
            parameter.readings = parameter.readings[:1]
    history = {key: np.array(seen) for key, seen in factors.items()}
    edits: list[list[tuple[str, str]]] = [[] for _ in steps]
    for index, rank, parameter, line, factor, ranks in found:
        if factor:
            rounding, active = _rounding(parameter) * abs(factor), active_steps[rank, parameter.name]
            is_mean = abs(factor - 1 / ranks) <= rounding
            # A constant is the factor of most steps. Clipping gives another one each time.
            if is_mean or np.sum(abs(history[rank, parameter.name, line] - factor) <= rounding) > active / 2:
                parameter.readings = [Reading(pack(unpack(parameter.readings[0].sketch) * factor), None)]
                parameter.doubt = Reason("scaled_once", (line,)) if active == 1 and not is_mean else parameter.doubt
                continue
        edits[index].append((line, parameter.name))
    return edits


def _rounding(parameter: ReplayedParameter) -> float:
    return max(_EPSILONS[parameter.dtype], 1e-6)


def _scaling(old: Reading, new: Reading, parameter: ReplayedParameter) -> float | None:
    """The factor, if a write only scaled the gradient."""
    before, after = unpack(old.sketch), unpack(new.sketch)
    with np.errstate(all="ignore"):
        factor = float(after @ before / (before @ before))
        return factor if math.dist(after, factor * before) <= _rounding(parameter) * math.hypot(*after) else None


def _compare_step(
    evidence: Evidence, job: JobEvidence, step: TrainedStep, records: Mapping[int, ReplayRecord]
) -> ReplayedStep:
    lengths = {rank: len(steps) for rank, own in job.ranks.items() if (steps := own.all(StepRecord))}
    # A rank that only stopped because another did has the less telling reason.
    given_up = [(record.not_checked, record.error) for record in records.values() if record.not_checked]
    if reasons := [Reason(reason.code, (*reason.arguments, error)) for reason, error in given_up]:
        return ReplayedStep(step.number, min(reasons, key=lambda reason: reason.code == "peer_stopped"))
    if missing := sorted(lengths.keys() - records.keys()):
        return ReplayedStep(step.number, Reason("no_record", (rank_list(missing),)))
    is_copy = evidence.training.shapes.__contains__  # Where ranks hold different parameters, names include the rank.
    groups, left_out = _groups(records, step, is_copy)
    if not any(member.is_replayed for group in groups for member in group.members.values()):
        return ReplayedStep(step.number, Reason("no_call"))
    _set_tolerances(groups, records, evidence.manifest.tolerance.gradient)
    result = ReplayedStep(step.number, ranks=len(records))
    result.outside_functions = sorted({name for record in records.values() for name in record.outside_functions})
    result.is_exact = all(record.is_exact for record in records.values())
    result.has_stale_gradient = any(member.has_stale_gradient for group in groups for member in group.members.values())
    result.factor = 1.0 if result.has_stale_gradient else _best_factor(groups)
    for group in sorted(groups, key=lambda group: group.measure(result.factor).excess):
        result.gradients[group.name] = group.measure(result.factor)
    wrong = [group for group in groups if group.measure(result.factor).is_wrong]
    result.is_unreduced = any(len({real.tobytes() for real in group.real}) > 1 for group in wrong)
    has_only_copies = all(is_copy(group.name) for group in groups)
    result.clipping = max(_clipping(records, has_only_copies), key=lambda found: found[0].excess, default=None)
    result.buffers = _largest([record.buffers for record in records.values()], records)
    result.first_wrong = first_wrong_in_replay(*_layers(records), result.gradients)

    doubts = [doubt for record in records.values() for doubt in record.doubts]
    if job.outcome.finished and (len(set(lengths.values())) > 1 or len(lengths) < len(job.ranks)):
        doubts.append(Reason("uneven_steps"))
    clipped_wrongly = result.clipping is not None and result.clipping[0].is_wrong
    if wrong and not result.has_stale_gradient and not clipped_wrongly:
        doubts += _other_conventions(groups, wrong, records, has_only_copies)
    differs = wrong or clipped_wrongly or any(measured.is_wrong for measured in result.buffers.values())
    if differs and doubts and not result.has_stale_gradient:
        return ReplayedStep(step.number, doubts[0])
    typical = median(group.tolerance for group in groups)
    if not differs and evidence.manifest.tolerance.gradient is None and typical > _LARGEST_TOLERANCE:
        return ReplayedStep(step.number, Reason("rounding", (typical,)))
    if left_out and not differs:
        return ReplayedStep(step.number, Reason("left_out", (left_out[0], len(left_out))))
    untested = [reason for record in records.values() for reason in record.untested]
    untested = sorted(untested, key=lambda reason: reason.code != "wrong_backward")
    untested += _unseen_reductions([group for group in groups if is_copy(group.name)], step)
    return ReplayedStep(step.number, untested[0]) if untested and not differs else result


def _unseen_reductions(groups: Sequence[_Group], step: TrainedStep) -> list[Reason]:
    """Copies whose gradients were still local. Only the gradients that the optimizer leaves can show a reduction."""
    local = [name for name, count in Counter(group.name for group in groups).items() if count > 1]
    if any(record.gradients_after_update for record in step.tables.records.values()):
        local = sorted(unreduced_gradients(step.tables).intersection(local))
    return [Reason("reduced_in_optimizer", (name,)) for name in local[:1]]


def _groups(
    records: Mapping[int, ReplayRecord], step: TrainedStep, is_copy: Callable[[str], bool]
) -> tuple[list[_Group], list[str]]:
    by_name: dict[str, dict[int, ReplayedParameter]] = defaultdict(dict)
    for rank, record in records.items():
        for parameter in record.parameters:
            by_name[parameter.name][rank] = parameter
    drifting = {shard.name for shard, copies in step.replicas.items() if len({c.checksum for c in copies}) > 1}
    groups, left_out = [], []
    for name, members in by_name.items():
        by_gradient: dict[str, dict[int, ReplayedParameter]] = defaultdict(dict)
        for rank, member in members.items():
            if member.readings and member.optimizer is not None:
                by_gradient[member.readings[0].sketch][rank] = member
        # Copies whose gradients differ and whose weights then agree were reduced by the optimizer.
        is_one_group = is_copy(name) and (len(by_gradient) == 1 or name in drifting)
        for held in [members] if is_one_group and by_gradient else by_gradient.values():
            real = [unpack(gradient) for gradient, ranks in by_gradient.items() if ranks.keys() & held.keys()]
            with np.errstate(invalid="ignore"):
                expected = np.mean([unpack(member.twin) for member in held.values()], axis=0)
                noises = [unpack(member.noise).reshape(-1, len(expected)) for member in held.values() if member.noise]
                noise = np.sum(noises or [np.zeros((1, len(expected)))], axis=0) / len(held)
            is_seen = any(member.terms or member.is_replayed for member in held.values())
            if is_seen and np.isfinite(expected).all() and np.isfinite(noise).all():
                groups.append(_Group(name, held, real, expected, noise))
            elif np.any(real):
                left_out.append(name)
    return groups, left_out


def _set_tolerances(groups: Sequence[_Group], records: Mapping[int, ReplayRecord], given: float | None) -> None:
    floor = GRADIENT_FLOOR * math.hypot(*(math.hypot(*group.expected) for group in groups))
    for group in groups:
        group.scale = max(math.hypot(*group.expected), floor)
    typical_noise = median(group.noise / group.scale if group.scale else 0.0 for group in groups)
    lengthening = {id(group): max(map(group.along, group.noises)) for group in groups}
    typical_lengthening = median(lengthening.values())
    computing = max(_EPSILONS[record.compute_dtype] for record in records.values())
    adding = max(_EPSILONS[record.sum_dtype] for record in records.values())
    underflows = any("float16" in (record.compute_dtype, record.sum_dtype) for record in records.values())
    for group in groups:
        members = list(group.members.values())
        size, terms = members[0].size, sum(member.terms for member in members)
        # Errors do not average out over a few elements, and their noise may be small by chance.
        noise = max(group.noise * (1 + 16 / max(size, 1)), typical_noise * group.scale)
        magnitude = max(math.hypot(*(member.magnitude for member in members)) / len(members), group.scale)
        rounding = _ROUNDING_MARGIN * math.sqrt(computing**2 + terms * adding**2) * magnitude * (1 + 2 / max(size, 1))
        rounding += _FLOAT16_SMALLEST * math.sqrt(size * terms) * underflows
        rounding = max(rounding, _SMALLEST_TOLERANCE * magnitude)
        if given is not None or not group.scale:
            group.tolerance = given or 0.0
            continue
        group.tolerance = (NOISE_MARGIN * noise + rounding) / group.scale
        if size >= _MANY_ELEMENTS:
            # Rounding points in every direction, so little of it changes a large gradient's length.
            spread = _LENGTH_SHARE * noise / group.scale
            group.length_tolerance = rounding / group.scale + max(spread, lengthening[id(group)], typical_lengthening)


def _best_factor(groups: Sequence[_Group]) -> float:
    """1, unless another positive factor explains more of the gradients."""
    ratios = [
        ratio
        for group in groups
        if math.hypot(*group.expected) >= group.scale > 0
        and math.isfinite(ratio := float(group.real[0] @ group.expected / (group.expected @ group.expected)))
    ]
    factors = [1.0, *([median(ratios)] if ratios and median(ratios) > 0 else [])]
    return min(factors, key=lambda factor: sum(group.measure(factor).is_wrong for group in groups))


def _explains(groups: Sequence[_Group]) -> bool:
    factor = _best_factor(groups)
    return not any(group.measure(factor).is_wrong for group in groups)


def _other_conventions(
    groups: Sequence[_Group], wrong: Sequence[_Group], records: Mapping[int, ReplayRecord], has_only_copies: bool
) -> Iterator[Reason]:
    """Ways in which a sound script may combine its gradients, and which a fault could mimic."""
    doubted = [next((m.doubt for m in group.members.values() if m.doubt), None) for group in wrong]
    if doubted[0] and all(doubted):
        yield Reason(doubted[0].code, (wrong[0].name, *doubted[0].arguments))
    by_optimizer = defaultdict(list)
    for group in groups:
        by_optimizer[max(member.optimizer or 0 for member in group.members.values())].append(group)
    if len(by_optimizer) > 1 and all(len(own) > 1 and _explains(own) for own in by_optimizer.values()):
        yield Reason("factor_by_optimizer")
    counts = [count for count in range(1, len(records) + 1) if len(records) % count == 0]
    factors = [factor for count in counts for factor in (count, 1 / count)]
    if not has_only_copies and all(any(not group.measure(f).is_wrong for f in factors) for group in groups):
        yield Reason("summed_and_averaged")
    if weights := _rank_weights(groups):
        yield Reason("rank_weights", (", ".join(f"{weight:.3g}" for weight in weights),))


def _rank_weights(groups: Sequence[_Group]) -> list[float]:
    """Positive weights, one for each rank, that explain every gradient. A script may weight ranks by their tokens."""
    if len({tuple(group.members) for group in groups}) > 1 or not all(g.scale and len(g.real) == 1 for g in groups):
        return []
    twins = [np.stack([unpack(member.twin) for member in g.members.values()], 1) / g.scale for g in groups]
    real = [group.real[0] / group.scale for group in groups]
    if not np.isfinite(real).all():
        return []
    weights = np.linalg.lstsq(np.concatenate(twins), np.concatenate(real), rcond=None)[0]
    if not weights.min() > 0.02 * weights.max() > 0:
        return []
    for group, twin, actual in zip(groups, twins, real, strict=True):
        unexplained = (actual - twin @ weights) * group.scale / weights.sum()
        if replace(group, real=[group.expected + unexplained]).measure().is_wrong:
            return []
    return weights.tolist()


def _clipping(records: Mapping[int, ReplayRecord], has_only_copies: bool) -> Iterator[tuple[Measured, list[str]]]:
    """Each call must use the norm of all the gradients that it clips on any rank, or of all gradients."""
    parameters = [parameter for record in records.values() for parameter in record.parameters]

    def total(held: Sequence[ReplayedParameter]) -> float:
        distinct = {(p.name, None if has_only_copies else p.norm): p.norm for p in held}
        return math.hypot(*distinct.values())

    clipped = [parameter for parameter in parameters if parameter.clip is not None]
    overall = [total(clipped), total(parameters)]
    copies_differ = has_only_copies and len({(p.name, p.norm) for p in clipped}) > len({p.name for p in clipped})
    unreduced = ["the ranks' gradients differed, so they were not yet reduced"] * copies_differ
    norm_error = math.hypot(*(clip.norm_error for record in records.values() for clip in record.clips))
    rounding = max(_SMALLEST_TOLERANCE, 2 * max(_EPSILONS[record.sum_dtype] for record in records.values()))
    for rank, record in records.items():
        for position, clip in enumerate(record.clips):
            if clip.max_norm is None or clip.factor is None or not math.isfinite(clip.factor):
                continue
            own = total([p for p in record.parameters if p.clip == position])
            norms = [
                total([p for p in parameters if p.clip == position]),
                *overall,
                *([] if has_only_copies else [own]),
            ]
            factors = [min(1.0, clip.max_norm / (norm + 1e-6)) for norm in norms]
            error = min(abs(clip.factor - factor) / factor if factor else math.inf for factor in factors)
            detail = (
                f"rank {rank} multiplied its gradients by {clip.factor:.4g}, but the global norm {norms[0]:.4g} "
                f"and max_norm {clip.max_norm:g} give {factors[0]:.4g}"
            )
            yield Measured(error, rounding + 2 * norm_error / (norms[0] or 1)), [detail, *unreduced]


def _largest(found: Sequence[Mapping[str, Deviation]], records: Mapping[int, ReplayRecord]) -> dict[str, Measured]:
    """Over the ranks."""
    rounding = max(_SMALLEST_TOLERANCE, *(_EPSILONS[record.compute_dtype] for record in records.values()))
    by_key = defaultdict(list)
    for deviations in found:
        for key, deviation in deviations.items():
            by_key[key].append(deviation)
    return {
        key: Measured(
            max(math.inf if math.isnan(deviation.error) else deviation.error for deviation in deviations),
            NOISE_MARGIN * max(deviation.noise for deviation in deviations) + rounding,
        )
        for key, deviations in by_key.items()
    }


def _layers(records: Mapping[int, ReplayRecord]) -> tuple[list[Layer], list[Layer]]:
    """In the order of the forward pass, and in that of the backward pass."""
    by_name = defaultdict(list)
    began: dict[str, tuple[int, int]] = {}
    for rank, record in records.items():
        for layer in record.layers:
            by_name[layer.name].append(layer)
            began.setdefault(layer.name, (rank, layer.began))
    forward = [
        Layer(name, seen[0].caller, _largest([layer.deviations for layer in seen], records))
        for name, seen in by_name.items()
    ]
    forward.sort(key=lambda layer: not layer.name)  # Each stage of a pipeline has a root, and all have one name.
    return forward, sorted(forward, key=lambda layer: began[layer.name], reverse=True)
