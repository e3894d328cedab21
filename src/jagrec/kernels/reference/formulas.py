"""The update formulas, on whole blocks of rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jagrec.kernels.interface import Hyperparameters, OptimizerKind


def update_rows(
    formula: OptimizerKind,
    rule: Hyperparameters,
    step: int,
    w: Tensor,
    gradient: Tensor,
    state: Sequence[Tensor],
    given: Tensor | None = None,
) -> None:
    """Update the rows `w` [n, dim] and their state in place. `step` counts from 1.

    If `w` has only some columns, `given` [n, 1 or 2] has the statistics of the whole rows.
    """
    lr = rule.lr / (1 + (step - 1) * rule.lr_decay)
    direction = _direction(formula, rule, step, _adjusted(rule, w, gradient), state, given)
    if formula is OptimizerKind.LAMB:
        direction.add_(w, alpha=rule.decay)
        size, pace = w.norm(dim=1, keepdim=True), direction.norm(dim=1, keepdim=True)
        if given is not None:
            size, pace = given.sqrt().split(1, dim=1)
        direction *= torch.where((size > 0) & (pace > 0), size / pace, 1.0)
    elif rule.decay:
        w.mul_(1 - lr * rule.decay)
    w.sub_(direction, alpha=lr)


def sum_squares(
    formula: OptimizerKind,
    rule: Hyperparameters,
    step: int,
    w: Tensor,
    gradient: Tensor,
    state: Sequence[Tensor],
) -> Tensor:
    """These columns' share of the rows' statistics, as sums [n, 1 or 2]. It spoils `state`."""
    vectors = [_adjusted(rule, w, gradient)]
    if formula is OptimizerKind.LAMB:
        direction = _direction(formula, rule, step, vectors[0], state, None)
        vectors = [w, direction.add_(w, alpha=rule.decay)]
    return torch.stack([vector.square().sum(1) for vector in vectors], dim=1)


def _adjusted(rule: Hyperparameters, w: Tensor, gradient: Tensor) -> Tensor:
    g = rule.sign * gradient
    return g.add_(w, alpha=rule.l2) if rule.l2 else g


def _direction(
    formula: OptimizerKind,
    rule: Hyperparameters,
    step: int,
    g: Tensor,
    state: Sequence[Tensor],
    given: Tensor | None,
) -> Tensor:
    match formula:
        case OptimizerKind.SGD:
            return g
        case OptimizerKind.MOMENTUM:
            velocity = state[0].mul_(rule.beta1)
            velocity.add_(g, alpha=1 if step == 1 else 1 - rule.dampening)
            return g + rule.beta1 * velocity if rule.nesterov else velocity
        case OptimizerKind.ADAGRAD | OptimizerKind.ROWWISE_ADAGRAD:
            squares = state[0].add_(_squares(g, state[0], given))
            return g / (_by_row(squares).sqrt() + rule.eps)
        case _:
            first = state[0].mul_(rule.beta1).add_(g, alpha=1 - rule.beta1)
            news = _squares(g, state[1], given)
            second = state[1].mul_(rule.beta2).add_(news, alpha=1 - rule.beta2)
            if formula is OptimizerKind.AMSGRAD:
                second = torch.maximum(state[2], second, out=state[2])
            spread = (_by_row(second) / (1 - rule.beta2**step)).sqrt() + rule.eps
            return first / (1 - rule.beta1**step) / spread


def _squares(g: Tensor, like: Tensor, given: Tensor | None) -> Tensor:
    if like.dim() > 1:
        return g.square()
    return g.square().mean(1) if given is None else given[:, 0]


def _by_row(state: Tensor) -> Tensor:
    return state[:, None] if state.dim() == 1 else state
