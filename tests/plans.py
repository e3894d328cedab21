"""The helper that holds any plan against one process, and ways to make plans for it."""

import functools
import itertools
import random

import torch
from torch import distributed as dist

import jagrec
from jagrec import PoolingType
from tests import pretend, ranks
from tests.kinds import TRITON_DEVICE, table
from tests.oracle import OPTIMIZERS, Oracle, descend, flat_output, random_batch

STRATEGIES = [kind.value for kind in jagrec.ShardingType]


def mixed_tables(kind):
    """With a shared table, a feature that feeds two, and one with fewer rows than ranks."""
    mean = {} if "sequence" in kind else {"pooling": PoolingType.MEAN}
    return [
        table(kind, 37, 10, "a", ["x", "y"]),
        table(kind, 500, 3, "b", ["y", "z"], **mean),
        table(kind, 2, 10, "c"),
        table(kind, 11, 1, "d", **mean),
    ]


def random_place(config, dice):
    """Uneven shards on any ranks: a rank may get several, or none."""
    if dice.random() < 0.15:
        return "data_parallel"

    def cuts(size, most):
        return [0, *sorted(dice.sample(range(1, size), dice.randrange(min(size, most)))), size]

    rows, columns = cuts(config.num_embeddings, 5), cuts(config.embedding_dim, 3)
    if config.embedding_dim > 3:  # Each new width is compiled.
        columns = [0, *dice.choice([[], [5], [3, 6], [1, 6]]), config.embedding_dim]
    shards = [[dice.randrange(ranks.size()) for _ in columns[1:]] for _ in rows[1:]]
    returns = dice.choice(["auto", "sums", "rows"])
    return {"row_cuts": rows, "column_cuts": columns, "ranks": shards, "returns": returns}


def plan_of(configs, strategy, returns="auto"):
    """`strategy` is a name for all tables, a list with a place for each, or a seed."""
    if isinstance(strategy, int):
        dice = random.Random(strategy)
        strategy = [random_place(config, dice) for config in configs]
    if isinstance(strategy, str):
        place = {"sharding_type": strategy}
        strategy = [place if strategy == "data_parallel" else {**place, "returns": returns}]
    places = zip((config.name for config in configs), itertools.cycle(strategy), strict=False)
    return jagrec.ShardingPlan({"": dict(places)})


def declare(configs, optimizer="sgd", backend=None, seed=0, device="meta", **arguments):
    """More than two ranks cut rows into many widths, each of which Numba would compile."""
    backend = (
        backend
        or ("auto" if pretend.IS_ON else None)
        or ("reference" if dist.is_initialized() and ranks.size() > 2 else "numba")
    )
    torch.manual_seed(seed)
    pooled = hasattr(configs[0], "pooling")
    kind = jagrec.FusedEmbeddingBagCollection if pooled else jagrec.FusedEmbeddingCollection
    return kind(configs, *OPTIMIZERS[optimizer], device=device, backend=backend, **arguments)


def shard(configs, strategy, optimizer="sgd", returns="auto", qcomms=None, **arguments):
    plan = plan_of(configs, strategy, returns)
    device = TRITON_DEVICE if pretend.IS_ON else None
    module = declare(configs, optimizer, **arguments)
    return jagrec.DistributedModelParallel(module, device=device, plan=plan, qcomms=qcomms)


class Whole:
    """Stands in for a sharded model where the oracle wants its state_dict."""

    def __init__(self, model):
        self.state_dict = functools.partial(jagrec.full_state_dict, model)


def oracle_of(configs, optimizer="sgd"):
    """It starts from the weights that one process draws from the same seed."""
    return Oracle(configs, declare(configs, device="cpu"), *OPTIMIZERS[optimizer])


def step_both(model, oracle, batches, weighted=False, tolerance=1e-4):
    """One step on batches[rank], and the oracle's on the mean of all ranks' losses."""
    found = flat_output(model(batches[ranks.rank()].to(model.device))).cpu()
    descend(found)
    for rank, batch in enumerate(batches):
        expected = oracle(batch, weighted)
        descend(expected / len(batches))
        if rank == ranks.rank():
            torch.testing.assert_close(found.double(), expected, atol=tolerance, rtol=tolerance)
    oracle.step()


def random_batches(configs, step, weighted=False):
    """Unequal, at times empty, with short bags and long ones, so that both return modes occur."""
    torch.manual_seed(100 + step)
    sizes = [(step + 3 * rank) % 7 * 2 for rank in range(1, ranks.size() + 1)]
    longest = itertools.cycle([1, 12, 4][step % 3 :])
    return [random_batch(configs, n, next(longest), weighted) for n in sizes]


def holds_against_one_process(folder, kind, strategy, other, optimizer, returns="auto", **options):
    """Three steps under `strategy`, a save, and two more under `other`."""
    configs, weighted = mixed_tables(kind), options.get("is_weighted", False)
    model = shard(configs, strategy, optimizer, returns, **options)
    oracle = oracle_of(configs, optimizer)
    oracle.assert_matches(Whole(model), tolerance=0)
    for step in range(5):
        if step == 3:
            jagrec.save_checkpoint(folder / "checkpoint", model)
            model = shard(configs, other, optimizer, seed=1, **options)
            jagrec.load_checkpoint(folder / "checkpoint", model)
        step_both(model, oracle, random_batches(configs, step, weighted), weighted)
    oracle.assert_matches(Whole(model), tolerance=1e-4)
