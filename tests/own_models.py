"""Models that a user might write, and a log to train them on."""

import numpy as np
import pyarrow as pa
import torch
from torch import nn

import jagrec

SETTINGS = {"label": "y", "categorical": ["user", "item"], "epochs": 2, "batch_size": 64}


def log(rows=713, seed=0):
    """After a tenth is held out, the last batch of 64 has one sample."""
    random = np.random.default_rng(seed)
    user, item, price = *random.integers(12, size=(2, rows)), random.normal(5, 2, rows)
    y = random.logistic(size=rows) < 2 * (item % 2) - 1 + (price - 5) / 2
    tags = [
        list(random.choice(list("abc"), n, replace=False)) for n in random.integers(3, size=rows)
    ]
    return pa.table({"user": user, "item": item, "tags": tags, "price": price.round(2), "y": y})


class WideAndDeep(nn.Module):
    """Two collections, a sequence, batch norm and dropout."""

    def __init__(self, features, dropout=0.3):
        super().__init__()
        self.deep, self.wide = features.embedding_bags(), features.embedding_bags()
        tags = jagrec.EmbeddingConfig(
            features.num_embeddings["tags"], 16, "each_tag", feature_names=["tags"]
        )
        self.tags = jagrec.EmbeddingCollection([tags], device="meta")
        width = features.num_dense + 16 * (len(features.num_embeddings) + 1)
        self.hidden = nn.Linear(width, 8, bias=False)
        self.norm, self.dropout, self.last = nn.BatchNorm1d(8), nn.Dropout(dropout), nn.Linear(8, 1)

    def forward(self, dense, sparse):
        tags = self.tags(sparse)["tags"].to_padded_dense(3).square().sum(1)
        inputs = torch.cat([dense, self.deep(sparse).values(), tags], 1)
        hidden = self.norm(self.dropout(self.hidden(inputs)))
        return self.last(hidden.tanh()).squeeze(1) + self.wide(sparse).values().mean(1)


def without_dropout(features):
    return WideAndDeep(features, dropout=0)


class Lambda(nn.Module):
    def __init__(self, features, function):
        super().__init__()
        self.linear, self.function = nn.Linear(features.num_dense, 1), function

    def forward(self, dense, sparse):
        return self.function(self.linear(dense))


class Plain(nn.Module):
    """PyTorch's own table, and a bare squeeze()."""

    def __init__(self, features):
        super().__init__()
        self.items = nn.Embedding(features.num_embeddings["item"], 1)

    def forward(self, dense, sparse):
        return (self.items(sparse["item"].values()) + dense[:, :1]).squeeze()
