"""Matrix products with a dense layer's bias, ReLU and mask, several in one launch.

A *panel* of the right matrix's columns is packed, and then multiplied with six rows of the left at
a time, in registers. Each result is one sum in a fixed order, whichever thread makes it.
"""

import functools
import itertools
import threading
from array import array
from collections.abc import Sequence

import torch

from jagrec.kernels.cpu.compiler import compile_kernel
from jagrec.kernels.cpu.language import (
    TILE,
    Record,
    Span,
    Vector,
    call,
    load,
    multiply_add,
    part,
    prefetch,
    relu_gradient,
    span_at,
    store,
    transpose_tile,
    zeros,
)
from jagrec.kernels.cpu.records import Product
from jagrec.kernels.cpu.threads import count_workers, driver
from jagrec.kernels.memory import allocate
from jagrec.support.jit import inlined, target

_ROWS = 6
_WIDE = 64 if "+avx512f" in target().features else TILE  # So that 6 rows fill most registers.
_DEPTH = 512  # Of a packed panel, which has to stay in L2.
_BAND = (
    48  # Rows of a transposed left matrix that are packed together: whole lines, and whole tiles.
)
_SCRATCH = _DEPTH * (_WIDE + _BAND) + _ROWS * _WIDE
_AHEAD = 16  # Rows between a prefetch and its copy.
_MULTIPLICATIONS_A_BYTE = 8  # In the time that moving a byte takes.
_local = threading.local()


def multiply(products: Sequence[Product]) -> None:
    """Make products that do not depend on each other."""
    work = 0
    for product in products:
        work += product[0] * product[1] * product[2]
    workers = count_workers(work // _MULTIPLICATIONS_A_BYTE)
    if getattr(_local, "workers", 0) < workers:
        (_local.scratch,), _local.workers = (
            allocate([((workers * _SCRATCH,), torch.float32)]),
            workers,
        )
    records = array("q", itertools.chain(*products))
    _multiply.complete(
        2 * workers if workers > 1 else 1,
        workers,
        records.buffer_info()[0],
        len(products),
        *_panel_kernels(),
        _local.scratch,
    )


@functools.cache
def _panel_kernels() -> tuple[int, int]:
    return _panel_kernel(_WIDE), _panel_kernel(TILE)


@driver("int64 int64 int64 int64 float32[]")
def _multiply(
    task: int,
    tasks: int,
    worker: int,
    address: int,
    count: int,
    wide: int,
    narrow: int,
    all_scratch: Span,
) -> bool:
    products = span_at(address, count, "Product")
    scratch = part(all_scratch, worker * _SCRATCH, (worker + 1) * _SCRATCH)
    done = True
    for p in range(count):
        product = products[p]
        # A task gets a run of the tiles, panel after panel. So few panels are packed twice.
        height, width = -(-product.rows // _ROWS), -(-product.columns // TILE)
        low, high = height * width * task // tasks, height * width * (task + 1) // tasks
        column = 0
        while column < product.columns:
            is_wide = product.columns - column >= _WIDE
            each, before = _WIDE // TILE if is_wide else 1, column // TILE * height
            first = min(max(low - before, 0) // each, height) * _ROWS
            end = min(max(high - before, 0) // each * _ROWS, product.rows)
            if first < end:
                done &= call(wide if is_wide else narrow, (product, first, end, column, scratch))
            column += each * TILE
        if product.sums:
            _sum_rows(product, task, tasks)
    return done


@inlined
def _matrix(address: int, rows: int, columns: int, row: int, column: int) -> Span:
    return span_at(address, (rows - 1) * row + (columns - 1) * column + 1, "float32")


@inlined
def _sum_rows(product: Record, task: int, tasks: int) -> None:
    """The left matrix is a transposed one, so its rows are summed side by side."""
    left = _matrix(product.left, product.rows, product.depth, 1, product.left_column)
    tiles = -(-product.rows // TILE)
    first, end = tiles * task // tasks * TILE, min(tiles * (task + 1) // tasks * TILE, product.rows)
    if first < end:
        sums = part(span_at(product.sums, product.rows, "float32"), first, end)
        for m in range(len(sums)):
            sums[m] = 0
        for k in range(product.depth):
            values = part(left, k * product.left_column + first, k * product.left_column + end)
            for m in range(len(sums)):
                sums[m] += values[m]


@inlined
def _pack(product: Record, first: int, depth: int, column: int, width: int, panel: Span) -> None:
    """Copy these rows of the right matrix's panel, with zeros beyond its last column."""
    down, across = product.right_row, product.right_column
    right = _matrix(product.right, product.depth, product.columns, down, across)
    start, count, tiled = first * down + column * across, min(product.columns - column, width), 0
    if count == width and across == 1:
        tiled = depth
        for k in range(depth):
            prefetch(right, start + (k + _AHEAD) * down, width)
            store(panel, k * width, load(right, start + k * down, width))
    elif count == width and down == 1:
        tiled = depth - depth % TILE
        for n in range(0, width, TILE):
            for k in range(0, tiled, TILE):
                transpose_tile(right, start + n * across + k, across, panel, k * width + n, width)
    for k in range(tiled, depth):
        store(panel, k * width, zeros(width))
        for n in range(count):
            panel[k * width + n] = right[start + k * down + n * across]


@functools.cache
def _panel_kernel(width: int) -> int:
    @inlined
    def fetched(source: Span, at: int, count: int, spare: Span) -> Vector:
        if count == width:
            return load(source, at, width)
        for n in range(count):
            spare[n] = source[at + n]
        return load(spare, 0, width)

    def multiply_panel(product: Record, first: int, end: int, column: int, scratch: Span) -> bool:
        down, across, pitch = product.left_row, product.left_column, product.columns
        left = _matrix(product.left, product.rows, product.depth, down, across)
        out = span_at(product.out, product.rows * pitch, "float32")
        passed = span_at(product.passed, product.rows * pitch, "float32")
        band = part(scratch, _DEPTH * width, _DEPTH * (width + _BAND))
        count, spare = (
            min(pitch - column, width),
            part(scratch, _DEPTH * (width + _BAND), len(scratch)),
        )
        bias, blocks = zeros(width), -(-product.depth // _DEPTH)
        if product.bias:
            bias = fetched(span_at(product.bias, pitch, "float32"), column, count, spare)
        for block in range(blocks):
            low = product.depth * block // blocks
            depth = product.depth * (block + 1) // blocks - low
            _pack(product, low, depth, column, width, scratch)
            for m in range(first, end, _ROWS):
                source, at, step = left, m * down + low * across, across
                # A transposed matrix's columns are so far apart that they evict each other.
                within = (m - first) % _BAND
                if down == 1 and across > 2 * _BAND and m - within + _BAND <= product.rows:
                    for k in range(0 if within else depth):
                        prefetch(left, at + (k + _AHEAD) * across, _BAND)
                        prefetch(left, at + (k + _AHEAD) * across + _BAND - 1, 1)
                        store(band, k * _BAND, load(left, at + k * across, _BAND))
                    source, at, step = band, within, _BAND
                last = end - 1 - m  # In place of rows beyond it, that one is computed again.
                d1, d2, d3 = min(1, last) * down, min(2, last) * down, min(3, last) * down
                d4, d5 = min(4, last) * down, min(5, last) * down
                c0 = c1 = c2 = c3 = c4 = c5 = zeros(width)
                for k in range(depth):
                    right = load(scratch, k * width, width)
                    c0 = multiply_add(source[at], right, c0)
                    c1 = multiply_add(source[at + d1], right, c1)
                    c2 = multiply_add(source[at + d2], right, c2)
                    c3 = multiply_add(source[at + d3], right, c3)
                    c4 = multiply_add(source[at + d4], right, c4)
                    c5 = multiply_add(source[at + d5], right, c5)
                    at += step
                store(spare, 0, c0)
                store(spare, width, c1)
                store(spare, 2 * width, c2)
                store(spare, 3 * width, c3)
                store(spare, 4 * width, c4)
                store(spare, 5 * width, c5)
                for i in range(min(_ROWS, last + 1)):
                    at, row = (m + i) * pitch + column, part(spare, i * width, (i + 1) * width)
                    prefetch(out, at + _ROWS * pitch, width)
                    value = load(row, 0, width)
                    value += fetched(out, at, count, row) if block else bias
                    if block == blocks - 1 and product.relu:
                        value = relu_gradient(value, value)  # Unlike a maximum, it keeps a NaN.
                    if block == blocks - 1 and product.passed:
                        prefetch(passed, at + _ROWS * pitch, width)
                        value = relu_gradient(value, fetched(passed, at, count, row))
                    if count == width:
                        store(out, at, value)
                    else:
                        store(row, 0, value)
                        for n in range(count):
                            out[at + n] = row[n]
        return True

    return compile_kernel(multiply_panel, "Product int64 int64 int64 float32[]")
