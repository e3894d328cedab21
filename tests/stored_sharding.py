"""The job whose plan and checkpoint are kept among the fixtures, and its twin in plain PyTorch.

To write them for a new format: torchrun --nproc-per-node 2 -m tests.stored_sharding FOLDER
"""

import sys
from pathlib import Path

import torch
from torch import nn

import jagrec

ROWS, DIM, SAMPLES, STEPS = 6, 16, 4, 2
PLACES = {
    "by_rows": {"sharding_type": "row_wise", "ranks": [0, 1], "returns": "sums"},
    "by_columns": "column_wise",
    "whole": {"sharding_type": "table_wise", "ranks": [1]},
    "copied": "data_parallel",
    "grid": {"row_cuts": [0, 2, ROWS], "column_cuts": [0, 8, DIM], "ranks": [[0, 1], [1, 0]]},
}


class Model(nn.Module):
    def __init__(self, is_plain_torch):
        super().__init__()
        if is_plain_torch:
            self.tables = nn.ModuleDict({n: nn.EmbeddingBag(ROWS, DIM, mode="sum") for n in PLACES})
        else:
            configs = [jagrec.EmbeddingBagConfig(ROWS, DIM, name) for name in PLACES]
            self.tables = jagrec.EmbeddingBagCollection(configs)
        self.top = nn.Linear(len(PLACES) * DIM, 1)

    def forward(self, step):
        """The loss of that step's batch, in which each bag has two ids."""
        ids = (torch.arange(len(PLACES) * SAMPLES * 2) ** 2 // (step + 3)) % ROWS
        if isinstance(self.tables, nn.ModuleDict):
            bags = zip(self.tables.values(), ids.view(-1, SAMPLES, 2), strict=True)
            pooled = torch.cat([table(bag) for table, bag in bags], 1)
        else:
            lengths = torch.full([len(ids) // 2], 2)
            pooled = self.tables(
                jagrec.KeyedJaggedTensor(list(PLACES), ids, lengths=lengths)
            ).values()
        return (self.top(pooled).flatten() - torch.arange(SAMPLES)).square().mean()


def started(is_plain_torch):
    """From weights that depend on no random generator."""
    model = Model(is_plain_torch)
    for number, weight in enumerate([*model.tables.parameters(), *model.top.parameters()]):
        weight.data.copy_((torch.arange(weight.numel()) + number).sin().view_as(weight) / 4)
    return model


def sharded(model, plan):
    jagrec.apply_optimizer_in_backward(torch.optim.Adagrad, model.tables.parameters(), {"lr": 0.1})
    optimizer = torch.optim.Adam(model.top.parameters(), lr=0.01)
    return jagrec.DistributedModelParallel(model, plan=plan), optimizer


def train(model, optimizers, steps):
    for step in steps:
        model(step).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    plan = jagrec.ShardingPlan({"tables": PLACES}, world_size=2)
    model, optimizer = sharded(started(is_plain_torch=False), plan)
    train(model, [optimizer], range(STEPS))
    jagrec.save_checkpoint(Path(sys.argv[1], "sharded-checkpoint"), model, optimizer)
    if torch.distributed.get_rank() == 0:
        plan.save(Path(sys.argv[1], "plan.json"))
    torch.distributed.destroy_process_group()
