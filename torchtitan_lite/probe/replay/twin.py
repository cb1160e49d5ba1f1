"""Repeats one recorded call on a plain twin: whole tensors, eager, with no hooks, wrappers or recomputation."""

import contextlib
import io
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchtitan_lite.compat import twins
from torchtitan_lite.compat.autograd import leaf_of
from torchtitan_lite.compat.tensors import is_dtensor, is_sharding
from torchtitan_lite.core.fingerprints import Floats
from torchtitan_lite.core.records import Deviation, Reason, ReplayedLayer
from torchtitan_lite.probe.hardware import allowed_tf32, free_gpu_bytes, is_real_gpu
from torchtitan_lite.probe.replay.calls import Call, buffers_of
from torchtitan_lite.probe.replay.copies import Copier, script_hooks
from torchtitan_lite.probe.replay.functions import FunctionTests
from torchtitan_lite.probe.replay.groups import TwinGroups, full_tensor, full_tensors
from torchtitan_lite.probe.replay.hooks import only_reads
from torchtitan_lite.probe.replay.traces import Layer, TensorKey, Trace, edges_below
from torchtitan_lite.probe.replay.values import NotReplayable, coarsest, norm, sketch, tensors_in
from torchtitan_lite.probe.tensors import hash_of, shard_of

# Both signs, so that an activation which rounding can flip is flipped in one of the passes.
PERTURBATIONS = (1, -1)
_CUDNN_NODES = {"ConvolutionBackward0": "conv", "CudnnRnnBackward0": "rnn"}
_COUNT_OF_HEADS = re.compile(r"heads?(_per_\w+)?$")


@dataclass
class TwinPass:
    trace: Trace
    gradients: dict[int, Floats] = field(default_factory=dict)
    """Sketches, by the id of the real parameter."""
    norms: dict[int, float] = field(default_factory=dict)
    buffers: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Before and after: those that the forward pass changed and the backward pass did not."""
    changed_weights: bool = False

    def summarize(self, key: int, gradient: Tensor | None) -> Tensor | None:
        """A leaf's hook. It returns zeros without storage, so that the twin's gradients are freed one by one."""
        if gradient is None:
            return None
        self.gradients[key], self.norms[key] = sketch(gradient), norm(gradient)
        return None if gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)


@dataclass
class ReplayedBuffer:
    deviation: Deviation
    if_put_back: Deviation
    """Without what the backward pass changed."""
    is_put_back: Callable[[], bool]


@dataclass
class ReplayedCall:
    plain: TwinPass
    perturbed: list[TwinPass]
    """Empty if the twin's activations and their gradients equal the real ones bit for bit."""
    precision: torch.dtype
    layers: list[ReplayedLayer]
    buffers: dict[str, ReplayedBuffer]
    doubt: Reason | None
    """Why a difference may not be a fault."""


class TwinForm(NamedTuple):
    """How the plain twin of a tensor-parallel model is made."""

    input_dim: int | None = None
    """The dimension along which the real model's inputs are split."""
    unparallelize: bool = False
    """For a model that is parallelized in each module's `forward`, and not by hooks."""
    keeps_local: bool = False
    """For a model whose own code exchanges what its local experts need. The twin then has only this rank's too."""


class Twin:
    def __init__(self, groups: TwinGroups) -> None:
        self.trace: Trace | None = None
        """While the twin's forward pass runs."""
        self.module_ids: set[int] = set()
        self.groups = groups
        self.gathered: dict[int, tuple[Tensor, int, Tensor]] = {}
        """Until the next update: each sharded parameter, its hash and its full value."""
        self.forms: dict[int, TwinForm] = {}
        """By module id, under tensor parallel."""
        self.functions = FunctionTests(groups)

    def weights(self, held: dict[int, twins.ShardedParameter]) -> dict[int, Tensor]:
        """Whole, and in the dtype that the real model computes with. Only sharded ones are copies."""
        sharded = [key for key, entry in held.items() if is_dtensor(entry.parameter)]
        if any(self.gathered[key][1] != hash_of(held[key].parameter) for key in self.gathered.keys() & sharded):
            raise NotReplayable("shards_changed")
        missing = [held[key] for key in sharded if key not in self.gathered]
        for position, values in full_tensors([entry.parameter for entry in missing]):
            parameter: Any = missing[position].parameter
            values = values.to(parameter.device_mesh.device_type, missing[position].compute_dtype, copy=True)
            self.gathered[id(parameter)] = parameter, hash_of(parameter), values
        return {key: self.gathered[key][2] if key in self.gathered else e.parameter.detach() for key, e in held.items()}


def check_memory(needed: int, device: torch.device) -> None:
    """Leaves half of what is free to the job."""
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    free = free_gpu_bytes(device) if device.type == "cuda" else psutil.virtual_memory().available / ranks_here
    if needed > free / 2:
        raise NotReplayable("memory", needed / 1e9, free / 1e9)


class CallReplay:
    """Create it before the real backward pass, since an optimizer may update the weights inside that."""

    def __init__(self, twin: Twin, call: Call, fsdp: dict[int, twins.ShardedParameter]) -> None:
        call.require_same_weights({})
        self.call, self._twin = call, twin
        held = {key: twins.describe_parameter(parameter, fsdp) for key, parameter in call.parameters.items()}
        weight_bytes = sum(p.numel() * p.element_size() for p in call.parameters.values())
        check_memory(3 * weight_bytes + 4 * call.trace.activation_bytes, next(iter(call.parameters.values())).device)
        self._weights = twin.weights(held)
        self._meshes = list({entry.split_over for entry in held.values() if entry.split_over is not None})
        self._mesh: Any = _one_axis(self._meshes, list(held.values()))
        self.reduce_dtypes = {
            dtype
            for entry in held.values()
            for dtype in (entry.reduce_dtype, entry.parameter.dtype)
            if dtype is not None and entry.parameter.requires_grad
        }
        self._buffers_before = {name: buffer.clone() for name, buffer in buffers_of(call.trace).items()}
        self._precision = coarsest({*call.trace.dtypes, *call.ambient.autocast.values()})
        self._form = TwinForm()
        self._twin_groups: set[tuple[int, ...]] = set()
        self._kept: dict[int, Tensor] = {}
        self._operator_kinds = {"matmul"}
        """Those that the model uses, of the kinds that may compute in TF32."""

    def keep_weights(self, keys: set[int]) -> None:
        """An optimizer is about to update these inside the backward pass."""
        for key in keys & self._weights.keys() - self._kept.keys():
            self._kept[key] = self.call.parameters[key].detach().clone()
            if not is_dtensor(self._kept[key]):
                self._weights[key] = self._kept[key]

    def run(self, entering: dict[TensorKey, Tensor], is_compiled: bool) -> ReplayedCall:
        self.call.require_same_weights(self._kept)
        if self._mesh is not None:
            if id(self.call.module) not in self._twin.forms:
                self._twin.forms[id(self.call.module)] = self._find_form()
            self._form = self._twin.forms[id(self.call.module)]
        plain = self._pass(entering)
        self._precision = coarsest({self._precision, *plain.trace.dtypes, *(w.dtype for w in self._weights.values())})
        repeats = not any(is_real_gpu(weight.device) for weight in self._weights.values())
        is_exact = repeats and not is_compiled and not self._meshes and _are_equal(self.call.trace, plain.trace)
        # Where the model communicates, every rank must make the same passes.
        signs = () if is_exact and not self._twin_groups else PERTURBATIONS
        perturbed = [self._pass(entering, sign) for sign in signs]
        if signs and _differ(
            plain, self._pass(entering), torch.finfo(torch.float32 if repeats else self._precision).eps
        ):
            raise NotReplayable("twins_differ")
        perturbed = [] if is_exact else perturbed
        layers = _compare_layers(self.call.trace, plain.trace, [other.trace for other in perturbed])
        doubt = None if is_exact else self._doubt(plain, is_compiled, layers)
        return ReplayedCall(plain, perturbed, self._precision, layers, self._compare_buffers(plain, perturbed), doubt)

    def _doubt(self, plain: TwinPass, is_compiled: bool, layers: list[ReplayedLayer]) -> Reason | None:
        call = self.call
        hooks = [*call.script_hooks, *script_hooks(h for table in call.trace.hook_tables for h in table.values())]
        output = layers[-1].deviations.get("output")
        same_output = output is not None and output.error <= 4 * output.noise
        if hooks := [str(hook) for hook in hooks if not (same_output and only_reads(hook))]:
            return Reason("module_hook", (hooks[0],))
        if name := call.ambient.moved_attribute():
            return Reason("moved_attribute", (name,))
        if plain.changed_weights:
            return Reason("forward_changes_weights")
        if self._form.keeps_local and self._has_same_inputs(self._mesh):
            return Reason("depends_on_split")  # A part's gradient may then be a sum over the ranks, or their mean.
        if same_output:
            return None
        if "rnn" in self._operator_kinds and any(isinstance(m, nn.RNNBase) and m.dropout for m in call.trace.names):
            return Reason("cudnn_draws")
        if call.is_random and (is_compiled or self._meshes):
            return Reason("compiled_draws" if is_compiled else "tensor_parallel_draws")
        if self._meshes and (self._mesh is None or tuple(self._mesh.mesh.tolist()) in self._twin_groups):
            return Reason("depends_on_split")
        counts = (
            n for m in call.trace.names for n, v in vars(m).items() if type(v) is int and _COUNT_OF_HEADS.search(n)
        )
        if self._meshes and (name := next(counts, None)):
            return Reason("local_heads", (name,))
        return None

    def _pass(self, entering: dict[TensorKey, Tensor], sign: int = 0) -> TwinPass:
        generator = torch.Generator().manual_seed(0)
        leaves = {key: self._perturbed(weight, sign, generator) for key, weight in self._weights.items()}
        before = list(map(hash_of, leaves.values()))
        with self._forward(leaves) as (trace, buffers_before):
            result = TwinPass(trace, changed_weights=before != list(map(hash_of, leaves.values())))
            buffers = {name: buffer.clone() for name, buffer in buffers_of(trace).items()}
            if missing := entering.keys() - trace.tensors.keys():
                raise NotReplayable("missing_tensor", str(min(missing, key=str)))
            starts = [trace.tensors[place][0] for place in entering]
            given = [self._widen(gradient, trace.tensors[place][1]) for place, gradient in entering.items()]
            given = [self._perturbed(gradient, sign, generator) for gradient in given]
            edges = list(edges_below(starts))
            self._operator_kinds.update(filter(None, (_CUDNN_NODES.get(type(edge.source).__name__) for edge in edges)))
            reached = {id(leaf): leaf for edge in edges if (leaf := leaf_of(edge.target)) is not None}
            if not reached.keys().isdisjoint(self._weights):
                raise NotReplayable("global_parameter")
            trace.watch_input_gradients(edges)
            # Gradients are asked for the twin's own leaves only, so that no tensor of the script's gets one.
            ours = [leaf for leaf in reached.values() if id(leaf) in trace.own_leaves]
            for key, leaf in leaves.items():
                if id(leaf) in reached:
                    leaf.register_hook(partial(result.summarize, key))
            if ours:
                torch.autograd.grad(starts, ours, given, allow_unused=True)
        trace.tensors.clear()
        if trace.error is not None:
            raise trace.error
        for name, buffer in buffers_of(trace).items():
            if name in buffers_before and _same(buffer, buffers[name]) and not _same(buffer, buffers_before[name]):
                result.buffers[name] = buffers_before[name], buffer
        trace.names.clear()  # Lets go of the twin's weights.
        return result

    @contextlib.contextmanager
    def _forward(self, leaves: dict[int, Tensor]) -> Iterator[tuple[Trace, dict[str, Tensor]]]:
        """The block runs with the random state and the globals that the forward pass left."""
        own_leaves: dict[int, Tensor] = {}
        inputs_copied = False

        def parameter(real: Tensor) -> Tensor:
            if id(real) not in leaves:
                return real
            leaf = leaves[id(real)] = nn.Parameter(leaves[id(real)], real.requires_grad)
            own_leaves[id(leaf)] = leaf
            like = self.call.local_uses.get(id(real))
            return leaf if like is None else self._for_local_use(leaf, like)

        def tensor(held: Tensor) -> Tensor:
            value = (
                full_tensor(held) if is_dtensor(held) else held.detach() if inputs_copied else self._full_input(held)
            )
            leaf = value.requires_grad_(held.requires_grad)
            own_leaves[id(leaf)] = leaf
            return leaf.clone()  # The model may change it in place.

        twin, ambient, (module, inputs) = self._twin, self.call.ambient, self.call.snapshot
        with torch.enable_grad(), twins.plain_execution(), ambient.restored():
            copier = Copier(parameter, tensor, unparallelize=self._form.unparallelize)
            args, kwargs = copier.copy(inputs)
            inputs_copied = True
            model = copier.copy(module)
            trace = Trace(model, self.call.trace, self._cut if self._meshes else None)
            trace.own_leaves = own_leaves
            buffers = {name: buffer.clone() for name, buffer in buffers_of(trace).items()}
            twin.trace, twin.module_ids = trace, copier.module_ids
            twin.groups.used.clear()
            try:
                with ambient.autocasting(), contextlib.redirect_stdout(io.StringIO()), twin.functions.watching():
                    model(*args, **kwargs)
            finally:
                twin.trace = None
            self._twin_groups |= twin.groups.used
            yield trace, buffers
            trace.own_leaves = {}

    def _perturbed(self, tensor: Tensor, sign: int, generator: torch.Generator) -> Tensor:
        """A copy. With a sign, each element moves up or down in the last bits of the precision that the model uses."""
        if not sign or not tensor.is_floating_point() or tensor.layout != torch.strided:
            return tensor.clone()
        precision = self._precision
        if precision == torch.float32 and self._operator_kinds.intersection(allowed_tf32(tensor.device)):
            precision = torch.float16  # It has TF32's mantissa.
        size = torch.finfo(precision).eps * (8 if precision == torch.float32 else 0.5)
        direction = torch.randint(-1, 2, tensor.shape, generator=generator, device="cpu", dtype=torch.int8)
        moved = (tensor * (1 + sign * size * direction.to(tensor.device, torch.float32))).to(tensor.dtype)
        return torch.where(moved.isfinite(), moved, tensor)

    # Under tensor parallel a rank may hold only part of an input or an output, as a plain tensor.

    def _for_local_use(self, leaf: Tensor, like: Any) -> Tensor:
        """A parameter on which the model calls `to_local()`."""
        from torch.distributed.tensor import DTensor

        if not self._form.keeps_local:
            vars(leaf)["to_local"] = lambda **_: leaf
            return leaf
        local = leaf
        for dim, held in enumerate(shard_of(like).indices):
            local = local.index_select(dim, torch.as_tensor(held, dtype=torch.int64, device=leaf.device))
        return DTensor.from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())

    def _has_same_inputs(self, mesh: Any) -> bool:
        own = float(hash(tuple(map(hash_of, tensors_in(self.call.snapshot[1])))) % 2**40)
        extremes = torch.tensor([own, -own], dtype=torch.float64, device="cpu")
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group=mesh.get_group())
        return bool(extremes[0] == -extremes[1])

    def _find_form(self) -> TwinForm:
        """Tries the inputs as they are, and joined along each dimension. The best match of the outputs wins."""
        ways = (True, False) if any("forward" in vars(module) for module in self.call.trace.names) else (False,)
        options = [TwinForm(dim, unparallelize) for dim in (None, 1, 0, 2) for unparallelize in ways]
        options[len(ways) : len(ways)] = [TwinForm(keeps_local=True)] * bool(self.call.local_uses)
        errors, reasons = [], []
        for self._form in options:
            try:
                with self._forward({key: weight.clone() for key, weight in self._weights.items()}) as (trace, _):
                    output = _compare_layers(self.call.trace, trace, [])[-1].deviations.get("output")
                errors.append(1e9 if output is None else output.error)
            except (RuntimeError, ValueError, IndexError, AssertionError, AttributeError, TypeError) as error:
                errors.append(math.inf)
                reasons.append(error)
            worst = torch.tensor(errors[-1:], dtype=torch.float64)
            dist.all_reduce(worst, dist.ReduceOp.MAX, group=self._mesh.get_group())
            errors[-1] = float(worst)
            if errors[-1] <= min(0.02, 100 * torch.finfo(self._precision).eps):
                break
        if min(errors) == math.inf and reasons:
            raise reasons[0]
        return options[errors.index(min(errors))]

    def _full_input(self, part: Tensor) -> Tensor:
        if (dim := self._form.input_dim) is None or part.ndim <= dim:
            return part.detach()
        return torch.cat(self._from_each_rank(part), dim)

    def _from_each_rank(self, part: Tensor) -> list[Tensor]:
        """Or only one, if all are the same."""
        parts = [torch.empty_like(part, memory_format=torch.contiguous_format) for _ in range(self._mesh.size())]
        dist.all_gather(parts, part.detach().contiguous(), group=self._mesh.get_group())
        return parts[:1] if all(_same(other, parts[0]) for other in parts) else parts

    def _widen(self, gradient: Tensor, like: Tensor) -> Tensor:
        if is_dtensor(gradient):
            gradient = full_tensor(gradient)
        elif self._form.unparallelize and gradient.shape == like.shape:
            terms = self._from_each_rank(gradient)  # Those of an output that every rank has are equal, or add up.
            gradient = torch.stack(terms).sum(0)
        if gradient.shape != like.shape and self._mesh is not None:
            from torch.distributed.tensor import DTensor, Shard

            if (dim := _split_dim(like, tuple(gradient.shape))) is not None:
                stride = torch.empty(like.shape, device="meta").stride()
                split = DTensor.from_local(gradient, self._mesh, [Shard(dim)], shape=like.shape, stride=stride)
                gradient = full_tensor(split)
        if gradient.shape != like.shape:
            raise NotReplayable("other_shape", str(list(like.shape)), str(list(gradient.shape)))
        return gradient

    def _cut(self, values: Tensor, shape: tuple[int, ...]) -> Tensor | None:
        if values.shape != shape and self._mesh is not None and (dim := _split_dim(values, shape)) is not None:
            parts = values.chunk(self._mesh.size(), dim)
            values = parts[min(self._mesh.get_local_rank(), len(parts) - 1)]
        return values if values.shape == shape else None

    def _compare_buffers(self, plain: TwinPass, perturbed: list[TwinPass]) -> dict[str, ReplayedBuffer]:
        """The script may change a buffer between the two passes, so only the passes' own changes count."""
        compared, now = {}, buffers_of(self.call.trace)
        for name, (start, expected) in plain.buffers.items():
            found = [self.call.buffers.get(name), now.get(name), self._buffers_before.get(name)]
            real = [tensor.double() for tensor in found if tensor is not None and tensor.shape == expected.shape]
            if len(real) == len(found) and expected.isfinite().all() and (scale := norm(expected.double())):
                others = [other.buffers[name][1].double() for other in perturbed if name in other.buffers]
                noise = max((norm(other - expected) for other in others), default=0.0) / scale
                compared[name] = ReplayedBuffer(
                    Deviation(norm(real[0] + (real[1] - real[2]) - expected) / scale, noise),
                    Deviation(norm(real[0] - expected) / scale, noise),
                    partial(_is_one_of, self.call.trace, name, [start, self._buffers_before[name]]),
                )
        return compared


def _one_axis(meshes: list[Any], parameters: list[twins.ShardedParameter]) -> Any:
    """The mesh of tensor parallel, or None. torchtitan puts every parameter on a mesh with all axes of the job."""
    if len(meshes) == 1 and meshes[0].ndim == 1:
        return meshes[0]
    axes = {
        entry.split_over.mesh_dim_names[axis]: entry.split_over
        for entry in parameters
        for axis, placement in enumerate(entry.placements)
        if is_sharding(placement) and entry.split_over.mesh_dim_names and entry.split_over.size(axis) > 1
    }
    return next(mesh[name] for name, mesh in axes.items()) if len(axes) == 1 else None


def _is_one_of(trace: Trace, name: str, values: list[Tensor]) -> bool:
    return (buffer := buffers_of(trace).get(name)) is not None and any(_same(buffer, value) for value in values)


def _differ(first: TwinPass, second: TwinPass, rounding: float) -> bool:
    """Two twins that start alike differ only if the model reads state that they do not get back."""
    gaps = [math.hypot(*(gradient - second.gradients.get(key, 0.0))) for key, gradient in first.gradients.items()]
    return math.hypot(*gaps) > 8 * rounding * math.hypot(*first.norms.values())


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.equal(first, second)


def _split_dim(values: Tensor, shape: tuple[int, ...]) -> int | None:
    if values.ndim != len(shape):
        return None
    dims = [dim for dim, size in enumerate(shape) if size != values.size(dim)]
    return dims[0] if len(dims) == 1 else None


def _sample_pairs(real: Trace, twin: Trace, layer: Layer) -> Iterator[tuple[str, Floats, Floats]]:
    """Calls inside compiled code are not seen, and calls are paired by their order."""
    if real.counts[layer.name] == twin.counts[layer.name]:
        for quantity, sample in real.layers[layer.name, layer.occurrence].samples.items():
            if quantity in layer.samples and layer.samples[quantity].shape == sample.shape:
                yield quantity, sample.sketch, layer.samples[quantity].sketch


def _are_equal(real: Trace, twin: Trace) -> bool:
    # An input's gradient is a sum, which FSDP makes in another order than the sketches.
    pairs = [
        pair for layer in twin.finished for pair in _sample_pairs(real, twin, layer) if pair[0] != "input_gradient"
    ]
    is_complete = real.counts == twin.counts and any(quantity == "output" for quantity, _, _ in pairs)
    return is_complete and all(np.array_equal(ours, theirs, equal_nan=True) for _, ours, theirs in pairs)


def _compare_layers(real: Trace, twin: Trace, perturbed: list[Trace]) -> list[ReplayedLayer]:
    layers, began = [], {layer: position for position, layer in enumerate(twin.layers.values())}
    for layer in twin.finished:
        others = [other for trace in perturbed if (other := trace.layers.get((layer.name, layer.occurrence)))]
        deviations = {}
        for quantity, ours, theirs in _sample_pairs(real, twin, layer):
            if np.isfinite(theirs).all() and (scale := max(math.hypot(*theirs), math.hypot(*np.nan_to_num(ours)))):
                moved = [other.samples[quantity].sketch for other in others if quantity in other.samples]
                noise = max((math.dist(other, theirs) for other in moved), default=0.0)
                deviations[quantity] = Deviation(math.dist(ours, theirs) / scale, noise / scale)
        layers.append(ReplayedLayer(layer.name, layer.caller, began[layer], deviations))
    return layers
