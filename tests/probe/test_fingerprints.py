from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan_lite.compare.differences import distance
from torchtitan_lite.core.fingerprints import TILE, projection_vectors
from torchtitan_lite.probe.control.precision import Float64Mode
from torchtitan_lite.probe.tensors import Shard, fingerprints, fingerprints_and_hashes, flat_shard, hash_of, shard_of


def fingerprint(tensor, indices=None):
    indices = indices or [np.arange(size) for size in tensor.shape]
    held = tensor[np.ix_(*indices)] if indices else tensor
    return fingerprints([held], [Shard(tuple(tensor.shape), indices, 1)])[0]


def random_tensor(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.data())
def test_the_shards_of_any_split_add_up_to_the_whole(shape, data):
    tensor = random_tensor(*shape)
    dimension = data.draw(st.integers(0, len(shape) - 1))
    owners = np.array(data.draw(st.lists(st.integers(0, 2), min_size=shape[dimension], max_size=shape[dimension])))
    parts = []
    for owner in range(3):
        indices = [np.arange(size) for size in shape]
        indices[dimension] = np.flatnonzero(owners == owner)
        parts.append(fingerprint(tensor, indices))
    joined = np.r_[np.linalg.norm([part[0] for part in parts]), sum(parts)[1:]]
    assert joined == pytest.approx(fingerprint(tensor), abs=1e-9)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 9), max_size=3) | st.sampled_from([[140_000], [2, 70_000], [70_000, 2]]), st.data())
def test_flat_slices_add_up_to_the_whole(shape, data):
    tensor = random_tensor(*shape)
    cuts = sorted(data.draw(st.lists(st.integers(0, tensor.numel()), max_size=3)))
    slices = list(pairwise([0, *cuts, tensor.numel()]))
    shards = [flat_shard(tuple(shape), range(*part), len(slices)) for part in slices]
    parts = fingerprints([tensor.flatten()[slice(*part)] for part in slices], shards)
    joined = np.r_[np.linalg.norm(parts[:, 0]), parts.sum(0)[1:]]
    assert distance(joined, fingerprint(tensor)) < 1e-5 * joined[0]


@pytest.mark.parametrize("shape", [(2 * TILE,), (1, 2 * TILE)])
def test_it_sees_two_tiles_change_places(shape):
    tensor = random_tensor(*shape)
    assert distance(fingerprint(tensor.roll(TILE, -1)), fingerprint(tensor)) > 0.3 * tensor.norm()


@pytest.mark.parametrize("change", [torch.neg, torch.t, lambda t: t.flip(0), lambda t: t.roll(1, 1)])
def test_it_sees_what_a_norm_cannot(change):
    tensor = random_tensor(32, 32)
    before, after = fingerprint(tensor), fingerprint(change(tensor))
    assert after[0] == pytest.approx(before[0])
    assert distance(after, before) > 0.3 * before[0]


def test_the_distance_estimates_the_norm_of_the_difference():
    generator = torch.Generator().manual_seed(1)
    tensor = random_tensor(16, 24)
    changes = [1e-3 * torch.randn(16, 24, generator=generator) for _ in range(500)]
    ratios = [distance(fingerprint(tensor + change), fingerprint(tensor)) / float(change.norm()) for change in changes]
    assert 0.8 < np.median(ratios) < 1.1 and 0.1 < min(ratios) < max(ratios) < 3


def test_stored_fingerprints_keep_their_meaning():
    """Records hold fingerprints, so other hashed vectors need a new version of the records."""
    assert fingerprint(torch.arange(6.0).view(2, 3)) == pytest.approx(
        [7.4161985, 2.5164082, 2.9983484, 1.8190955, -1.6173232]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2500, 1000), (150_000,), (3, 150_000)])
def test_a_large_tensor_is_read_in_parts_with_the_same_result(dtype, shape):
    tensor = random_tensor(*shape).to(dtype)
    shard = shard_of(tensor)
    rows, columns = projection_vectors(shape, [np.arange(size) for size in shape])
    whole = np.r_[tensor.double().norm(), ((tensor.double().numpy().reshape(len(rows), -1) @ columns) * rows).sum(0)]
    [found], [found_hash] = fingerprints_and_hashes([tensor], [shard])
    assert distance(found, whole) < 1e-6 * whole[0]
    assert found_hash == hash_of(tensor)


def with_two_swapped(tensor):
    flat = tensor.flatten().clone()
    flat[[1, -3]] = flat[[-3, 1]]
    return flat.view_as(tensor)


def with_one_bit_flipped(tensor):
    changed = tensor.clone()
    changed.view(torch.uint8).view(-1)[tensor.nbytes // 2] ^= 1
    return changed


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [4, 256, 1100])
def test_the_hash_sees_values_change_sign_or_place(dtype, size):
    tensor = random_tensor(size, size).to(dtype)
    one_row_negated = torch.cat([-tensor[:1], tensor[1:]])
    changed = [-tensor, tensor.T, tensor.flip(0), tensor.roll(2, 1), one_row_negated]
    changed += [with_two_swapped(tensor), with_one_bit_flipped(tensor)]
    assert len({hash_of(one) for one in (tensor, *changed)}) == 1 + len(changed)


@pytest.mark.parametrize("size", [1, 5, 100_003])
def test_the_hash_depends_only_on_the_values(size):
    flat = random_tensor(size + 1)
    unaligned, other = flat[1:], random_tensor(size) + 1
    _, stacked = fingerprints_and_hashes([other, unaligned], [shard_of(other)] * 2)
    assert hash_of(unaligned) == hash_of(unaligned.clone()) == stacked[1] != stacked[0]
    assert hash_of(torch.zeros(size)) == 0
    flat.untyped_storage().resize_(0)  # As FSDP does, which fails once numpy has seen the storage.


@pytest.mark.parametrize("shape", [(7, 5), (700, 300)])
def test_float64_fingerprints_of_shards_add_up_to_twelve_digits(shape):
    tensor = random_tensor(*shape).double() / 3
    with Float64Mode():
        parts = [fingerprint(tensor, [np.arange(first, shape[0], 2), np.arange(shape[1])]) for first in range(2)]
        full = fingerprint(tensor)
    assert distance(np.r_[np.linalg.norm([part[0] for part in parts]), sum(parts)[1:]], full) < 1e-13 * full[0]


def test_no_function_mode_sees_the_arithmetic():
    class Refusing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            raise AssertionError(func)

    tensor = random_tensor(300, 300)
    shard = shard_of(tensor)
    with Refusing():
        [row], [found] = fingerprints_and_hashes([tensor], [shard])
    assert found == hash_of(tensor) and row[0] == pytest.approx(float(tensor.norm()), rel=1e-5)
