"""Files as a PyTorch dataset of batches."""

import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import distributed as dist
from torch.utils.data import IterableDataset

from jagrec.data import order
from jagrec.data.batch import Batch
from jagrec.data.batching import Batcher
from jagrec.data.config import DataConfig, DatasetOptions, ReadOptions
from jagrec.data.encoding import encode_files
from jagrec.data.features import Features
from jagrec.data.preparing.cache import load_prepared
from jagrec.data.preparing.prepared import find_conflict
from jagrec.support.errors import InputError

Name = str | os.PathLike[str]


@dataclass(frozen=True)
class FittedFeatures:
    """How a FileDataset turns values into ids and dense inputs, as fitted on its training rows."""

    transform: Features
    settings: DataConfig
    multi_hot: str | list[int] | None


class FileDataset(IterableDataset[Batch]):
    """The batches that `jagrec train` would make of Criteo, MovieLens or any other files.

    Each rank gets `batch_size` rows at a time, and all get equally many batches: they share the
    last one. DataLoader workers share the batches out.

    Tables only suit the ids of the dataset that they were trained on. So read other files, such as
    those of a test, with `features=train.features`. Nothing is then fitted or held out: all rows
    come, by default in order. If the files have no label, the labels are NaN.

    Args:
        data: Files, folders or patterns, or a folder of prepared data.
        features: The `features` of another FileDataset.
        part: "train", or "valid" for the held-out rows.
        shuffle: By default the training part is shuffled, anew after each `set_epoch`.
        multi_hot: Expands each id to a bag of these sizes, or of "mlperf"'s.
        rank: By default torch.distributed's, as `world_size` is.
        settings: Those of `jagrec data prepare`, such as label="rating", threshold=4.

    Raises:
        ValueError: If a setting is wrong, or a file cannot be read.
    """

    def __init__(
        self,
        data: Name | Sequence[Name],
        batch_size: int,
        *,
        features: FittedFeatures | None = None,
        part: str = "train",
        shuffle: bool | None = None,
        drop_last: bool = False,
        multi_hot: str | int | Sequence[int] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        **settings: Any,
    ) -> None:
        given = {"data": data, "batch_size": batch_size, "part": part, "multi_hot": multi_hot}
        self._arguments = DatasetOptions().updated(settings | given, "FileDataset")
        self._given_features = features
        if features is not None:
            self._arguments = _agreeing_with(features, self._arguments)
        if rank is None and world_size is None:
            in_job = dist.is_available() and dist.is_initialized()
            rank, world_size = (dist.get_rank(), dist.get_world_size()) if in_job else (0, 1)
        self._rank, self._world_size = order.checked_rank(rank, world_size)
        self._shuffles = (part == "train" and features is None) if shuffle is None else shuffle
        self._drops_last = drop_last
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # Workers may persist.
        for notice in self._open():
            warnings.warn(notice, stacklevel=2)

    @property
    def num_embeddings(self) -> dict[str, int]:
        """For each key of the sparse features, the rows that its table needs."""
        return dict(zip(self._batcher.keys, self._batcher.table_rows, strict=True))

    @property
    def features(self) -> FittedFeatures:
        """What another FileDataset needs to give values the same ids and scaling. It pickles."""
        return self._features

    @property
    def num_dense(self) -> int:
        return self._batcher.num_dense

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        size = self._arguments.batch_size * self._world_size
        batches, rest = divmod(len(self._arrays["labels"]), size)
        return batches + 1 if rest and not self._drops_last else batches

    def __iter__(self) -> Iterator[Batch]:
        size = self._arguments.batch_size * self._world_size
        seed = self._arguments.seed if self._shuffles else None
        batches = order.batches_of(len(self._arrays["labels"]), size, seed, int(self._epoch))
        first, stride = order.worker_id_and_count()
        for rows in itertools.islice(batches, first, len(self), stride):
            mine = order.share_of(rows, self._rank, self._world_size)
            yield self._batcher.batch(self._arrays, mine)

    def __getstate__(self) -> dict[str, Any]:
        """A worker maps the files itself, and is not sent their content."""
        return {**vars(self), "_arrays": None, "_features": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()
        if self._fingerprint != state["_fingerprint"]:
            raise ValueError(f"{', '.join(self._arguments.data)} changed since it was first read.")

    def _open(self) -> list[str]:
        config, multi_hot = DataConfig.within(self._arguments), self._arguments.multi_hot
        if self._given_features is None:
            prepared, _ = load_prepared(config, lambda *_: None)
            self._features = FittedFeatures(prepared.features, prepared.settings, multi_hot)
            self._arrays = prepared.parts[self._arguments.part]
            self._fingerprint, notices = prepared.fingerprint, prepared.metadata["notices"]
        else:
            self._features, notices = self._given_features, []
            self._arrays, self._fingerprint = encode_files(self._features.transform, config)
        self._batcher = Batcher(self._features.transform, multi_hot)
        return notices


def _agreeing_with(features: FittedFeatures, arguments: DatasetOptions) -> DatasetOptions:
    """Check that the arguments match the fitted features. Only read options may differ."""
    if not isinstance(features, FittedFeatures):
        kind = type(features).__name__
        raise TypeError(f"features is a {kind}. Pass the `features` of another FileDataset.")
    if arguments.part != "train":
        raise InputError("with features=, all rows are read, so there is no part='valid'.")
    fitting = replace(DataConfig.within(arguments), **asdict(ReadOptions()), skip_bad_rows=False)
    settings = asdict(features.settings)
    name = find_conflict(fitting, {"settings": settings})
    if arguments.multi_hot not in (None, features.multi_hot):
        name, settings = "multi_hot", {"multi_hot": features.multi_hot}
    if name:
        raise InputError(
            f"the features were fitted with {name}={settings[name]!r}. Leave that setting out."
        )
    return replace(arguments, multi_hot=features.multi_hot)
