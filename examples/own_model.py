"""Train a model of your own from a data frame, on one or two ranks; export it as int8; score rows.

python examples/own_model.py [NPROC] [DROPOUT]
"""

import sys

import numpy as np
import pandas as pd
import torch
from torch import nn

import jagrec

NPROC = int(sys.argv[1]) if len(sys.argv) > 1 else 1
DROPOUT = float(sys.argv[2]) if len(sys.argv) > 2 else 0.2


class TwoLayers(nn.Module):
    def __init__(self, features: jagrec.FeatureSpec) -> None:
        super().__init__()
        self.tables = features.embedding_bags(embedding_dim=16)
        width = features.num_dense + 16 * len(features.num_embeddings)
        self.top = nn.Sequential(
            nn.Linear(width, 64, bias=False),  # Batch norm has the bias.
            nn.BatchNorm1d(64),
            nn.GELU(),
            nn.Dropout(DROPOUT),
            nn.Linear(64, 1),
        )

    def forward(self, dense: torch.Tensor, sparse: jagrec.KeyedJaggedTensor) -> torch.Tensor:
        return self.top(torch.cat([dense, self.tables(sparse).values()], dim=1))  # Logits.


# A generated log, in which users click the items of their own group, and cheap ones.
random = np.random.default_rng(0)
frame = pd.DataFrame(
    {"user": random.integers(60, size=6000), "item": random.integers(40, size=6000)}
)
frame["price"] = random.lognormal(size=6000)
logits = np.where(frame.user % 2 == frame.item % 2, 2.0, -1.0) - 0.5 * frame.price
frame["clicked"] = random.logistic(size=6000) < logits
train, test = frame[:5000], frame[5000:]

run = jagrec.train(
    train, label="clicked", categorical=["user", "item"], model=TwoLayers, nproc=NPROC, epochs=3
)
print(f"validation AUC {run.metrics['auc']:.4f}, log loss {run.metrics['log_loss']:.6f}")

run.export("runs/own-int8", dtype="int8", overwrite=True)
scores = jagrec.Predictor.load("runs/own-int8", model=TwoLayers).predict(test)
print(f"int8 differs by at most {np.abs(scores - run.predictor.predict(test)).max():.4f}")
print(f"test accuracy {np.mean((scores > 0.5) == test.clicked):.3f}")
