"""All that a dense layer's backward pass does beside its products, in one pass over memory."""

import numpy as np
from torch import Tensor

from jagrec.kernels.cpu.language import TILE, Span, load, part, relu_gradient, store, transpose_tile
from jagrec.kernels.cpu.threads import count_workers, driver
from jagrec.support.jit import inlined

BLOCK_ROWS = 64  # Each block has its own column sums, so the threads do not change the rounding.


def finish_gradient(
    gradient: Tensor, output: Tensor, masked: Tensor, transposed: Tensor, sums: Tensor
) -> None:
    """Mask `gradient` by a ReLU's `output`, sum each block's columns, and transpose it.

    `output` is empty if there is no ReLU, and `masked` then has to be `gradient`. Otherwise it may
    be. `transposed` is empty if it is not wanted.
    """
    (blocks, width), workers = sums.shape, count_workers(gradient.nbytes)
    _finish_block.complete(blocks, workers, gradient, output, masked, transposed, sums, width)


@driver("float32[] float32[] float32[] float32[] float32[] int64")
def _finish_block(
    block: int,
    _blocks: int,
    _worker: int,
    gradient: Span,
    output: Span,
    masked: Span,
    transposed: Span,
    sums: Span,
    width: int,
) -> bool:
    rows, tiled = len(gradient) // width, width - width % TILE
    first, end = block * BLOCK_ROWS, min((block + 1) * BLOCK_ROWS, rows)
    summed = part(sums, block * width, (block + 1) * width)
    for column in range(width):
        summed[column] = 0
    for row in range(first, end):
        kept = part(masked, row * width, (row + 1) * width)
        if len(output):
            given = part(gradient, row * width, (row + 1) * width)
            passed = part(output, row * width, (row + 1) * width)
            for column in range(0, tiled, TILE):
                values = relu_gradient(load(given, column, TILE), load(passed, column, TILE))
                store(kept, column, values)
            for column in range(tiled, width):
                kept[column] = np.float32(0) if passed[column] <= 0 else given[column]
        for column in range(0, tiled, TILE):
            store(summed, column, load(summed, column, TILE) + load(kept, column, TILE))
        for column in range(tiled, width):
            summed[column] += kept[column]
    if len(transposed):
        _transpose(masked, transposed, first, end, rows, width)
    return True


@inlined
def _transpose(source: Span, target: Span, first: int, end: int, rows: int, width: int) -> None:
    tiled_end, tiled_width = end - (end - first) % TILE, width - width % TILE
    for column in range(0, tiled_width, TILE):
        for row in range(first, tiled_end, TILE):
            transpose_tile(source, row * width + column, width, target, column * rows + row, rows)
    for row in range(first, end):
        for column in range(tiled_width if row < tiled_end else 0, width):
            target[column * rows + row] = source[row * width + column]
