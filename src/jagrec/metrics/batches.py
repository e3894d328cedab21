"""A batch of predictions and labels, checked for the metrics that will read it."""

import numpy as np
import torch
from torch import Tensor

from jagrec.metrics.groups import Array
from jagrec.metrics.tally import OF_CLASSES, OF_PROBABILITIES, Tally


def checked_batch(
    tally: Tally, predictions: Tensor, labels: Tensor, weights: Tensor | None, groups: Tensor | None
) -> tuple[Array, Array, Array, Array | None]:
    """Check the inputs, and return them as arrays: all [samples] or all [samples, candidates]."""
    p, y = _array("predictions", predictions), _array("labels", labels)
    if p.shape != y.shape:
        if p.size != y.size:
            raise ValueError(f"there are {p.size} predictions, but {y.size} labels.")
        raise ValueError(f"predictions have shape {list(p.shape)}, and labels {list(y.shape)}.")
    w = np.broadcast_to(1.0, y.shape) if weights is None else _like_labels(y, "weights", weights)
    if weights is not None:
        _refuse(w, ~((w >= 0) & np.isfinite(w)), "weight {} is no number from 0 up.")
    if tally.names.intersection(OF_PROBABILITIES):
        message = "prediction {} is no probability. Apply a sigmoid to logits."
        _refuse(p, ~((p >= 0) & (p <= 1)), message)
    _refuse(p, np.isnan(p), "a prediction is {}.")
    if tally.names.intersection(OF_CLASSES):
        _refuse(y, (y != 0) & (y != 1), "label {} is neither 0 nor 1.")
    _refuse(y, ~np.isfinite(y), "a label is {}.")
    if tally.of_groups:
        _refuse(y, y < 0, "label {} is below 0, and so no gain.")
    if groups is not None:
        if not tally.of_groups:
            raise ValueError(
                "groups are for grouped_auc, ndcg@k and hit_rate@k, and none is named."
            )
        if groups.is_floating_point():
            raise TypeError(f"groups is {groups.dtype}, which rounds large ids. Use integers.")
        return p, y, w, _like_labels(y, "groups", groups)
    if tally.of_groups and p.ndim < 2:
        raise ValueError(
            f"{min(tally.of_groups)} needs groups=, or a row of predictions for each group."
        )
    return p, y, w, None


def _array(name: str, tensor: Tensor) -> Array:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}. Give a tensor.")
    if sum(size != 1 for size in tensor.shape[1:]) > 1:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, and at most two dimensions fit.")
    tensor = tensor.detach().cpu()
    if name != "groups" and tensor.dtype != torch.float32:
        tensor = tensor.double()
    width = tensor.shape[1:].numel()
    return (tensor.flatten() if width == 1 else tensor.reshape(len(tensor), width)).numpy()


def _like_labels(labels: Array, name: str, tensor: Tensor) -> Array:
    """Broadcast a value for each label, or for each row of labels, to their shape."""
    values = _array(name, tensor)
    if values.shape not in (labels.shape, labels.shape[:1]):
        raise ValueError(f"there are {values.size} {name}, but {labels.size} labels.")
    return np.broadcast_to(values.T, labels.T.shape).T


def _refuse(values: Array, is_wrong: Array, message: str) -> None:
    if is_wrong.any():
        raise ValueError(message.format(values[is_wrong][0]))
