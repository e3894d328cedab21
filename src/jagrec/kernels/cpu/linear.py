"""What a dense layer's backward pass does beside a library's products, in one pass over memory."""

import numpy as np
from torch import Tensor

from jagrec.kernels.cpu.language import TILE, Span, load, part, relu_gradient, store
from jagrec.kernels.cpu.threads import count_workers, driver

BLOCK_ROWS = 64  # Each block has its own column sums, so the threads do not change the rounding.


def finish_gradient(gradient: Tensor, output: Tensor, masked: Tensor, sums: Tensor) -> None:
    """Mask `gradient` by a ReLU's `output`, and sum each block's columns.

    `output` is empty if there is no ReLU, and `masked` then has to be `gradient`. Otherwise it may
    be.
    """
    (blocks, width), workers = sums.shape, count_workers(gradient.nbytes)
    _finish_block.complete(blocks, workers, gradient, output, masked, sums, width)


@driver("float32[] float32[] float32[] float32[] int64")
def _finish_block(
    block: int,
    _blocks: int,
    _worker: int,
    gradient: Span,
    output: Span,
    masked: Span,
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
    return True
