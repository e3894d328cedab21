"""The numbers that the kernels of any back end multiply by."""

import math
from typing import Any, NamedTuple

import numpy as np


class Factors(NamedTuple):
    """A rule at one step, worked out in float64 and rounded once."""

    lr: Any
    sign: Any
    l2: Any
    decay: Any
    keep: Any  # of the weights, after decoupled decay
    beta1: Any
    beta2: Any
    gain1: Any  # how much of the gradient enters the first moment
    gain2: Any
    unbias1: Any
    unbias2: Any  # of the second moment's root
    eps: Any
    nesterov: Any


def factors_at(rule: Any, step: int, is_adam: bool) -> Factors:
    """`rule` is a Rule, or in a CPU kernel its record."""
    lr = rule.lr / (1 + (step - 1) * rule.lr_decay)
    gain1, unbias1, unbias2 = (1 if step == 1 else 1 - rule.dampening), 1.0, 1.0
    if is_adam:
        gain1 = 1 - rule.beta1
        unbias1 = 1 / (1 - rule.beta1 ** float(step))
        unbias2 = 1 / math.sqrt(1 - rule.beta2 ** float(step))
    return Factors(
        np.float32(lr),
        np.float32(rule.sign),
        np.float32(rule.l2),
        np.float32(rule.decay),
        np.float32(1 - lr * rule.decay),
        np.float32(rule.beta1),
        np.float32(rule.beta2),
        np.float32(gain1),
        np.float32(1 - rule.beta2),
        np.float32(unbias1),
        np.float32(unbias2),
        np.float32(rule.eps),
        rule.nesterov != 0,
    )
