"""Pool bags of rows, and find the gradient of each id's weight."""

import triton
import triton.language as tl

from jagrec.kernels.gpu.launching import Value
from jagrec.kernels.gpu.records import (
    DIM,
    FIRST_BAG,
    MEAN,
    PITCH,
    START,
    STRIDE,
    TABLE,
    TABLE_FIELDS,
    WEIGHT,
    bags_of_program,
)
from jagrec.kernels.gpu.tiles import load_packed_tile, load_tile, store_tile, tile_mask


@triton.jit(do_not_specialize=["vectors", "blocks"])
def pool(
    tables: Value,
    lookups: Value,
    rows: Value,
    offsets: Value,
    per_id: Value,
    vectors: Value,
    blocks: Value,
    ELEMENT: tl.constexpr,
    BITS: tl.constexpr,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    ALIGNED: tl.constexpr,
    AT_ONCE: tl.constexpr,
    WEIGHTED: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """A program sums COUNT bags side by side, each in its order, with AT_ONCE rows in flight.

    `vectors` is an address. BACKWARD, they are gradients, and `per_id` gets those of the weights.
    """
    lookup, bags, is_bag = bags_of_program(lookups, blocks, COUNT)
    table = tables + tl.load(lookup + TABLE) * TABLE_FIELDS
    weight, pitch = tl.load(table + WEIGHT), tl.load(table + PITCH)
    dims = tl.load(table + DIM) + 0 * bags
    bounds = offsets + tl.load(lookup + FIRST_BAG) + bags
    begins, ends = tl.load(bounds, is_bag, 0), tl.load(bounds + 1, is_bag, 0)
    divisors = tl.maximum((ends - begins) * tl.load(table + MEAN), 1).to(tl.float32)
    places = vectors + 4 * (tl.load(lookup + START) + bags * tl.load(lookup + STRIDE))
    whole = tile_mask(is_bag, dims, WIDTH, ALIGNED)
    sums = (
        load_tile(places, whole, "float32", ALIGNED)
        if BACKWARD
        else tl.zeros(whole.shape, tl.float32)
    )

    left = tl.max(ends - begins)
    while left > 0:
        for ahead in tl.static_range(AT_ONCE):
            at = begins + ahead
            is_id = at < ends
            addresses = weight + tl.load(rows + at, is_id, 0) * pitch
            mask = tile_mask(is_id, dims, WIDTH, ALIGNED)
            if ELEMENT == "packed":
                values = load_packed_tile(addresses, is_id, dims, mask, BITS, ALIGNED)
            else:
                values = load_tile(addresses, mask, ELEMENT, ALIGNED)
            if BACKWARD:
                tl.store(per_id + at, tl.sum(values * sums, 1) / divisors, is_id)
            elif WEIGHTED:
                sums += values * tl.load(per_id + at, is_id, 0)[:, None]
            else:
                sums += values
        begins += AT_ONCE
        left -= AT_ONCE
    if not BACKWARD:
        store_tile(places, tl.div_rn(sums, divisors[:, None]), whole, ALIGNED)
