"""Retrieve movies with a two-tower model and a FAISS index.

    pip install faiss-cpu
    jagrec data download ml-latest-small --out ml-latest-small
    python examples/two_tower.py ml-latest-small/ratings.csv

Each user's latest rating is held out. It counts as a hit if its movie is among the 100 nearest that
the user has not rated before.
"""

import argparse
from pathlib import Path

import faiss
import numpy as np
import pyarrow.csv
import torch

import jagrec

NEAREST = 100


def read_ratings(path: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Users and movies, numbered from 0, by user and then in time order."""
    table = pyarrow.csv.read_csv(path).sort_by(
        [("userId", "ascending"), ("timestamp", "ascending")]
    )
    users, movies = (np.unique(table[c], return_inverse=True)[1] for c in ("userId", "movieId"))
    return torch.from_numpy(users), torch.from_numpy(movies)


def features(**columns: torch.Tensor) -> jagrec.KeyedJaggedTensor:
    ids = torch.cat(list(columns.values()))
    return jagrec.KeyedJaggedTensor(list(columns), ids, lengths=torch.ones_like(ids))


def collection(name: str, rows: int) -> jagrec.FusedEmbeddingBagCollection:
    table = jagrec.EmbeddingBagConfig(rows, 64, name)
    return jagrec.FusedEmbeddingBagCollection([table], jagrec.RowWiseAdagrad, {"lr": 0.05})


def hit_rate(rankings: list[list[int]], rated: list[set[int]], held_out: list[int]) -> float:
    new = [
        [m for m in ranking if m not in seen] for ranking, seen in zip(rankings, rated, strict=True)
    ]
    return np.mean(
        [movie in ranking[:NEAREST] for ranking, movie in zip(new, held_out, strict=True)]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()

    torch.manual_seed(0)
    users, movies = read_ratings(options.ratings)
    num_users, num_movies = int(users.max()) + 1, int(movies.max()) + 1
    is_latest = users != torch.cat([users[1:], torch.tensor([-1])])
    held_out, users, movies = movies[is_latest].tolist(), users[~is_latest], movies[~is_latest]
    shares = movies.bincount(minlength=num_movies) / len(movies)

    model = jagrec.TwoTower(collection("user", num_users), collection("movie", num_movies), [64])
    dense = dict(jagrec.in_backward_optimizer_filter(model.named_parameters()))
    optimizer = torch.optim.Adam(dense.values())
    for _ in range(options.epochs):
        for rows in torch.randperm(len(users)).split(512):
            batch = features(user=users[rows], movie=movies[rows])
            optimizer.zero_grad()
            model.loss(batch, movies[rows]).backward()
            optimizer.step()

    with torch.no_grad():
        index = faiss.IndexFlatIP(64)
        index.add(model.candidate_tower(features(movie=torch.arange(num_movies))).numpy())
        queries = model.query_tower(features(user=torch.arange(num_users))).numpy()
    rated = [
        set(own.tolist()) for own in movies.split(users.bincount(minlength=num_users).tolist())
    ]
    count = min(NEAREST + max(map(len, rated)), num_movies)
    nearest = index.search(queries, count)[1].tolist()
    popular = [shares.topk(count).indices.tolist()] * num_users
    for name, rankings in ("two towers", nearest), ("most popular", popular):
        print(f"{name}: HR@{NEAREST} {hit_rate(rankings, rated, held_out):.3f}")


if __name__ == "__main__":
    main()
