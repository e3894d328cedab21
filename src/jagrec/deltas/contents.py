"""What a module holds, row by row, under any plan: read it, write it, and name its version.

A row's *digest* is a hash of its number, its stored bytes and its id. A tensor's is the sum of its
rows', so it follows a change in the time that the changed rows take.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from jagrec.checkpoint.entries import plain_name
from jagrec.comm.communicator import Communicator
from jagrec.deltas.patches import bytes_of
from jagrec.idmaps.base import IdMap
from jagrec.modules.collection import Collection, collections_of
from jagrec.modules.fused import Fused
from jagrec.modules.id_maps import ManagedCollisionCollection
from jagrec.modules.managed import maps_by_collection
from jagrec.modules.resizing import blank_row
from jagrec.support import torch_compat
from jagrec.support.errors import InputError
from jagrec.support.jit import array_kernel, word_at
from jagrec.support.murmur import finish
from jagrec.tables.configs import DataType, TableConfig, copied_config
from jagrec.tables.offload.sparse import put_rows
from jagrec.tables.offload.window import plain
from jagrec.tables.quantized import encode
from jagrec.tables.sharded import Sharded, pieces_of, row_blocks, runs_of
from jagrec.tables.state_format import torchrec_format
from jagrec.tables.store import TableStore, address_of

_OF_A_MAP = "_managed_collision_modules."


class Rows(NamedTuple):
    numbers: np.ndarray
    values: Tensor  # As they are served.
    ids: np.ndarray
    is_owned: np.ndarray
    digests: np.ndarray


@dataclass(frozen=True)
class Entry:
    """A tensor of a model. One without dimensions counts as one row."""

    tensor: Tensor
    collection: Collection | None = None
    table: int = 0
    maps: ManagedCollisionCollection | None = None  # If the table has an id map.
    data_type: DataType | None = None  # If a table is served as another than its own.

    def __len__(self) -> int:
        return len(self.tensor) if self.tensor.dim() else 1

    @property
    def config(self) -> TableConfig:
        assert self.collection is not None
        return self.collection.configs[self.table]

    @property
    def id_map(self) -> IdMap | None:
        return None if self.maps is None else self.maps.by_table()[self.config.name]

    @property
    def store(self) -> TableStore | None:
        """That of a table whose updates leave marks."""
        store = self.collection.engine.store if isinstance(self.collection, Fused) else None
        return store if store and self.table not in store.dense else None

    def form(self) -> list[Any]:
        if self.collection is None:
            return [str(self.tensor.dtype), *self.tensor.shape]
        kind = self.data_type or self.config.data_type
        return [kind.value, len(self), self.config.embedding_dim]

    def stamp(self) -> tuple[Any, ...]:
        """Return what differs after a change that leaves no marks, unless it went by `.data`."""
        edits = self.tensor.is_inference() or torch_compat.edit_count(self.tensor)
        grows = self.id_map is not None and self.id_map.grows
        places = () if grows else tuple(address_of(piece) for piece, _ in pieces_of(self.tensor))
        return id(self.tensor), edits, places, self.maps and self.maps.calls_alone

    def read(self, comm: Communicator, rows: np.ndarray | None) -> Iterator[Rows]:
        """Yield these rows, or all, a few megabytes at a time. Collective."""
        whole = self.tensor.detach() if self.tensor.dim() else self.tensor.detach().view(1)
        blocks = (np.arange(at[0], at[0] + shape[0]) for at, shape in row_blocks(whole))
        for numbers in blocks if rows is None else runs_of(rows, whole):
            values, blank = _gathered(comm, whole, numbers), np.empty(0, np.uint8)
            if self.collection is not None:
                config = copied_config(
                    self.config, data_type=self.data_type or self.config.data_type
                )
                if config.data_type is not self.config.data_type:
                    values = encode(config, values, int(numbers[0]))
                blank = bytes_of(blank_row(config, values.dtype))[0]
            ids, is_owned = np.zeros(len(numbers), np.int64), np.zeros(len(numbers), bool)
            for own, has in (
                comm.all_gather_object(self.id_map.owners_of(numbers)) if self.id_map else ()
            ):
                ids, is_owned = ids | own, is_owned | has
            _digest(bytes_of(values), blank, numbers, ids, is_owned, digests := np.empty_like(ids))
            yield Rows(numbers, values, ids, is_owned, digests)

    @torch.no_grad()
    def write(self, rows: np.ndarray, values: Tensor) -> None:
        for piece, origin in pieces_of(self.tensor):
            put_rows(piece if piece.dim() else piece.view(1), origin or (0,), rows, values, 0)
        torch.autograd.graph.increment_version(self.tensor)


def names_in(model: nn.Module) -> set[str]:
    """Return the keys of the state_dict that a delta covers. Id maps go with their tables."""
    with torchrec_format(False):
        names = {plain_name(name) for name in model.state_dict() if _OF_A_MAP not in name}
    tensors = _tensors_of(model)
    for name in sorted(names):
        if name not in tensors or hasattr(tensors[name], "to_local") or tensors[name].is_meta:
            raise InputError(
                f"a delta holds parameters and buffers, and '{name}' is none, or is a DTensor, or "
                "is on the meta device."
            )
    return names


def entries_of(
    model: nn.Module, names: set[str], data_types: Mapping[str, DataType]
) -> dict[str, Entry]:
    tables, maps = {}, maps_by_collection(model)
    for collection in collections_of(model).values():
        for t, (config, weight) in enumerate(
            zip(collection.configs, collection.table_weights(), strict=True)
        ):
            own = maps.get(collection)
            own = own if own is not None and config.name in own.by_table() else None
            tables[id(weight)] = Entry(weight, collection, t, own, data_types.get(config.name))
    tensors = _tensors_of(model)
    return {name: tables.get(id(tensors[name]), Entry(tensors[name])) for name in sorted(names)}


def version_of(entries: Mapping[str, Entry], digests: Mapping[str, int]) -> str:
    text = json.dumps([[name, entry.form(), digests[name]] for name, entry in entries.items()])
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def added_up(digests: np.ndarray, start: int = 0) -> int:
    return (start + int(digests.view(np.uint64).sum())) % 2**64


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    parts = (
        model.named_parameters(remove_duplicate=False),
        model.named_buffers(remove_duplicate=False),
    )
    return {plain_name(name): tensor for part in parts for name, tensor in part}


def _gathered(comm: Communicator, tensor: Tensor, rows: np.ndarray) -> Tensor:
    mine = []
    for piece, (first, *column) in pieces_of(tensor):
        start, end = rows.searchsorted([first, first + len(piece)])
        index = torch.from_numpy(rows[start:end] - first).to(piece.device)
        mine.append((start, end, sum(column), plain(piece.index_select(0, index)).cpu()))
    if not isinstance(tensor, Sharded):
        return mine[0][-1]
    whole = torch.empty(len(rows), tensor.size(1), dtype=tensor.dtype, device="cpu")
    for start, end, at, values in (
        one for theirs in comm.all_gather_object(mine) for one in theirs
    ):
        whole[start:end, at : at + values.size(1)] = values
    return whole


@array_kernel("uint8[,] uint8[] int64[] int64[] boolean[] int64[]!")
def _digest(
    values: np.ndarray,
    blank: np.ndarray,
    rows: np.ndarray,
    ids: np.ndarray,
    is_owned: np.ndarray,
    digests: np.ndarray,
) -> None:
    """A row that equals `blank` and has no id gets 0, so that a table's growth adds nothing."""
    width = values.shape[1]
    for i in range(len(rows)):
        row, is_blank = values[i], len(blank) > 0 and not is_owned[i]
        word = finish(finish(np.uint64(2 * rows[i] + 1 + is_owned[i])) + np.uint64(ids[i]))
        for k in range(0, width - 7, 8):
            word = finish(word ^ word_at(row, k))
            is_blank = is_blank and word_at(row, k) == word_at(blank, k)
        for k in range(width // 8 * 8, width):
            word = finish(word ^ np.uint64(row[k]))
            is_blank = is_blank and row[k] == blank[k]
        digests[i] = 0 if is_blank else np.int64(word)
