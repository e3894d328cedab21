"""A checkpoint's folder, as a writer and a reader for torch.distributed.checkpoint.

Its own storage notices no damage, keeps its metadata in a pickle, and copies whole shards. This one
has a safetensors file for each rank and a JSON document, with a checksum for each block of rows.
Of an offloaded shard it has the touched rows, and how to make the others.
"""

import math
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from jagrec.support import tensor_files
from jagrec.support.errors import InputError
from jagrec.tables.offload.sparse import put_rows
from jagrec.tables.offload.tensor import Offloaded
from jagrec.tables.sharded import copy_overlap, phantom, row_blocks, window


class _NoSetUp:
    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class Writer(_NoSetUp, dcp.StorageWriter):
    """Writes this rank's file. On rank 0, `tensors` then says where everything is."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self.tensors: dict[str, Any] = {}

    def set_up_storage_writer(self, *_: Any, **__: Any) -> None:
        pass

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        shards: dict[str, Any] = {}
        for item in plan.items:
            origin = list(item.index.offset or ())
            shards[f"{item.index.fqn}@{origin}" if any(origin) else item.index.fqn] = item
        pieces: dict[str, Any] = {key: planner.resolve_data(item) for key, item in shards.items()}
        touched = {k: p.touched_rows() for k, p in pieces.items() if isinstance(p, Offloaded)}
        numbers = {f"{key}#rows": torch.from_numpy(rows) for key, rows in touched.items()}
        stored = pieces | {
            key: phantom((len(rows), *pieces[key].shape[1:]), pieces[key].dtype, pieces[key].device)
            for key, rows in touched.items()
        }
        results = []
        with tensor_files.writing(self._file, numbers | stored) as file:
            lists = {
                key: {"start": file.tell(), "crc32": tensor_files.write(file, rows)}
                for key, rows in zip(touched, numbers.values(), strict=True)
            }
            for key, item in shards.items():
                piece, start = pieces[key].detach(), file.tell()
                blocks = (piece[window(*block)] for block in row_blocks(piece))
                if key in touched:
                    blocks = (values for _, values in piece.blocks_of(touched[key]))
                shard = {
                    "origin": list(item.index.offset),
                    "shape": list(piece.shape),
                    "file": self._file.name,
                    "start": start,
                    "rows_and_crc32": [
                        [[*b.shape, 1][0], tensor_files.write(file, b)] for b in blocks
                    ],
                }
                if key in touched:
                    shard |= {"row_numbers": lists[key], "initial": piece.array.initial._asdict()}
                results.append(WriteResult(item.index, piece.nbytes, shard))
        return _done(results)

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        for name, whole in metadata.state_dict_metadata.items():
            assert isinstance(whole, dcp.TensorStorageMetadata)
            dtype = str(whole.properties.dtype).removeprefix("torch.")
            self.tensors[name] = {"dtype": dtype, "shape": list(whole.size), "cells": []}
        for result in (result for of_a_rank in results for result in of_a_rank):
            self.tensors[result.index.fqn]["cells"].append(result.storage_data)
        for name, entry in self.tensors.items():
            initials = [shard.pop("initial", None) for shard in entry["cells"]]
            if any(initial != initials[0] for initial in initials):
                raise ValueError(f"the ranks have filled offloaded '{name}' in different ways.")
            entry |= {"initial": initials[0]} if any(initials) else {}


class Reader(_NoSetUp, dcp.StorageReader):
    """Reads only the blocks that this rank needs. With `dry_run` it checks them, and sets none."""

    def __init__(self, folder: Path, tensors: Mapping[str, Any], dry_run: bool) -> None:
        self._folder, self._tensors, self._dry_run = folder, tensors, dry_run
        self._buffer = np.empty(0, np.uint8)

    def set_up_storage_reader(self, *_: Any, **__: Any) -> None:
        pass

    def read_metadata(self) -> dcp.Metadata:
        return dcp.Metadata(
            {
                name: dcp.TensorStorageMetadata(
                    TensorProperties(dtype_of(whole)),
                    torch.Size(whole["shape"]),
                    [
                        dcp.ChunkStorageMetadata(torch.Size(c["origin"]), torch.Size(c["shape"]))
                        for c in whole["cells"]
                    ],
                )
                for name, whole in self._tensors.items()
            }
        )

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            name, target = item.storage_index.fqn, planner.resolve_tensor(item).detach()
            shard = self._tensors[name]["cells"][item.storage_index.index]
            wanted = tuple(item.storage_offsets)
            rows = range(wanted[0], wanted[0] + item.lengths[0]) if wanted else range(1)
            numbers = self._row_numbers(name, shard) if "row_numbers" in shard else None
            if numbers is not None:
                rows = range(*numbers.searchsorted([rows.start, rows.stop]))
            for at, block in self._blocks(name, shard, rows):
                if self._dry_run:
                    continue
                if numbers is None:
                    copy_overlap(target, wanted, block, at)
                else:
                    put_rows(target, wanted, numbers[at[0] :][: len(block)], block, 0)
        return _done(None)

    def _row_numbers(self, name: str, shard: Any) -> np.ndarray:
        path, listed = self._folder / shard["file"], shard["row_numbers"]
        count = sum(rows for rows, _ in shard["rows_and_crc32"])
        numbers = np.fromfile(path, np.int64, count, offset=listed["start"])
        if len(numbers) != count or zlib.crc32(numbers.data) != listed["crc32"]:
            raise _damaged(path, name)
        return numbers

    def _blocks(
        self, name: str, shard: Any, rows: range
    ) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        path, dtype, rest = (
            self._folder / shard["file"],
            dtype_of(self._tensors[name]),
            shard["shape"][1:],
        )
        first, row_bytes = 0, math.prod(rest) * dtype.itemsize
        with path.open("rb") as file:
            for count, checksum in shard["rows_and_crc32"]:
                if first < rows.stop and first + count > rows.start:
                    data = self._room(count * row_bytes)
                    file.seek(shard["start"] + first * row_bytes)
                    is_whole = file.readinto(data.data) == len(data)
                    if not is_whole or (self._dry_run and zlib.crc32(data.data) != checksum):
                        raise _damaged(path, name)
                    shape = [count, *rest][: len(shard["shape"])]
                    block = torch.from_numpy(data).view(dtype).view(shape)
                    yield (first, *[0] * len(rest))[: len(shape)], block
                first += count

    def _room(self, size: int) -> np.ndarray:
        if size > len(self._buffer):
            self._buffer = np.empty(size, np.uint8)
        return self._buffer[:size]


def dtype_of(entry: Mapping[str, Any]) -> torch.dtype:
    return getattr(torch, entry["dtype"])


def _damaged(path: Path, name: str) -> InputError:
    return InputError(f"{path} is damaged: the checksum of '{name}' is wrong.")


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
