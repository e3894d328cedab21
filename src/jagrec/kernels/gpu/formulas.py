"""The update formulas, on a tile of rows: cpu/formulas.py, with a row's factors from its table."""

import triton
import triton.language as tl

from jagrec.kernels.factors import Factors
from jagrec.kernels.gpu.launching import Value
from jagrec.kernels.gpu.records import (
    STATE0,
    STATE1,
    STATE2,
    STATISTICS,
    STATISTICS_PITCH,
    WHOLE_DIM,
)
from jagrec.kernels.gpu.tiles import load_tile, store_tile

_places = list(map(tl.constexpr, range(len(Factors._fields) + 1)))
LR, SIGN, L2, DECAY, KEEP, BETA1, BETA2, GAIN1, GAIN2, UNBIAS1, UNBIAS2, EPS = _places[:12]
NESTEROV, FACTOR_FIELDS = _places[12:]


@triton.jit
def _factor(factors: Value, FIELD: tl.constexpr) -> Value:
    return tl.load(factors + FIELD)[:, None]


@triton.jit
def _mixed(
    places: Value,
    kept: Value,
    news: Value,
    mask: Value,
    ALIGNED: tl.constexpr,
    STORES: tl.constexpr,
) -> Value:
    """The state there times `kept`, plus `news`."""
    state = kept * load_tile(places, mask, "float32", ALIGNED) + news
    if STORES:
        store_tile(places, state, mask, ALIGNED)
    return state


@triton.jit
def _statistic(
    x: Value,
    table: Value,
    own_rows: Value,
    is_row: Value,
    dims: Value,
    INDEX: tl.constexpr,
    IS_CUT: tl.constexpr,
    MEASURES: tl.constexpr,
) -> Value:
    """The mean square of each whole row of x, as a column. MEASURES writes this shard's share."""
    squares = tl.sum(x * x, 1)
    if IS_CUT:
        at = own_rows * tl.load(table + STATISTICS_PITCH) + INDEX
        place = (tl.load(table + STATISTICS) + 4 * at).to(tl.pointer_type(tl.float32))
        if MEASURES:
            tl.store(place, squares / tl.load(table + WHOLE_DIM).to(tl.float32), is_row)
        else:
            squares = tl.load(place, is_row, 0)
    else:
        squares /= dims.to(tl.float32)
    return squares[:, None]


@triton.jit
def apply_formula(
    w: Value,
    g: Value,
    table: Value,
    f: Value,
    rows: Value,
    own_rows: Value,
    is_row: Value,
    dims: Value,
    mask: Value,
    FORMULA: tl.constexpr,
    ALIGNED: tl.constexpr,
    IS_CUT: tl.constexpr,
    MEASURES: tl.constexpr,
) -> Value:
    """Updates the state, and returns the new weights. `table` and `f` point to each row's."""
    STORES: tl.constexpr = not MEASURES
    g = _factor(f, SIGN) * g + tl.where(_factor(f, L2) != 0, _factor(f, L2) * w, 0.0)
    first_at, eps = tl.load(table + STATE0) + 4 * rows * dims, _factor(f, EPS)
    direction = g
    if FORMULA == "momentum":
        velocity = _mixed(first_at, _factor(f, BETA1), _factor(f, GAIN1) * g, mask, ALIGNED, STORES)
        direction = tl.where(_factor(f, NESTEROV) != 0, g + _factor(f, BETA1) * velocity, velocity)
    elif FORMULA == "adagrad":
        direction = g / (tl.sqrt_rn(_mixed(first_at, 1.0, g * g, mask, ALIGNED, STORES)) + eps)
    elif FORMULA == "rowwise_adagrad":
        news = _statistic(g, table, own_rows, is_row, dims, 0, IS_CUT, MEASURES)
        squares = _mixed(
            tl.load(table + STATE0) + 4 * rows, 1.0, news, is_row[:, None], False, STORES
        )
        direction = g / (tl.sqrt_rn(squares) + eps)
    elif FORMULA != "sgd":
        first = _mixed(first_at, _factor(f, BETA1), _factor(f, GAIN1) * g, mask, ALIGNED, STORES)
        state1, beta2, gain2 = tl.load(table + STATE1), _factor(f, BETA2), _factor(f, GAIN2)
        if FORMULA == "partial_rowwise_adam":
            news = gain2 * _statistic(g, table, own_rows, is_row, dims, 0, IS_CUT, MEASURES)
            second = _mixed(state1 + 4 * rows, beta2, news, is_row[:, None], False, STORES)
        else:
            second = _mixed(state1 + 4 * rows * dims, beta2, gain2 * g * g, mask, ALIGNED, STORES)
        if FORMULA == "amsgrad":
            largest_at = tl.load(table + STATE2) + 4 * rows * dims
            second = tl.maximum(load_tile(largest_at, mask, "float32", ALIGNED), second)
            store_tile(largest_at, second, mask, ALIGNED)
        direction = _factor(f, UNBIAS1) * first / (_factor(f, UNBIAS2) * tl.sqrt_rn(second) + eps)
    if FORMULA == "lamb":
        direction = tl.where(mask, direction + _factor(f, DECAY) * w, 0.0)
        size = _statistic(w, table, own_rows, is_row, dims, 0, IS_CUT, MEASURES)
        pace = _statistic(direction, table, own_rows, is_row, dims, 1, IS_CUT, MEASURES)
        direction *= tl.where((size > 0) & (pace > 0), tl.sqrt_rn(size) / tl.sqrt_rn(pace), 1.0)
    else:
        w *= _factor(f, KEEP)
    return w - _factor(f, LR) * direction
