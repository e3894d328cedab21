"""Files as a PyTorch dataset of batches."""

import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed as dist
from torch.utils.data import IterableDataset

from jagrec.data import order
from jagrec.data.batch import Batch
from jagrec.data.batching import Batcher
from jagrec.data.config import DataConfig
from jagrec.data.preparing.cache import load_prepared
from jagrec.settings import setting

Name = str | os.PathLike[str]


@dataclass(frozen=True)
class _Arguments(DataConfig):
    batch_size: int = setting(1, "integer")
    part: str = setting("train", "text", choices=("train", "valid"))
    multi_hot: str | list[int] | None = setting(None, "bag sizes")


class FileDataset(IterableDataset[Batch]):
    """The batches that `jagrec train` would make of Criteo, MovieLens or any other files.

    `settings` are those of `jagrec data prepare`, such as label="rating", threshold=4. Each rank
    gets `batch_size` rows at a time, and all get equally many batches: they share the last one.
    Rank and world size are torch.distributed's unless given. DataLoader workers share the batches
    out. The training part is shuffled, anew after each `set_epoch`.
    """

    def __init__(
        self,
        data: Name | Sequence[Name],
        batch_size: int,
        *,
        part: str = "train",
        shuffle: bool | None = None,
        drop_last: bool = False,
        multi_hot: str | int | Sequence[int] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        **settings: Any,
    ) -> None:
        given = {"data": data, "batch_size": batch_size, "part": part, "multi_hot": multi_hot}
        self._arguments = _Arguments().updated(settings | given, "FileDataset")
        if rank is None and world_size is None:
            in_job = dist.is_available() and dist.is_initialized()
            rank, world_size = (dist.get_rank(), dist.get_world_size()) if in_job else (0, 1)
        self._rank, self._world_size = order.checked_place(rank, world_size)
        self._shuffles = part == "train" if shuffle is None else shuffle
        self._drops_last = drop_last
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # Workers may persist.
        for notice in self._open():
            warnings.warn(notice, stacklevel=2)

    @property
    def num_embeddings(self) -> dict[str, int]:
        """For each key of the sparse features, the rows that its table needs."""
        return dict(zip(self._batcher.keys, self._batcher.table_rows, strict=True))

    @property
    def num_dense(self) -> int:
        return self._batcher.dense.width

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        size = self._arguments.batch_size * self._world_size
        return (len(self._arrays["labels"]) + (size - 1) * (not self._drops_last)) // size

    def __iter__(self) -> Iterator[Batch]:
        size = self._arguments.batch_size * self._world_size
        seed = self._arguments.seed if self._shuffles else None
        batches = order.batches_of(len(self._arrays["labels"]), size, seed, int(self._epoch))
        first, stride = order.place_among_workers()
        for rows in itertools.islice(batches, first, len(self), stride):
            mine = order.share_of(rows, self._rank, self._world_size)
            yield self._batcher.batch(self._arrays, mine)

    def __getstate__(self) -> dict[str, Any]:
        """A worker maps the files itself, and is not sent their content."""
        return {name: value for name, value in vars(self).items() if name != "_arrays"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()
        if self._fingerprint != state["_fingerprint"]:
            raise ValueError(f"{', '.join(self._arguments.data)} changed since it was first read.")

    def _open(self) -> list[str]:
        prepared, _ = load_prepared(DataConfig.within(self._arguments), lambda *_: None)
        self._arrays, self._fingerprint = prepared.parts[self._arguments.part], prepared.fingerprint
        self._batcher = Batcher(prepared.features, self._arguments.multi_hot)
        return prepared.facts["notices"]
