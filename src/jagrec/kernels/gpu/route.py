"""Check a batch's ids while copying them into a route. It is safe whatever the lengths are."""

import triton
import triton.language as tl

from jagrec.kernels.gpu.launching import Value
from jagrec.kernels.gpu.records import (
    FEATURE,
    FIRST_BAG,
    ROWS,
    TABLE,
    TABLE_FIELDS,
    bags_of_program,
)


@triton.jit(do_not_specialize=["id_count", "room", "blocks"])
def route(
    tables: Value,
    lookups: Value,
    key_bags: Value,
    ids: Value,
    source_offsets: Value,
    shifts: Value,
    rows: Value,
    offsets: Value,
    sources: Value,
    is_bad: Value,
    id_count: Value,
    room: Value,
    blocks: Value,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
    WEIGHTED: tl.constexpr,
) -> None:
    """A lookup's id at i in the batch goes to i + its shift. If WEIGHTED, `sources` gets the i."""
    lookup, bags, is_bag = bags_of_program(lookups, blocks, COUNT)
    shift = tl.load(shifts + tl.program_id(0) // blocks)
    bounds = source_offsets + tl.load(key_bags + tl.load(lookup + FEATURE)) + bags
    begins, ends = tl.load(bounds, is_bag, id_count), tl.load(bounds + 1, is_bag, 0)
    tl.store(offsets + tl.load(lookup + FIRST_BAG) + bags + 1, ends + shift, is_bag)
    height = tl.load(tables + tl.load(lookup + TABLE) * TABLE_FIELDS + ROWS)
    first, end = tl.maximum(tl.min(begins), 0), tl.minimum(tl.max(ends), id_count)
    while first < end:
        at = first + tl.arange(0, TILE)
        is_id = (at < end) & (at + shift >= 0) & (at + shift < room)
        found = tl.load(ids + at, is_id, 0).to(tl.int64)
        tl.store(rows + at + shift, found, is_id)
        if WEIGHTED:
            tl.store(sources + at + shift, at, is_id)
        if tl.max(((found < 0) | (found >= height)).to(tl.int32)) > 0:
            tl.store(is_bad, 1)
        first += TILE
