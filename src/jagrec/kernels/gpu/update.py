"""Update each distinct row once: list the uses of rows, sort them, and sum each row's run.

A run is summed in pieces, counted from its start, so a hot row's are summed side by side. The order
of all additions follows from the batch alone, and nothing is atomic.
"""

import triton
import triton.language as tl

from jagrec.kernels.gpu.formulas import FACTOR_FIELDS, apply_formula
from jagrec.kernels.gpu.launching import Value
from jagrec.kernels.gpu.records import (
    BASE,
    DIM,
    FIRST_BAG,
    FIRST_COLUMN,
    FIRST_ROW,
    KEY,
    MEAN,
    PITCH,
    ROW_OF,
    START,
    STRIDE,
    TABLE,
    TABLE_FIELDS,
    VARIANT,
    WEIGHT,
    bags_of_program,
)
from jagrec.kernels.gpu.tiles import load_tile, next_key, store_rounded_tile, store_tile, tile_mask


@triton.jit(do_not_specialize=["gradients", "blocks"])
def list_uses(
    tables: Value,
    lookups: Value,
    rows: Value,
    offsets: Value,
    weights: Value,
    keys: Value,
    places: Value,
    scales: Value,
    table_of: Value,
    gradients: Value,
    blocks: Value,
    COUNT: tl.constexpr,
    AT_ONCE: tl.constexpr,
    WEIGHTED: tl.constexpr,
) -> None:
    """For each id: its row among all tables', its gradient's address and factor, and its table."""
    lookup, bags, is_bag = bags_of_program(lookups, blocks, COUNT)
    number = tl.load(lookup + TABLE)
    table = tables + number * TABLE_FIELDS
    bounds = offsets + tl.load(lookup + FIRST_BAG) + bags
    begins, ends = tl.load(bounds, is_bag, 0), tl.load(bounds + 1, is_bag, 0)
    share = tl.div_rn(1.0, tl.maximum((ends - begins) * tl.load(table + MEAN), 1).to(tl.float32))
    place = gradients + 4 * (tl.load(lookup + START) + bags * tl.load(lookup + STRIDE))
    at, left = begins[:, None] + tl.arange(0, AT_ONCE)[None, :], tl.max(ends - begins)
    while left > 0:
        is_id = at < ends[:, None]
        tl.store(keys + at, tl.load(table + BASE) + tl.load(rows + at, is_id, 0), is_id)
        tl.store(places + at, place[:, None], is_id)
        scale = share[:, None] * (tl.load(weights + at, is_id, 0) if WEIGHTED else 1)
        tl.store(scales + at, scale, is_id)
        tl.store(table_of + at, number, is_id)
        at += AT_ONCE
        left -= AT_ONCE


@triton.jit
def _rows_at(
    tables: Value,
    keys: Value,
    order: Value,
    table_of: Value,
    at: Value,
    count: Value,
    variant: Value,
) -> Value:
    """Of these sorted uses: the key and the table's number, and whether that has this variant."""
    key = tl.load(keys + at, at < count, -1)
    number = tl.load(table_of + tl.load(order + at, key >= 0, 0), key >= 0, 0).to(tl.int64)
    return key, number, (key >= 0) & (tl.load(tables + number * TABLE_FIELDS + VARIANT) == variant)


@triton.jit
def _holds(keys: Value, at: Value, count: Value, key: Value, is_open: Value) -> Value:
    return is_open & (tl.load(keys + at, is_open & (at >= 0) & (at < count), -1) == key)


@triton.jit
def _sum_piece(
    keys: Value,
    order: Value,
    places: Value,
    scales: Value,
    at: Value,
    count: Value,
    key: Value,
    is_open: Value,
    dims: Value,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> Value:
    sums, end = tl.zeros([at.shape[0], WIDTH], tl.float32), at + PIECE
    while tl.max(is_open.to(tl.int32)) > 0:
        use, mask = tl.load(order + at, is_open, 0), tile_mask(is_open, dims, WIDTH, ALIGNED)
        gradient = load_tile(tl.load(places + use, is_open, 0), mask, "float32", ALIGNED)
        sums += tl.load(scales + use, is_open, 0)[:, None] * gradient
        at += 1
        is_open = _holds(keys, at, count, key, is_open & (at < end))
    return sums


@triton.jit(do_not_specialize=["count", "variant"])
def sum_later_pieces(
    tables: Value,
    keys: Value,
    order: Value,
    places: Value,
    scales: Value,
    table_of: Value,
    partials: Value,
    run_starts: Value,
    count: Value,
    variant: Value,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    PIECE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Sum the pieces that are not the first of their run into `partials`.

    At most one starts in each stretch of PIECE uses. It belongs to the run of the stretch's
    first use, which `run_starts` has the start of.
    """
    stretches = tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)
    first = stretches * PIECE
    key, number, is_open = _rows_at(tables, keys, order, table_of, first, count, variant)
    start = tl.load(run_starts + stretches, is_open, 0)
    at = start + (first - start + PIECE - 1) // PIECE * PIECE
    is_open = _holds(keys, at, count, key, is_open & (start < first))
    dims = tl.load(tables + number * TABLE_FIELDS + DIM)
    sums = _sum_piece(
        keys, order, places, scales, at, count, key, is_open, dims, WIDTH, PIECE, ALIGNED
    )
    tl.store(
        partials + stretches[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], sums, is_open[:, None]
    )


@triton.jit(do_not_specialize=["count", "variant"])
def update_rows(
    tables: Value,
    keys: Value,
    order: Value,
    places: Value,
    scales: Value,
    table_of: Value,
    partials: Value,
    factors: Value,
    steps: Value,
    count: Value,
    variant: Value,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    PIECE: tl.constexpr,
    ALIGNED: tl.constexpr,
    ELEMENT: tl.constexpr,
    FORMULA: tl.constexpr,
    SLOTS: tl.constexpr,
    PER_ROW: tl.constexpr,
    IS_CUT: tl.constexpr,
    MEASURES: tl.constexpr,
) -> None:
    """The first use of each row updates it."""
    at = tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)
    key, number, is_row = _rows_at(tables, keys, order, table_of, at, count, variant)
    is_row = is_row & ~_holds(keys, at - 1, count, key, is_row)
    table = tables + number * TABLE_FIELDS
    dims = tl.load(table + DIM)
    g = _sum_piece(keys, order, places, scales, at, count, key, is_row, dims, WIDTH, PIECE, ALIGNED)
    is_open = _holds(keys, at + PIECE, count, key, is_row)
    while tl.max(is_open.to(tl.int32)) > 0:
        at += PIECE
        partial = partials + (at // PIECE)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
        g += tl.load(partial, is_open[:, None], 0)
        is_open = _holds(keys, at + PIECE, count, key, is_open)

    rows = key - tl.load(table + BASE)
    row_of = tl.load(table + ROW_OF)
    listed = tl.load((row_of + 8 * rows).to(tl.pointer_type(tl.int64)), is_row & (row_of != 0), 0)
    own_rows = tl.where(row_of != 0, listed, rows)
    addresses = tl.load(table + WEIGHT) + rows * tl.load(table + PITCH)
    mask = tile_mask(is_row, dims, WIDTH, ALIGNED)
    w, f = load_tile(addresses, mask, ELEMENT, ALIGNED), factors + number * FACTOR_FIELDS
    w = apply_formula(
        w, g, table, f, rows, own_rows, is_row, dims, mask,
        FORMULA, SLOTS, PER_ROW, ALIGNED, IS_CUT, MEASURES,
    )  # fmt: skip
    if not MEASURES:
        if ELEMENT == "float32":
            store_tile(addresses, w, mask, ALIGNED)
        else:
            step_keys = next_key(tl.load(table + KEY), tl.load(steps + number))
            row_keys = next_key(step_keys, tl.load(table + FIRST_ROW) + own_rows)
            first_columns = tl.load(table + FIRST_COLUMN)
            store_rounded_tile(addresses, w, mask, row_keys, first_columns, ELEMENT, ALIGNED)
