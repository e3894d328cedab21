"""The primitives of kernel formulas, on a tile of rows, and the code that runs a formula."""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl

from jagrec.kernels.gpu.launching import Value
from jagrec.kernels.gpu.records import STATE0, STATISTICS, STATISTICS_PITCH, WHOLE_DIM
from jagrec.kernels.gpu.tiles import load_tile, store_tile
from jagrec.kernels.optimizers.base import Factors, OptimizerKind
from jagrec.kernels.optimizers.primitives import jit_formula

FACTOR_FIELDS = tl.constexpr(len(Factors._fields))


class WholeRows(NamedTuple):
    """Where the statistics of a tile's rows come from."""

    g: Value
    mask: Value
    dims: Value  # of their tables
    statistics: Value  # pointers
    is_read: Value  # masks for those
    is_written: Value


@functools.cache
def constants_of(kind: OptimizerKind) -> dict[str, Any]:
    """What `apply_formula` is compiled for."""
    names = {"tl": tl, "Value": Value, "sqrt": _sqrt, "maximum": _maximum, "where": _where}
    names |= {"gradient_mean_square": _gradient_mean_square, "norms": _norms}
    return {
        "FORMULA": jit_formula(kind.kernel, triton.jit, names),
        "SLOTS": len(kind.state),
        "PER_ROW": sum(slot.per_row << k for k, slot in enumerate(kind.state)),
    }


@triton.jit
def _sqrt(x: Value) -> Value:
    return tl.sqrt_rn(x)


@triton.jit
def _maximum(x: Value, y: Value) -> Value:
    return tl.maximum(x, y)


@triton.jit
def _where(condition: Value, x: Value, y: Value) -> Value:
    return tl.where(condition, x, y)


@triton.jit
def _gradient_mean_square(whole: Value) -> Value:
    return _mean_square(whole.g, whole, 0)


@triton.jit
def _norms(x: Value, y: Value, whole: Value) -> Value:
    return tl.sqrt_rn(_mean_square(x, whole, 0)), tl.sqrt_rn(_mean_square(y, whole, 1))


@triton.jit
def _mean_square(x: Value, whole: Value, INDEX: tl.constexpr) -> Value:
    share = tl.sum(tl.where(whole.mask, x * x, 0.0), 1) / whole.dims.to(tl.float32)
    tl.store(whole.statistics + INDEX, share, whole.is_written)
    return tl.load(whole.statistics + INDEX, whole.is_read, share)[:, None]


@triton.jit
def apply_formula(
    w: Value,
    g: Value,
    table: Value,
    factors: Value,
    rows: Value,
    own_rows: Value,
    is_row: Value,
    dims: Value,
    mask: Value,
    FORMULA: tl.constexpr,
    SLOTS: tl.constexpr,
    PER_ROW: tl.constexpr,
    ALIGNED: tl.constexpr,
    IS_CUT: tl.constexpr,
    MEASURES: tl.constexpr,
) -> Value:
    """Update the state, and return the new weights. `table` and `factors` point to each row's.

    Bit k of PER_ROW says whether the k-th tensor of state has one value a row.
    """
    columns = ()  # type: Any
    for k in tl.static_range(FACTOR_FIELDS):
        columns += (tl.load(factors + k)[:, None],)
    f = Factors(*columns)
    g = f.sign * g + tl.where(f.l2 != 0, f.l2 * w, 0.0)
    state = ()  # type: Any
    for k in tl.static_range(SLOTS):
        start = tl.load(table + STATE0 + k)
        if PER_ROW >> k & 1:
            state += (load_tile(start + 4 * rows, is_row[:, None], "float32", False),)
        else:
            state += (load_tile(start + 4 * rows * dims, mask, "float32", ALIGNED),)
    statistics = tl.load(table + STATISTICS) + 4 * own_rows * tl.load(table + STATISTICS_PITCH)
    whole = WholeRows(
        g,
        mask,
        tl.load(table + WHOLE_DIM) if IS_CUT else dims,
        statistics.to(tl.pointer_type(tl.float32)),
        is_row & (IS_CUT and not MEASURES),
        is_row & MEASURES,
    )
    new = FORMULA(w, g, state, f, whole)
    if not MEASURES:
        tl.debug_barrier()  # Other warps may have yet to read a value that is written from here on.
        for k in tl.static_range(SLOTS):
            start = tl.load(table + STATE0 + k)
            if PER_ROW >> k & 1:
                store_tile(start + 4 * rows, new[k + 1], is_row[:, None], False)
            else:
                store_tile(start + 4 * rows * dims, new[k + 1], mask, ALIGNED)
    return new[0]
