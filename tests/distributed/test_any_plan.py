import pytest
import torch

import jagrec
from tests import ranks
from tests.kinds import sample_of, table
from tests.oracle import OPTIMIZERS, descend, flat_output
from tests.plans import (
    STRATEGIES,
    declare,
    holds_against_one_process,
    mixed_tables,
    random_batches,
    shard,
)
from tests.ranks import on_ranks

KINDS = ["pooled", "sequence"]


def each_kind_holds(folder, strategy, **options):
    other = STRATEGIES[STRATEGIES.index(strategy) - 3]
    for kind, returns in ("pooled", "auto"), ("pooled", "sums"), ("sequence", "auto"):
        holds_against_one_process(folder, kind, strategy, other, "rowwise", returns, **options)


@pytest.mark.parametrize("strategy", STRATEGIES)
@on_ranks(2, 4)
def test_every_strategy_trains_like_one_process(tmp_path, strategy):
    each_kind_holds(tmp_path, strategy)


@pytest.mark.extended
@pytest.mark.parametrize("strategy", sample_of(STRATEGIES, "row_wise", "grid_shard"))
@on_ranks(3, 4)
def test_every_strategy_trains_like_one_process_in_compiled_kernels(tmp_path, strategy):
    each_kind_holds(tmp_path, strategy, backend="numba")


@pytest.mark.parametrize("backend", ["reference", pytest.param("numba", marks=pytest.mark.slow)])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@on_ranks(3)
def test_every_optimizer_trains_like_one_process(tmp_path, optimizer, backend):
    """Column cuts come into every plan, since they split the statistics of a row."""
    cut = {"column_cuts": [0, 5, 10], "row_cuts": [0, 20, 37], "ranks": [[0, 1], [1, 1]]}
    places = [cut, "data_parallel", "table_wise", "row_wise"]
    kind = KINDS[list(OPTIMIZERS).index(optimizer) % 2]
    holds_against_one_process(tmp_path, kind, places, places[1:], optimizer, backend=backend)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@on_ranks(2, 3, 4)
def test_random_grids_train_like_one_process(tmp_path, seed):
    seed = 10 * seed + ranks.size()
    optimizer = list(OPTIMIZERS)[seed % len(OPTIMIZERS)]
    holds_against_one_process(
        tmp_path, "pooled", seed, -seed - 1, "rowwise", is_weighted=True, backend="numba"
    )
    for kind in KINDS:
        holds_against_one_process(tmp_path, kind, seed, seed + 1, optimizer, backend="reference")


@pytest.mark.parametrize(
    "backend", [pytest.param("numba", marks=pytest.mark.extended), "reference"]
)
@pytest.mark.parametrize("data_type", [jagrec.DataType.FP16, jagrec.DataType.BF16])
@on_ranks(3)
def test_stochastic_rounding_does_not_depend_on_the_plan(backend, data_type):
    """One rank has all samples, and scales its loss, so every sum is that of one process."""
    configs = [table("", 40, 10, "t", data_type=data_type)]
    cut = {"row_cuts": [0, 13, 40], "column_cuts": [0, 5, 10], "ranks": [[0, 1], [2, 0]]}
    model = shard(configs, [cut], backend=backend)
    alone = declare(configs, backend=backend, device="cpu")
    ids = torch.arange(40)
    for _ in range(3):
        mine = ids if ranks.rank() == 1 else ids[:0]
        batch = jagrec.KeyedJaggedTensor(["t"], mine, lengths=torch.ones_like(mine))
        (model(batch).values().sum() * 3 / 64).backward()
        batch = jagrec.KeyedJaggedTensor(["t"], ids, lengths=torch.ones_like(ids))
        (alone(batch).values().sum() / 64).backward()
    torch.testing.assert_close(jagrec.full_state_dict(model), alone.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("precision", [None, *jagrec.CommType])
@on_ranks(4)
def test_replicas_stay_equal_bit_for_bit(precision):
    qcomms = precision and jagrec.QCommsConfig(precision, precision)
    configs = mixed_tables("pooled")
    model = shard(configs, ["data_parallel", "row_wise"], "adam", qcomms=qcomms)
    for step in range(3):
        descend(flat_output(model(random_batches(configs, step)[ranks.rank()])))
    copies = ranks.gather([model.state_dict()[f"embedding_bags.{t}.weight"] for t in "ac"])
    torch.testing.assert_close(copies[1:], copies[:-1], rtol=0, atol=0)
