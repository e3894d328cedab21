"""The weights that `jagrec train` starts a DLRM with."""

import torch
from torch import nn

from jagrec.models.dlrm import DLRM

_LINEAR_UNITS = 8
_SCALE = 0.3


@torch.no_grad()
def start_additive(network: DLRM, output: float) -> None:
    """Make it `output` plus one effect for each id, as in logistic regression.

    Small data has few steps, and a random start spends them on finding even that. The dense vector
    starts nearly constant, so its product with an id's vector is that id's effect. A few units of
    the top MLP carry the sum of those, half for each sign. The others join in as they learn.
    """
    *_, bottom = (m for m in network.dense_arch.modules() if isinstance(m, nn.Linear))
    first, *middle, last = (m for m in network.over_arch.modules() if isinstance(m, nn.Linear))
    bottom.weight.mul_(_SCALE)
    bottom.bias.fill_(_SCALE)
    last.bias.fill_(output)
    half = min(_LINEAR_UNITS, *(layer.out_features for layer in (first, *middle))) // 2
    if not half:
        return
    signs = torch.tensor([-1.0] * half + [1.0] * half, device=last.weight.device)
    units, dim, features = len(signs), network.sparse_arch.D, network.sparse_arch.F
    for layer in first, *middle, last:
        layer.weight[:units] = 0
    first.weight[:units, dim : dim + features] = _SCALE * signs[:, None]
    for layer in first, *middle:
        layer.bias[:units] = 0
    for layer in middle:
        layer.weight[:units, :units].fill_diagonal_(1)
    last.weight[0, :units] = signs / half
