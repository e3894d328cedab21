"""The update formulas, for one row: reference/formulas.py, on vectors.

Each takes the row's weights and gradient, updates its state, and returns its new weights.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from jagrec.kernels import factors
from jagrec.kernels.cpu.spans import Span
from jagrec.kernels.cpu.vectors import Vector, load, maximum, sqrt, store, total
from jagrec.kernels.factors import Factors
from jagrec.kernels.interface import OptimizerKind
from jagrec.support.jit import inlined

State = tuple[Span, Span, Span]


class Given(NamedTuple):
    """Statistics of the whole row, for a shard that has only some of its columns."""

    exists: bool  # a constant, so the other branch is compiled away
    first: Any
    second: Any


factors_at = inlined(factors.factors_at)


@inlined
def _mean_square(g: Vector, dim: int, given: Given) -> Any:
    return given.first if given.exists else total(g * g) / np.float32(dim)


def _sgd(
    formula: str, w: Vector, g: Vector, state: State, row: int, dim: int, f: Factors, given: Given
) -> Any:
    return w - f.lr * g


def _momentum(
    formula: str, w: Vector, g: Vector, state: State, row: int, dim: int, f: Factors, given: Given
) -> Any:
    velocity = f.beta1 * load(state[0], row * dim, dim) + f.gain1 * g
    store(state[0], row * dim, velocity)
    return w - f.lr * (g + f.beta1 * velocity if f.nesterov else velocity)


def _adagrad(
    formula: str, w: Vector, g: Vector, state: State, row: int, dim: int, f: Factors, given: Given
) -> Any:
    squares = load(state[0], row * dim, dim) + g * g
    store(state[0], row * dim, squares)
    return w - f.lr * g / (sqrt(squares) + f.eps)


def _rowwise_adagrad(
    formula: str, w: Vector, g: Vector, state: State, row: int, dim: int, f: Factors, given: Given
) -> Any:
    squares = state[0][row] + _mean_square(g, dim, given)
    state[0][row] = squares
    return f.keep * w - f.lr / (math.sqrt(squares) + f.eps) * g


@inlined
def _average(span: Span, row: int, dim: int, beta: float, news: Vector) -> Vector:
    moment = beta * load(span, row * dim, dim) + news
    store(span, row * dim, moment)
    return moment


@inlined
def _adam_direction(first: Vector, second: Vector, f: Factors) -> Vector:
    return f.unbias1 * first / (f.unbias2 * sqrt(second) + f.eps)


def _adam(
    formula: str, w: Vector, g: Vector, state: State, row: int, dim: int, f: Factors, given: Given
) -> Any:
    first = _average(state[0], row, dim, f.beta1, f.gain1 * g)
    second = _average(state[1], row, dim, f.beta2, f.gain2 * g * g)
    return f.keep * w - f.lr * _adam_direction(first, second, f)


def _amsgrad(
    formula: str, w: Vector, g: Vector, state: State, row: int, dim: int, f: Factors, given: Given
) -> Any:
    first = _average(state[0], row, dim, f.beta1, f.gain1 * g)
    second = _average(state[1], row, dim, f.beta2, f.gain2 * g * g)
    largest = maximum(load(state[2], row * dim, dim), second)
    store(state[2], row * dim, largest)
    return f.keep * w - f.lr * _adam_direction(first, largest, f)


def _partial_rowwise_adam(
    formula: str, w: Vector, g: Vector, state: State, row: int, dim: int, f: Factors, given: Given
) -> Any:
    first = _average(state[0], row, dim, f.beta1, f.gain1 * g)
    second = f.beta2 * state[1][row] + f.gain2 * _mean_square(g, dim, given)
    state[1][row] = second
    return f.keep * w - f.lr * f.unbias1 / (f.unbias2 * math.sqrt(second) + f.eps) * first


def _lamb(
    formula: str, w: Vector, g: Vector, state: State, row: int, dim: int, f: Factors, given: Given
) -> Any:
    first = _average(state[0], row, dim, f.beta1, f.gain1 * g)
    second = _average(state[1], row, dim, f.beta2, f.gain2 * g * g)
    direction = _adam_direction(first, second, f) + f.decay * w
    size = math.sqrt(given.first if given.exists else total(w * w))
    pace = math.sqrt(given.second if given.exists else total(direction * direction))
    return w - (f.lr * size / pace if size > 0 and pace > 0 else f.lr) * direction


@inlined
def foresee_lamb(w: Vector, g: Vector, state: State, row: int, dim: int, f: Factors) -> Vector:
    """LAMB's direction, with the state left as it is."""
    first = f.beta1 * load(state[0], row * dim, dim) + f.gain1 * g
    second = f.beta2 * load(state[1], row * dim, dim) + f.gain2 * g * g
    return _adam_direction(first, second, f) + f.decay * w


_FORMULAS = {
    OptimizerKind.SGD: _sgd,
    OptimizerKind.MOMENTUM: _momentum,
    OptimizerKind.ADAGRAD: _adagrad,
    OptimizerKind.ROWWISE_ADAGRAD: _rowwise_adagrad,
    OptimizerKind.ADAM: _adam,
    OptimizerKind.AMSGRAD: _amsgrad,
    OptimizerKind.PARTIAL_ROWWISE_ADAM: _partial_rowwise_adam,
    OptimizerKind.LAMB: _lamb,
}


def apply_formula(
    formula: str, w: Vector, g: Vector, state: State, row: int, dim: int, f: Factors, given: Given
) -> Any:
    """In a kernel, the function for the constant `formula` takes the place of this call."""
    raise TypeError("only a kernel can call apply_formula.")


@overload(apply_formula, inline="always", prefer_literal=True, strict=False)
def _choose_formula(formula: Any, *_: Any) -> Any:
    return _FORMULAS[OptimizerKind(formula.literal_value)]
