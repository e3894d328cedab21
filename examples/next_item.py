"""Predict each user's next item with SASRec or BERT4Rec.

    python examples/next_item.py Beauty.txt

A line of the file is a user, and then that user's items in time order. The last item is held out
for the test, and the one before it to choose the epoch. Each is ranked against all items that the
user has not had yet.
"""

import argparse
import copy
from pathlib import Path

import torch

import jagrec

MODELS = {"sasrec": jagrec.SASRec, "bert4rec": jagrec.BERT4Rec}


def read_histories(path: Path) -> tuple[list[torch.Tensor], int]:
    """Those with something left to train on, in item numbers from 0; and the number of items."""
    numbers: dict[str, int] = {}
    lines = (line.split()[1:] for line in path.read_text().splitlines())
    histories = [[numbers.setdefault(item, len(numbers)) for item in line] for line in lines]
    return [torch.tensor(history) for history in histories if len(history) > 2], len(numbers)


def features(histories: list[torch.Tensor]) -> jagrec.KeyedJaggedTensor:
    lengths = torch.tensor([len(history) for history in histories])
    return jagrec.KeyedJaggedTensor(["item"], torch.cat(histories), lengths=lengths)


@torch.no_grad()
def rank_last_items(model, histories: list[torch.Tensor], num_items: int) -> dict[str, float]:
    model.eval()
    metrics = jagrec.Metrics(["hit_rate@10", "ndcg@10"])
    items = model.item_vectors(torch.arange(num_items))
    for first in range(0, len(histories), 256):
        users = histories[first : first + 256]
        earlier = features([history[:-1] for history in users])
        scores = model(earlier) @ items.T
        scores[torch.repeat_interleave(earlier.lengths()), earlier.values()] = -torch.inf
        last = torch.stack([history[-1:] for history in users])
        metrics.update(scores, torch.zeros_like(scores).scatter_(1, last, 1))
    return metrics.compute()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", choices=MODELS, default="sasrec")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    jagrec.tune_process()
    torch.manual_seed(options.seed)
    histories, num_items = read_histories(options.file)
    table = jagrec.EmbeddingConfig(
        num_items, 64, "item", weight_init_min=-0.03, weight_init_max=0.03
    )
    model = MODELS[options.model](jagrec.EmbeddingCollection([table]))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002, fused=True)

    best, best_state = -1.0, model.state_dict()
    for epoch in range(1, options.epochs + 1):
        model.train()
        for users in torch.randperm(len(histories)).split(256):
            batch = features([histories[user][:-2] for user in users.tolist()])
            optimizer.zero_grad()
            model.loss(batch, negatives=torch.randint(num_items, (1024,))).backward()
            optimizer.step()
        if epoch % 5 == 0 or epoch == options.epochs:
            valid = rank_last_items(model, [history[:-1] for history in histories], num_items)
            print(f"epoch {epoch}: validation NDCG@10 {valid['ndcg@10']:.4f}", flush=True)
            if valid["ndcg@10"] > best:
                best, best_state = valid["ndcg@10"], copy.deepcopy(model.state_dict())

    model.load_state_dict(best_state)
    test = rank_last_items(model, histories, num_items)
    print(f"test: HR@10 {test['hit_rate@10']:.4f}, NDCG@10 {test['ndcg@10']:.4f}")


if __name__ == "__main__":
    main()
