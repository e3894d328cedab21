"""The kernels that only sharded steps use, against plain Python. They run bounds-checked too."""

import bisect
import random

import numpy as np
import pytest
import torch

from jagrec.engine.layouts import make_route, place
from jagrec.engine.sharded.sums import over_buffer
from jagrec.kernels import bind_backend
from jagrec.kernels.interface import Table
from jagrec.kernels.optimizers import KINDS, Hyperparameters

pytestmark = pytest.mark.parametrize("name", ["numba", "reference"])


def backend_named(name):
    return bind_backend(name, [Table(torch.zeros(1, 3), False, None, (), 0, 0)])


@pytest.mark.parametrize("limit", [1, 2, 2048, 2049, 10**7, 2**62])
def test_grouping_lists_the_positions_of_each_distinct_key(name, limit):
    for size in 0, 1, 3000:
        keys = torch.randint(limit, (size // 3 + 1,))[torch.randint(size // 3 + 1, (size,))]
        uses = backend_named(name).group(keys, limit)
        count = len(distinct := sorted(set(keys.tolist())))
        assert uses.distinct.tolist() == distinct + [limit] * (len(uses.distinct) - count)
        assert uses.order.tolist() == sorted(range(size), key=keys.tolist().__getitem__)
        assert torch.equal(uses.distinct[uses.distinct_at], keys)
        assert torch.equal(uses.offsets.diff()[:count], uses.distinct_at.bincount())


@pytest.mark.parametrize("seed", range(10))
def test_cutting_gives_a_bag_for_each_strip_and_sample(name, seed):
    dice = random.Random(seed)
    cuts = [[0, *sorted(dice.sample(range(1, 20), dice.randrange(9))), 20] for _ in range(3)]
    table_features = [
        [dice.choices(range(20), k=dice.randrange(6)) for _ in range(dice.randrange(4))]
        for _ in cuts
    ]
    bags = [bag for feature in table_features for bag in feature]
    rows, lengths = (
        torch.tensor(x, dtype=torch.int64)
        for x in ([i for b in bags for i in b], [*map(len, bags)])
    )
    route = make_route(np.array([*map(len, table_features)]), rows, lengths, rows.float())
    found = backend_named(name).cut_bags(route, cuts)
    expected = [
        [(i - its_cuts[strip], i) for i in bag if bisect.bisect(its_cuts, i) == strip + 1]
        for feature, its_cuts in zip(table_features, cuts, strict=True)
        for strip in range(len(its_cuts) - 1)
        for bag in feature
    ]
    assert found.offsets.diff().tolist() == [*map(len, expected)]
    pairs = zip(found.rows.tolist(), found.weights.tolist(), strict=True)
    assert list(pairs) == [pair for bag in expected for pair in bag]


def test_a_buffer_is_a_table_with_a_row_at_every_element(name):
    route = place(make_route(np.array([2]), torch.tensor([0, 7, 1]), torch.tensor([2, 1])), 0, 0, 3)
    table = over_buffer(backend_named(name), torch.arange(10.0), np.array([3, 16]))
    assert table.look_up(route, torch.empty(6)).tolist() == [7, 9, 11, 1, 2, 3]


def test_measuring_writes_a_shards_share_of_the_mean_square_and_nothing_else(name):
    weight, state, statistics = torch.ones(4, 3), torch.ones(4), torch.zeros(4, 1)
    shard = Table(
        weight, False, KINDS["rowwise_adagrad"], (state,), 0, 0, 0, 0, 6, statistics, True
    )
    route = place(make_route(np.array([3]), torch.tensor([3, 0, 3])), 0, 0, 3)
    options = Hyperparameters(*[0.0] * 10)._replace(lr=1.0, sign=1.0)
    backend_named(name).over([shard]).update(route, torch.ones(9), [options], torch.ones(1).long())
    assert statistics.flatten().tolist() == [0.5, 0, 0, 2]
    assert (weight.unique().tolist(), state.unique().tolist()) == ([1], [1])
