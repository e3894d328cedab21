import itertools

import torch
from torch.utils.data import DataLoader

from jagrec import RandomRecDataset


def ids(batches):
    return [batch.sparse_features.values().tolist() for batch in batches]


def test_batches_have_the_asked_for_shapes_and_ranges():
    dataset = RandomRecDataset(
        ["a", "b"], 500, hash_sizes=[3, 9], ids_per_features=[1, 4], num_dense=2
    )
    batch = next(iter(dataset))
    assert batch.dense_features.shape == (500, 2)
    assert batch.labels.unique().tolist() == [0, 1]
    assert batch.sparse_features["a"].values().unique().tolist() == [0, 1, 2]
    assert batch.sparse_features["b"].lengths().unique().tolist() == [0, 1, 2, 3, 4]


def test_a_seed_fixes_the_batches_and_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    first, second = (
        RandomRecDataset(["a"], 9, manual_seed=1, num_generated_batches=2) for _ in "12"
    )
    batches = ids(itertools.islice(first, 3))
    assert batches == ids(itertools.islice(second, 3))
    assert batches[0] == batches[2] != batches[1]
    assert torch.equal(torch.get_rng_state(), before)


def test_workers_share_the_batches_out():
    dataset = RandomRecDataset(["a"], 9, num_batches=5, num_generated_batches=-1)
    assert len(dataset) == 5
    assert ids(DataLoader(dataset, batch_size=None, num_workers=2)) == ids(dataset)


def test_ranks_share_the_batches_out():
    settings = {"manual_seed": 0, "num_generated_batches": -1}
    whole = ids(RandomRecDataset(["a"], 9, num_batches=6, **settings))
    for rank in range(3):
        mine = RandomRecDataset(["a"], 9, num_batches=2, rank=rank, world_size=3, **settings)
        assert ids(mine) == whole[rank::3]
