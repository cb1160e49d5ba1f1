from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan_lite.compare.differences import distance
from torchtitan_lite.core.fingerprints import TILE, projection_vectors
from torchtitan_lite.probe.fingerprints import Fingerprinter, Shard


def fingerprint(tensor, indices=None):
    indices = indices or [np.arange(size) for size in tensor.shape]
    held = tensor[np.ix_(*indices)] if indices else tensor
    return Fingerprinter().fingerprints([held], [Shard(tuple(tensor.shape), indices, 1)])[0]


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
    tensor, fingerprinter = random_tensor(*shape), Fingerprinter()
    cuts = sorted(data.draw(st.lists(st.integers(0, tensor.numel()), max_size=3)))
    slices = list(pairwise([0, *cuts, tensor.numel()]))
    shards = [fingerprinter.flat_shard(tuple(shape), range(*part), len(slices)) for part in slices]
    parts = fingerprinter.fingerprints([tensor.flatten()[slice(*part)] for part in slices], shards)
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
    shard = Fingerprinter().shard_of(tensor)
    rows, columns = projection_vectors(shape, [np.arange(size) for size in shape])
    whole = np.r_[tensor.double().norm(), ((tensor.double().numpy().reshape(len(rows), -1) @ columns) * rows).sum(0)]
    [found], [checksum] = Fingerprinter().fingerprints_and_checksums([tensor], [shard])
    assert distance(found, whole) < 1e-6 * whole[0]
    assert checksum == tensor.view(torch.int32 if dtype == torch.float32 else torch.int16).sum(dtype=torch.int32)
