"""The primitives of kernel formulas, on one row as a Vector."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from jagrec.kernels.cpu.language import Span, Vector, maximum, sqrt, total
from jagrec.kernels.optimizers import OptimizerKind
from jagrec.kernels.optimizers.primitives import jit_formula
from jagrec.support.jit import inlined


class WholeRow(NamedTuple):
    """Where the statistics of a row come from. The flags are constants, and so compiled away."""

    g: Vector
    dim: int  # of its table
    is_cut: bool  # whether the shard lacks columns, so that they are read from statistics[at:]
    only_measures: bool  # whether the shard's share of them is written there
    statistics: Span
    at: int


@functools.cache
def formula_of(kind: OptimizerKind) -> Any:
    primitives = {"sqrt": sqrt, "maximum": maximum, "where": _where}
    statistics = {"gradient_mean_square": _gradient_mean_square, "norms": _norms}
    statistics |= {"norms_with_sum": _norms_with_sum}
    return jit_formula(kind.kernel, inlined, primitives | statistics)


@inlined
def _where(condition: bool, x: Any, y: Any) -> Any:
    return x if condition else y


@inlined
def _gradient_mean_square(whole: WholeRow) -> Any:
    return _statistic(total(whole.g * whole.g), np.float32(whole.dim), whole, 0)


@inlined
def _norms(x: Vector, y: Vector, whole: WholeRow) -> Any:
    first = _statistic(total(x * x), np.float32(1), whole, 0)
    second = _statistic(total(y * y), np.float32(1), whole, 1)
    return math.sqrt(first), math.sqrt(second)


@inlined
def _norms_with_sum(w: Vector, x: Vector, scale: Vector, decay: Any, whole: WholeRow) -> Any:
    one, factor = np.float32(1), total(scale)
    ww, wx = _statistic(total(w * w), one, whole, 1), _statistic(total(w * x), one, whole, 2)
    xx = _statistic(total(x * x), one, whole, 3)
    square = factor * (factor * xx + (decay + decay) * wx) + decay * decay * ww
    return math.sqrt(ww), math.sqrt(max(square, np.float32(0)))


@inlined
def _statistic(sum_of_squares: Any, divisor: Any, whole: WholeRow, index: int) -> Any:
    if whole.only_measures:
        whole.statistics[whole.at + index] = sum_of_squares / whole.dim
    return whole.statistics[whole.at + index] if whole.is_cut else sum_of_squares / divisor
