"""The files of a checkpoint: a safetensors file for each rank, and where each shard is in them.

torch.distributed.checkpoint's storage notices no damage, keeps its metadata in a pickle, and copies
whole shards. This one has a JSON entry for each shard, with a checksum for each block of rows. Of
an offloaded shard it stores the touched rows, and how to make the others.
"""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagrec.support import tensor_files
from jagrec.support.errors import InputError
from jagrec.tables.offload.sparse import put_rows, restart
from jagrec.tables.offload.store import Initial
from jagrec.tables.offload.tensor import Offloaded
from jagrec.tables.sharded import Origin, copy_overlap, phantom, pieces_of, row_blocks, window

ShardKey = tuple[str, Origin]  # A tensor's name, and where in that tensor the shard starts.
Entry = dict[str, Any]  # A tensor's or a shard's part of the JSON document.


def local_shards(tensor: Any) -> list[tuple[Tensor, Origin]]:
    """Return what this rank holds of an ordinary tensor, a sharded table or a DTensor."""
    if hasattr(tensor, "to_local"):
        (chunk,) = tensor.__create_chunk_list__()
        return [(tensor.to_local().detach(), tuple(chunk.offsets))]
    return pieces_of(tensor)


def write_shards(path: Path, shards: Mapping[ShardKey, Tensor]) -> list[tuple[str, Entry]]:
    """Write one rank's file. Return the name and the entry of each shard."""
    keys = {(name, at): f"{name}@{list(at)}" if any(at) else name for name, at in shards}
    touched = {key: p.touched_rows() for key, p in shards.items() if isinstance(p, Offloaded)}
    stored = {f"{keys[key]}#rows": torch.from_numpy(rows) for key, rows in touched.items()}
    for key, piece in shards.items():
        shape = (len(touched[key]), *piece.shape[1:]) if key in touched else None
        stored[keys[key]] = phantom(shape, piece.dtype, piece.device) if shape else piece
    entries = []
    with tensor_files.writing(path, stored) as file:
        row_lists = {
            key: {"start": file.tell(), "crc32": tensor_files.write(file, torch.from_numpy(rows))}
            for key, rows in touched.items()
        }
        for key, piece in shards.items():
            name, origin = key
            entry: Entry = {"origin": list(origin), "shape": list(piece.shape)}
            entry |= {"file": path.name, "start": file.tell()}
            blocks = (piece[window(*block)] for block in row_blocks(piece))
            if isinstance(piece, Offloaded):
                blocks = (values for _, values in piece.blocks_of(touched[key]))
                entry |= {"row_numbers": row_lists[key], "initial": piece.array.initial._asdict()}
            written = [[[*block.shape, 1][0], tensor_files.write(file, block)] for block in blocks]
            entries.append((name, entry | {"rows_and_crc32": written}))
    return entries


def index_shards(wholes: dict[str, Entry], shards: Iterable[tuple[str, Entry]]) -> dict[str, Entry]:
    """Put all ranks' shards into the entries of their tensors, and return those."""
    for name, shard in shards:
        wholes[name].setdefault("cells", []).append(shard)
    for name, whole in wholes.items():
        initials = [shard.pop("initial", None) for shard in whole["cells"]]
        if any(initial != initials[0] for initial in initials):
            raise ValueError(f"the ranks have filled offloaded '{name}' in different ways.")
        if initials[0]:
            whole["initial"] = initials[0]
    return wholes


def read_tensor(folder: Path, name: str, whole: Entry, target: Tensor, dry_run: bool) -> None:
    """Read the blocks that this rank needs into `target`. A dry run only checks them."""
    if not dry_run and "initial" in whole:
        restart(target, Initial(**whole["initial"]))
    dtype = getattr(torch, whole["dtype"])
    for piece, origin in local_shards(target):
        for shard in whole["cells"]:
            at = tuple(shard["origin"])
            spans = zip(origin, piece.shape, at, shard["shape"], strict=True)
            if not all(max(a, b) < min(a + m, b + n) for a, m, b, n in spans):
                continue
            # The wanted rows, by their place among those that the shard stores.
            rows = range(origin[0] - at[0], origin[0] - at[0] + len(piece)) if at else range(1)
            numbers = _row_numbers(folder, name, shard) if "row_numbers" in shard else None
            if numbers is not None:
                rows = range(*numbers.searchsorted([rows.start, rows.stop]))
            for first, block in _blocks(folder, name, shard, dtype, rows, checks=dry_run):
                if dry_run:
                    continue
                if numbers is None:
                    copy_overlap(piece, origin, block, (at[0] + first, *at[1:]) if at else ())
                else:
                    block_rows = at[0] + numbers[first : first + len(block)]
                    put_rows(piece, origin, block_rows, block, sum(at[1:]))


def _row_numbers(folder: Path, name: str, shard: Entry) -> np.ndarray:
    path, listed = folder / shard["file"], shard["row_numbers"]
    count = sum(rows for rows, _ in shard["rows_and_crc32"])
    numbers = np.fromfile(path, np.int64, count, offset=listed["start"])
    if len(numbers) != count or zlib.crc32(numbers.data) != listed["crc32"]:
        raise _damaged(path, name)
    return numbers


def _blocks(
    folder: Path, name: str, shard: Entry, dtype: torch.dtype, rows: range, checks: bool
) -> Iterator[tuple[int, Tensor]]:
    """Yield the first row and the values of each block that has any of `rows`, in one buffer."""
    path, rest, first = folder / shard["file"], shard["shape"][1:], 0
    row_bytes = math.prod(rest) * dtype.itemsize
    most_rows = max((count for count, _ in shard["rows_and_crc32"]), default=0)
    buffer = np.empty(most_rows * row_bytes, np.uint8)
    with path.open("rb") as file:
        for count, checksum in shard["rows_and_crc32"]:
            if first < rows.stop and first + count > rows.start:
                data = buffer[: count * row_bytes]
                file.seek(shard["start"] + first * row_bytes)
                is_whole = file.readinto(data.data) == len(data)
                if not is_whole or (checks and zlib.crc32(data.data) != checksum):
                    raise _damaged(path, name)
                shape = [count, *rest][: len(shard["shape"])]
                yield first, torch.from_numpy(data).view(dtype).view(shape)
            first += count


def _damaged(path: Path, name: str) -> InputError:
    return InputError(f"{path} is damaged: the checksum of '{name}' is wrong.")
