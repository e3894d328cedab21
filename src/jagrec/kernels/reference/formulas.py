"""The update formulas, on whole blocks of rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jagrec.kernels.interface import Formula, Rule


def update_rows(
    formula: Formula, rule: Rule, step: int, w: Tensor, gradient: Tensor, state: Sequence[Tensor]
) -> None:
    """Update the rows `w` [n, dim] and their state in place. `step` counts from 1."""
    g = rule.sign * gradient
    if rule.l2:
        g.add_(w, alpha=rule.l2)
    lr = rule.lr / (1 + (step - 1) * rule.lr_decay)
    direction = _direction(formula, rule, step, g, state)
    if formula is Formula.LAMB:
        direction.add_(w, alpha=rule.decay)
        size, pace = w.norm(dim=1, keepdim=True), direction.norm(dim=1, keepdim=True)
        direction *= torch.where((size > 0) & (pace > 0), size / pace, 1.0)
    elif rule.decay:
        w.mul_(1 - lr * rule.decay)
    w.sub_(direction, alpha=lr)


def _direction(
    formula: Formula, rule: Rule, step: int, g: Tensor, state: Sequence[Tensor]
) -> Tensor:
    match formula:
        case Formula.SGD:
            return g
        case Formula.MOMENTUM:
            velocity = state[0].mul_(rule.beta1)
            velocity.add_(g, alpha=1 if step == 1 else 1 - rule.dampening)
            return g + rule.beta1 * velocity if rule.nesterov else velocity
        case Formula.ADAGRAD | Formula.ROWWISE_ADAGRAD:
            squares = state[0].add_(_squares(g, like=state[0]))
            return g / (_by_row(squares).sqrt() + rule.eps)
        case _:
            first = state[0].mul_(rule.beta1).add_(g, alpha=1 - rule.beta1)
            second = state[1].mul_(rule.beta2).add_(_squares(g, state[1]), alpha=1 - rule.beta2)
            if formula is Formula.AMSGRAD:
                second = torch.maximum(state[2], second, out=state[2])
            spread = (_by_row(second) / (1 - rule.beta2**step)).sqrt() + rule.eps
            return first / (1 - rule.beta1**step) / spread


def _squares(g: Tensor, like: Tensor) -> Tensor:
    return g.square().mean(1) if like.dim() == 1 else g.square()


def _by_row(state: Tensor) -> Tensor:
    return state[:, None] if state.dim() == 1 else state
