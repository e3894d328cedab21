"""Give rows of float32 tensors their initial values, with one launch for any number of tensors."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl

from jagrec.kernels.gpu import launching
from jagrec.kernels.gpu.launching import Value, blocks_of, launch
from jagrec.kernels.gpu.tiles import next_key, shift_right, store_tile, tile_mask
from jagrec.kernels.interface import Fill
from jagrec.support.devices import constant, upload

ADDRESS, DIM, KEY, FIRST_COLUMN, FIELDS = map(tl.constexpr, range(5))


def fill_rows(fills: Sequence[Fill]) -> None:
    """The shards are contiguous, and on one device."""
    device, dims = fills[0].shard.device, [fill.shard.shape[1:].numel() for fill in fills]
    records = [
        (fill.shard.data_ptr(), dim, fill.key, fill.origin[1])
        for fill, dim in zip(fills, dims, strict=True)
    ]
    scalings = [((fill.high - fill.low) / 2**24, fill.low) for fill in fills]
    rows = [
        np.stack([np.full_like(f.rows, i), f.rows, f.targets()], 1) for i, f in enumerate(fills)
    ]
    listed, width = upload(np.concatenate(rows), device), triton.next_power_of_2(max(dims))
    arrays = np.array(records, np.int64), np.array(scalings, np.float32)
    count, at_once = len(listed), max(launching.TILE // width, 1)
    arguments = *(constant(array, device) for array in arrays), listed, count
    launch(fill, blocks_of(count, at_once), *arguments, WIDTH=width, COUNT=at_once)


@triton.jit(do_not_specialize=["count"])
def fill(
    fills: Value,
    scalings: Value,
    listed: Value,
    count: Value,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """kernels/rng.py's fill_uniform, bit for bit. `listed` has each row's fill, row and place."""
    at = tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)
    is_row = at < count
    number = tl.load(listed + 3 * at, is_row, 0)
    record = fills + number * FIELDS
    dims, keys = tl.load(record + DIM), tl.load(record + KEY)
    row_keys = next_key(keys, tl.load(listed + 3 * at + 1, is_row, 0))
    columns = tl.load(record + FIRST_COLUMN)[:, None] + tl.arange(0, WIDTH)[None, :]
    values = shift_right(next_key(row_keys[:, None], columns), 40).to(tl.float32)
    step, low = tl.load(scalings + 2 * number), tl.load(scalings + 2 * number + 1)
    addresses = tl.load(record + ADDRESS) + 4 * dims * tl.load(listed + 3 * at + 2, is_row, 0)
    mask = tile_mask(is_row, dims, WIDTH, False)
    store_tile(addresses, values * step[:, None] + low[:, None], mask, False)
