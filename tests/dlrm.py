"""A small DLRM, sharded and in one process, for tests of whole training loops."""

import torch

import jagrec
from tests import ranks
from tests.kinds import table
from tests.oracle import random_batch

PATH = "model.sparse_arch.embedding_bag_collection"
TABLES = [table("", rows, 10, name) for name, rows in {"a": 30, "b": 200, "c": 7, "d": 50}.items()]
PLACES = ["row_wise", "column_wise", "data_parallel", "table_wise"]


def build(places=None, seed=0, tables=jagrec.RowWiseAdagrad, device="cpu", **where):
    """Sharded, or without `places` fused in this process alone."""
    torch.manual_seed(seed)
    if torch.distributed.is_initialized() and ranks.size() > 2:
        where = {"backend": "reference", **where}  # As in plans.declare.
    collection = jagrec.FusedEmbeddingBagCollection(
        TABLES, tables, {"lr": 0.05}, device=device, **where
    )
    model = jagrec.DLRMTrain(jagrec.DLRM(collection, 4, [10], [8, 1], device))
    if places is None:
        return model
    plan = jagrec.ShardingPlan({PATH: dict(zip("abcd", places, strict=True))})
    return jagrec.DistributedModelParallel(model, plan=plan)


def optimizer_of(model, kind=torch.optim.SGD, lr=0.1):
    dense = dict(jagrec.in_backward_optimizer_filter(model.named_parameters()))
    fused = ("tables", model.get_submodule(PATH).fused_optimizer())
    keyed = jagrec.KeyedOptimizerWrapper(dense, lambda parameters: kind(parameters, lr=lr))
    return jagrec.CombinedOptimizer([keyed, fused])


def make_batch(seed, samples=6):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        features = random_batch(TABLES, samples)
        return jagrec.Batch(torch.randn(samples, 4), features, torch.randint(2, (samples,)))


def batches_at(step):
    return [make_batch(10 * step + rank, 4 + rank) for rank in range(ranks.size())]


def mean_loss(model, batches, among=None):
    return sum(model(batch)[0] for batch in batches) / (among or len(batches))


def step(model, optimizer, batches, among=None):
    optimizer.zero_grad()
    mean_loss(model, batches, among).backward()
    optimizer.step()


def assert_alike(model, other, tolerance=1e-5):
    found, expected = jagrec.full_state_dict(model), jagrec.full_state_dict(other)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
