"""Start a table from vectors that were trained elsewhere, keep it frozen, and then fine-tune it.

    python examples/pretrained.py

The file of vectors is made up here. `init_fn` works under any sharding too.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import jagrec

ROWS, DIM = 2_000, 16


def main(file: Path) -> None:
    torch.manual_seed(0)
    np.save(file, torch.randn(ROWS, DIM).numpy())
    vectors = torch.from_numpy(np.load(file, mmap_mode="c"))  # Read only as it is copied.
    labels = (vectors[:, 0] + 0.5 * torch.randn(ROWS) > 0).float()

    table = jagrec.EmbeddingBagConfig(ROWS, DIM, "item", init_fn=lambda rows: rows.copy_(vectors))
    items = jagrec.FusedEmbeddingBagCollection([table], jagrec.RowWiseAdagrad, {"lr": 0.1})
    head = nn.Linear(DIM, 1)
    optimizer = torch.optim.Adam(head.parameters(), lr=0.02)

    for stage in "frozen", "fine-tuned":
        items.requires_grad_(stage != "frozen")
        for ids in torch.randint(ROWS, (200, 256)):
            batch = jagrec.KeyedJaggedTensor(["item"], ids, lengths=torch.ones_like(ids))
            logits = head(items(batch)["item"]).squeeze(1)
            loss = nn.functional.binary_cross_entropy_with_logits(logits, labels[ids])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        moved = (items.state_dict()["embedding_bags.item.weight"] != vectors).any(1).sum()
        print(f"{stage}: loss {loss.item():.3f}, {moved} rows moved")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "vectors.npy")
