import numpy as np
import pytest
import torch

from jagrec.deltas import patches
from jagrec.deltas.folder import Delta


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64])
def test_a_stored_difference_gives_the_new_tensor_bit_for_bit(tmp_path, dtype):
    random = np.random.default_rng(0)
    for case in range(40):
        rest = [[], [3], [2, 4]][case % 3]
        sizes = random.integers(0, 30, (2, random.integers(1, 40)))
        sizes[1] = np.where(random.random(sizes.shape[1]) < 0.9, *sizes)
        bounds = [np.r_[0, one.cumsum()] for one in sizes]
        values = torch.from_numpy(random.integers(0, 99, (sizes.shape[1], 30, *rest))).to(dtype)
        old, new = (
            torch.cat([run[:n] for run, n in zip(values, one, strict=True)]) for one in sizes
        )
        new[torch.from_numpy(random.random(len(new)) < 0.05)] = -0.0 if case % 2 else 7
        pairs = {"values": (old, new), "bounds": tuple(map(torch.from_numpy, bounds))}
        changes = {
            "values": patches.difference(
                old, new, patches.moves_of_runs(*bounds) if case % 4 else None
            ),
            "bounds": patches.difference_of_bounds(*pairs["bounds"]),
        }
        changes = {name: change for name, change in changes.items() if change is not None}
        Delta("a", "b", changes, {}).write(tmp_path / "delta")
        stored = Delta.read(tmp_path / "delta").changes
        for name, (before, after) in pairs.items():
            found = patches.patched(before, stored[name]) if name in stored else before
            assert np.array_equal(patches.bytes_of(found), patches.bytes_of(after))


def test_a_longer_run_costs_its_new_rows_and_not_those_that_shift():
    sizes = np.full((2, 10_000), 5)
    sizes[1, 17] = 7
    bounds = [np.r_[0, one.cumsum()] for one in sizes]
    old = torch.arange(50_000)
    new = torch.cat([old[:90], torch.tensor([-1, -2]), old[90:]])
    assert patches.size_of(patches.difference(old, new, patches.moves_of_runs(*bounds))) < 100
    assert patches.size_of(patches.difference_of_bounds(*map(torch.from_numpy, bounds))) < 100
