"""A growing table as a plain dictionary, and a small model with one."""

import random
from collections import Counter

import torch
from torch import nn

import jagrec
from tests import ranks


class Dictionary:
    """The rules of docs/id-maps.md, for one bucket."""

    def __init__(self, min_count=1, ttl=None, max_rows=2**31):
        self.min_count, self.ttl, self.max_rows = min_count, ttl, max_rows
        self.rows, self.used, self.counts, self.now, self.top = {}, {}, Counter(), 0, 1

    def train(self, ids):
        self.now += 1
        self.used |= {raw: self.now for raw in ids if raw in self.rows}
        if self.ttl is not None and self.now % (-(-self.ttl // 4) or 1) == 0:
            self._evict([raw for raw in self.rows if self.now - self.used[raw] > self.ttl])
        self.counts.update(raw for raw in ids if raw not in self.rows)
        ripe = sorted(raw for raw in set(ids) if self.counts[raw] >= self.min_count)
        if (lacking := len(ripe) + len(self.rows) + 1 - self.max_rows) > 0:
            idle = [raw for raw in self.rows if self.used[raw] < self.now]
            idle.sort(key=lambda raw: (self.used[raw], self.rows[raw]))
            self._evict(idle[:lacking])
        free = sorted(set(range(1, self.top + len(ripe))) - set(self.rows.values()))
        for raw, row in zip(ripe, free, strict=False):
            self.counts[raw] = self.min_count - 1
            if row < self.max_rows:
                self.rows[raw], self.used[raw], self.top = row, self.now, max(self.top, row + 1)
                del self.counts[raw]
        return [self.rows.get(raw, 0) for raw in ids]

    def _evict(self, ids):
        for raw in ids:
            del self.rows[raw]


def stream(seed, steps, size=240):
    """Popular ids that change slowly, among ids that are ever new. Any int64 may be one."""
    dice = random.Random(seed)
    for step in range(steps):
        numbers = (int(6000 ** dice.random()) + 40 * step for _ in range(size))
        yield [
            (n * 0x9E3779B97F4A7C15 + 2**63) % 2**64 - 2**63 if n % 50 else n % 3 - 1
            for n in numbers
        ]


class Model(nn.Module):
    def __init__(self, id_map="growing", rows=1, device="cpu", **options):
        super().__init__()
        torch.manual_seed(0)
        configs = [
            jagrec.EmbeddingBagConfig(rows, 8, "ids"),
            jagrec.EmbeddingBagConfig(50, 8, "few"),
        ]
        self.tables = jagrec.EmbeddingBagCollection(configs, device=device)
        self.head = nn.Linear(16, 1)
        self.register_buffer("scale", torch.tensor(1.0))
        jagrec.manage_collisions(self, id_map, tables=["ids"], **options)
        jagrec.apply_optimizer_in_backward(
            jagrec.RowWiseAdagrad, self.tables.parameters(), {"lr": 0.1}
        )

    def forward(self, ids):
        values = torch.tensor([*ids, *(raw % 50 for raw in ids)])
        lengths = torch.ones(len(values), dtype=torch.int32)
        features = jagrec.KeyedJaggedTensor(["ids", "few"], values, lengths=lengths)
        return self.head(self.tables(features).values())[:, 0] * self.scale


def placed(model, place="table_wise"):
    plan = jagrec.ShardingPlan({"tables": {"ids": place, "few": "table_wise"}})
    return jagrec.DistributedModelParallel(model, device="cpu", plan=plan)


def fused(model):
    return jagrec.fuse_embedding_optimizer(model, jagrec.RowWiseAdagrad, {"lr": 0.1})


def loss_of(model, ids):
    """Sharded, each rank takes its share."""
    if isinstance(model, jagrec.DistributedModelParallel) and torch.distributed.is_initialized():
        ids = ids[ranks.rank() :: ranks.size()]
    return (model(ids) - torch.tensor([raw % 7 for raw in ids])).square().mean()


def owners(model):
    id_map = getattr(model, "module", model).tables.id_maps.by_table()["ids"]
    return dict(zip(*(part.tolist() for part in id_map.resident_ids()), strict=True))
