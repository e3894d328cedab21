"""Random batches, for trying and timing models."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch.utils.data import IterableDataset

from jagrec.data.batch import Batch
from jagrec.data.order import checked_rank, worker_id_and_count
from jagrec.jagged import KeyedJaggedTensor
from jagrec.kernels.rng import make_key


class RandomRecDataset(IterableDataset[Batch]):
    """Batches of uniform ids below `hash_size`, normal dense features and random labels.

    A bag has from `min_ids_per_feature` to `ids_per_feature` ids. The plural arguments give one
    number for each key. It makes `num_generated_batches` different batches and repeats them; if
    that is -1, every batch is new. Without `num_batches` it never ends. DataLoader workers share
    the batches out. With `rank` and `world_size`, each rank gets `num_batches` others.
    """

    def __init__(
        self,
        keys: Sequence[str],
        batch_size: int,
        hash_size: int | None = None,
        hash_sizes: Sequence[int] | None = None,
        ids_per_feature: int | None = None,
        ids_per_features: Sequence[int] | None = None,
        num_dense: int = 50,
        manual_seed: int | None = None,
        num_batches: int | None = None,
        num_generated_batches: int = 10,
        min_ids_per_feature: int | None = None,
        min_ids_per_features: Sequence[int] | None = None,
        *,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self._rank, self._world_size = checked_rank(rank, world_size)
        self._keys = list(keys)
        self._sizes = self._per_key("hash_size", hash_size, hash_sizes, [100] * len(keys))
        self._most = self._per_key(
            "ids_per_feature", ids_per_feature, ids_per_features, [2] * len(keys)
        )
        fewest = [0] * len(keys) if ids_per_feature is None else self._most
        self._fewest = self._per_key(
            "min_ids_per_feature", min_ids_per_feature, min_ids_per_features, fewest
        )
        for key, size, low, high in zip(keys, self._sizes, self._fewest, self._most, strict=True):
            if size < 1 or not 0 <= low <= high:
                raise ValueError(f"feature '{key}' cannot have {low} to {high} ids below {size}.")
        if num_generated_batches == 0:
            raise ValueError("num_generated_batches is 0. Use a count, or -1 for no repeats.")
        self._batch_size, self._num_dense = batch_size, num_dense
        self._num_batches = None if num_batches is None or num_batches < 0 else num_batches
        seed = int(torch.randint(2**62, (), device="cpu")) if manual_seed is None else manual_seed
        self._seed = seed
        self._made = [self._make(i) for i in range(num_generated_batches)]

    def __iter__(self) -> Iterator[Batch]:
        first, stride = worker_id_and_count()
        for i in itertools.islice(itertools.count(), first, self._num_batches, stride):
            yield self._made[i % len(self._made)] if self._made else self._make(i)

    def __len__(self) -> int:
        if self._num_batches is None:
            raise TypeError("this RandomRecDataset never ends. Give it num_batches.")
        return self._num_batches

    def _make(self, index: int) -> Batch:
        key = make_key(self._seed, index * self._world_size + self._rank)
        random = torch.Generator().manual_seed(key)
        lengths = [
            torch.randint(low, high + 1, (self._batch_size,), generator=random, dtype=torch.int32)
            for low, high in zip(self._fewest, self._most, strict=True)
        ]
        ids = [
            torch.randint(size, (int(bags.sum()),), generator=random)
            for size, bags in zip(self._sizes, lengths, strict=True)
        ]
        return Batch(
            torch.randn(self._batch_size, self._num_dense, generator=random),
            KeyedJaggedTensor.from_lengths_sync(self._keys, torch.cat(ids), torch.cat(lengths)),
            torch.randint(2, (self._batch_size,), generator=random),
        )

    def _per_key(
        self, name: str, for_all: int | None, for_each: Sequence[int] | None, default: list[int]
    ) -> list[int]:
        if for_each is None:
            return default if for_all is None else [for_all] * len(self._keys)
        if len(for_each) != len(self._keys):
            raise ValueError(f"{name}s has {len(for_each)} entries for {len(self._keys)} keys.")
        return list(for_each)
