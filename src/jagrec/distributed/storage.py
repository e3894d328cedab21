"""A checkpoint's folder, as a writer and a reader for torch.distributed.checkpoint.

Its own storage notices no damage, keeps its metadata in a pickle, and copies whole cells. This one
has a safetensors file for each rank and a JSON document, with a checksum for each block of rows.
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

from jagrec import tensor_files
from jagrec.errors import InputError
from jagrec.tables.sharded import copy_overlap, row_blocks, window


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
        cells: dict[str, Any] = {}
        for item in plan.items:
            origin = list(item.index.offset or ())
            cells[f"{item.index.fqn}@{origin}" if any(origin) else item.index.fqn] = item
        pieces: dict[str, Any] = {key: planner.resolve_data(item) for key, item in cells.items()}
        results = []
        with tensor_files.writing(self._file, pieces) as file:
            for key, item in cells.items():
                piece, start = pieces[key].detach(), file.tell()
                blocks = [
                    [shape[0] if shape else 1, tensor_files.write(file, piece[window(at, shape)])]
                    for at, shape in row_blocks(piece)
                ]
                cell = {
                    "origin": list(item.index.offset),
                    "shape": list(piece.shape),
                    "file": self._file.name,
                    "start": start,
                    "rows_and_crc32": blocks,
                }
                results.append(WriteResult(item.index, piece.nbytes, cell))
        return _done(results)

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        for name, whole in metadata.state_dict_metadata.items():
            assert isinstance(whole, dcp.TensorStorageMetadata)
            dtype = str(whole.properties.dtype).removeprefix("torch.")
            self.tensors[name] = {"dtype": dtype, "shape": list(whole.size), "cells": []}
        for result in (result for of_a_rank in results for result in of_a_rank):
            self.tensors[result.index.fqn]["cells"].append(result.storage_data)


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
            cell = self._tensors[name]["cells"][item.storage_index.index]
            wanted = tuple(item.storage_offsets)
            rows = range(wanted[0], wanted[0] + item.lengths[0]) if wanted else range(1)
            for at, block in self._blocks(name, cell, rows):
                if not self._dry_run:
                    copy_overlap(target, wanted, block, at)
        return _done(None)

    def _blocks(
        self, name: str, cell: Any, rows: range
    ) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        path, dtype, rest = (
            self._folder / cell["file"],
            dtype_of(self._tensors[name]),
            cell["shape"][1:],
        )
        first, row_bytes = 0, math.prod(rest) * dtype.itemsize
        with path.open("rb") as file:
            for count, checksum in cell["rows_and_crc32"]:
                if first < rows.stop and first + count > rows.start:
                    data = self._room(count * row_bytes)
                    file.seek(cell["start"] + first * row_bytes)
                    is_whole = file.readinto(data.data) == len(data)
                    if not is_whole or (self._dry_run and zlib.crc32(data.data) != checksum):
                        raise InputError(f"{path} is damaged: the checksum of '{name}' is wrong.")
                    shape = [count, *rest][: len(cell["shape"])]
                    block = torch.from_numpy(data).view(dtype).view(shape)
                    yield (first, *[0] * len(rest))[: len(shape)], block
                first += count

    def _room(self, size: int) -> np.ndarray:
        if size > len(self._buffer):
            self._buffer = np.empty(size, np.uint8)
        return self._buffer[:size]


def dtype_of(entry: Mapping[str, Any]) -> torch.dtype:
    return getattr(torch, entry["dtype"])


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
