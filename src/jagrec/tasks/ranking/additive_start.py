"""The weights that `jagrec train` starts a DLRM with.

Small data has few steps, and a random start spends them on finding what logistic regression would.
So the network starts as one: a fitted line in the numbers, plus an effect for each id.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from jagrec.data.columns.schema import NUMERIC
from jagrec.data.preparing.prepared import Prepared
from jagrec.models.dlrm import DLRM
from jagrec.tasks.ranking.linear_model import LBFGS
from jagrec.tasks.ranking.objective import Objective

_LINEAR_UNITS = 8
_SCALE = 0.3
# The top MLP's inputs start nearly constant. A unit at the ReLU's kink would have most samples
# there, so a few steps could kill it, and it would blow up the rounding that differs between plans.
_CLEAR_OF_THE_KINK = 1.0
_MOST_FITTED_ROWS, _MOST_FITTED_VALUES = 1 << 15, 1 << 23
_PENALTY = 25.0  # On the squared slopes, against the summed loss. It matters only with few rows.


@torch.no_grad()
def start_additive(network: DLRM, data: Prepared) -> None:
    """Set the MLPs' weights so that the network computes an additive model.

    The dense vector starts nearly constant, so its product with an id's vector is that id's effect.
    A few units of the top MLP carry the sum of the effects, half of them for each sign. The other
    units join in as they learn.
    """
    bottom, top = _linear_layers(network.dense_arch), _linear_layers(network.over_arch)
    first, *middle, last = top
    bottom[-1].weight.mul_(_SCALE)
    bottom[-1].bias.fill_(_SCALE)
    last.bias.fill_(Objective(data.features).targets[0].mean_output)
    half = min(_LINEAR_UNITS, *(layer.out_features for layer in (first, *middle))) // 2
    if not half:
        return
    signs = torch.tensor([-1.0] * half + [1.0] * half, device=last.weight.device)
    units, dim, features = len(signs), network.sparse_arch.D, network.sparse_arch.F
    _pass_through(middle, units)
    first.weight[:units] = last.weight[0] = 0
    first.bias[:units] = _CLEAR_OF_THE_KINK * signs
    first.bias[units:] += _CLEAR_OF_THE_KINK
    last.bias.sub_(_CLEAR_OF_THE_KINK)
    first.weight[:units, dim : dim + features] = _SCALE * signs[:, None]
    last.weight[0, :units] = signs / half
    if data.features.schema.of_kind(NUMERIC) and min(layer.out_features for layer in bottom) > 2:
        slopes, intercept = _fitted_line(data)
        last.bias.fill_(intercept - _CLEAR_OF_THE_KINK)
        slopes = nn.functional.pad(slopes, (0, bottom[0].in_features - len(slopes)))  # For events.
        # Two units of the bottom MLP carry it, since a ReLU passes one sign.
        bottom[0].weight[:2], bottom[0].bias[:2] = _SCALE * torch.stack([slopes, -slopes]), 0
        _pass_through(bottom[1:], 2)
        first.weight[:, :2] = 0
        first.weight[:units, :2] = torch.stack([signs, -signs], 1) / _SCALE


def _fitted_line(data: Prepared) -> tuple[Tensor, float]:
    """Fit slopes on the dense inputs, and an intercept, to evenly spaced training rows.

    Only numeric columns get one. Fitted without the ids, a time or a popularity stands in for them.
    """
    arrays, features = data.parts["train"], data.features
    objective, dense = Objective(features).targets[0], features.dense
    most = min(_MOST_FITTED_ROWS, _MOST_FITTED_VALUES // dense.width)
    rows = np.arange(0, data.rows("train"), math.ceil(data.rows("train") / most))
    inputs = torch.from_numpy(dense.of(arrays["numbers"][rows], arrays["ids"][rows])).double()
    inputs[:, len(features.schema.of_kind(NUMERIC)) :] = 0
    labels = torch.from_numpy(arrays["labels"][rows]).double()
    weights = torch.ones(len(rows))
    if "weights" in arrays:
        weights = torch.from_numpy(arrays["weights"][rows]) / features.weight_mean
    line = torch.zeros(dense.width + 1, dtype=torch.float64, requires_grad=True)
    optimizer = LBFGS([line], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        line.grad = None
        losses = objective.losses(inputs @ line[:-1] + line[-1] + objective.mean_output, labels)
        mean = ((losses * weights).sum() + _PENALTY * line.square().sum()) / len(rows)
        mean.backward()
        return mean

    optimizer.step(loss)
    return line[:-1].float(), line[-1].item() + objective.mean_output


def _linear_layers(module: nn.Module) -> list[nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]


def _pass_through(layers: list[nn.Linear], units: int) -> None:
    for layer in layers:
        layer.weight[:units] = layer.bias[:units] = 0
        layer.weight[:units, :units].fill_diagonal_(1)
