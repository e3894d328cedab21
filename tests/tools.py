"""One small model with each kind of collection, and its twin in plain PyTorch."""

import torch
from torch import distributed as dist
from torch import nn
from torch.optim import Adagrad

import jagrec

KEYS, IDS, ROWS, DIM = ["a", "b"], 12, 64, 3
OPTIONS = {"lr": 0.1, "initial_accumulator_value": 0.1}  # Adagrad leaves unused rows alone.
CUTS = {"row_cuts": [0, 5, ROWS], "column_cuts": [0, DIM], "ranks": [[1], [0]]}
RAW = 2**40 + 12345  # No float32 holds a multiple of it.


class Net(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.head = tables, nn.Linear(len(KEYS) * DIM, 1)
        self.keys, self.stretch = KEYS, RAW if hasattr(tables, "id_maps") else 1

    def forward(self, ids, lengths):
        return self.head(self.pooled(ids, lengths)).squeeze(1)

    def pooled(self, ids, lengths):
        features = jagrec.KeyedJaggedTensor(self.keys, ids * self.stretch, lengths=lengths)
        return self.tables(features).values()


class Twin(nn.Module):
    """It starts with the weights of a Net, and has nothing of jagrec."""

    def __init__(self, model):
        super().__init__()
        rows, weight, bias = (t.clone() for t in weights_of(model))
        bags = [
            nn.EmbeddingBag(IDS, DIM, mode="sum", _weight=w.clone()) for w in rows.split(DIM, 1)
        ]
        self.tables, self.head = nn.ModuleList(bags), nn.Linear(len(KEYS) * DIM, 1)
        self.head.load_state_dict({"weight": weight, "bias": bias})

    forward = Net.forward

    def pooled(self, ids, lengths):
        lengths = lengths.view(len(KEYS), -1)
        parts = zip(self.tables, ids.split(lengths.sum(1).tolist()), lengths, strict=True)
        return torch.cat([table(own, n.cumsum(0) - n) for table, own, n in parts], 1)


def build(kind, seed=0, places=(CUTS, "data_parallel"), id_map="mpzch"):
    """`kind` has some of the words plain, in backward, fused, mapped, offloaded and sharded."""
    torch.manual_seed(seed)
    configs = [jagrec.EmbeddingBagConfig(ROWS, DIM, key) for key in KEYS]
    if "plain" in kind:
        tables = jagrec.EmbeddingBagCollection(configs)
    else:
        location = jagrec.EmbeddingLocation.MANAGED_CACHING if "offloaded" in kind else None
        tables = jagrec.FusedEmbeddingBagCollection(configs, Adagrad, OPTIONS, location=location)
    if "in backward" in kind:
        jagrec.apply_optimizer_in_backward(Adagrad, tables.parameters(), OPTIONS)
    model = Net(jagrec.manage_collisions(tables, id_map) if "mapped" in kind else tables)
    with torch.no_grad():
        model(*every_id())  # The maps give each id its row.
    return shard(model, places) if "sharded" in kind else model


def shard(model, places):
    plan = jagrec.ShardingPlan({"tables": dict(zip(KEYS, places, strict=True))})
    return jagrec.DistributedModelParallel(model, plan=plan)


def every_id():
    return torch.arange(IDS).repeat(len(KEYS)), torch.ones(len(KEYS) * IDS, dtype=torch.int64)


def batch(seed, samples=5):
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, (len(KEYS) * samples,), generator=random)
    return torch.randint(IDS, (int(lengths.sum()),), generator=random), lengths


@torch.no_grad()
def weights_of(model):
    """The vector of each id, and the head's weight and bias."""
    while hasattr(model, "module"):
        model = model.module
    was_training = model.training
    rows = model.eval().pooled(*every_id())
    model.train(was_training)
    return [rows, model.head.weight.clone(), model.head.bias.clone()]


def assert_same_weights(model, twin, **tolerances):
    torch.testing.assert_close(weights_of(model), weights_of(twin), **tolerances)


def loss_of(model, step, run=None):
    """That of this rank's batch. A Twin takes the mean over all ranks' batches."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    seeds = [10 * step + r for r in (range(size) if isinstance(model, Twin) else [rank])]
    return sum(((run or model)(*batch(s)).float() - 1).square().mean() for s in seeds) / len(seeds)


def optimizers_of(model):
    dense = [p for _, p in jagrec.in_backward_optimizer_filter(model.named_parameters())]
    fused = [m for m in model.modules() if isinstance(m, jagrec.FusedEmbeddingBagCollection)]
    return [Adagrad(dense, **OPTIONS), *(tables.fused_optimizer() for tables in fused)]


def train(model, steps=range(2), optimizers=None, run=None, before_step=None):
    optimizers = optimizers or optimizers_of(model)
    for step in steps:
        loss_of(model, step, run).backward()
        if before_step:
            before_step(model)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
