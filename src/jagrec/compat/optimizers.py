"""FBGEMM's names and defaults for the optimizers of tables."""

import enum
from collections.abc import Mapping
from typing import Any

import torch

from jagrec.kernels.optimizers.adagrad import RowWiseAdagrad
from jagrec.kernels.optimizers.adam import PartialRowWiseAdam
from jagrec.kernels.optimizers.lamb import LAMB
from jagrec.modules.fused import OptimizerType
from jagrec.optim.in_backward import Applied


class EmbOptimType(enum.Enum):
    SGD = "sgd"
    EXACT_SGD = "exact_sgd"
    LAMB = "lamb"
    ADAM = "adam"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"


_TYPES: dict[EmbOptimType, OptimizerType] = {
    EmbOptimType.SGD: torch.optim.SGD,
    EmbOptimType.EXACT_SGD: torch.optim.SGD,
    EmbOptimType.LAMB: LAMB,
    EmbOptimType.ADAM: torch.optim.Adam,
    EmbOptimType.EXACT_ADAGRAD: torch.optim.Adagrad,
    EmbOptimType.EXACT_ROWWISE_ADAGRAD: RowWiseAdagrad,
    EmbOptimType.ROWWISE_ADAGRAD: RowWiseAdagrad,
    EmbOptimType.PARTIAL_ROWWISE_ADAM: PartialRowWiseAdam,
}
# These set up a cache, or switch on what jagrec always does.
_NOT_OPTIMIZER_OPTIONS = ("cache_load_factor", "cache_algorithm", "prefetch_pipeline")


def with_fbgemm_defaults(chosen: Applied | None, fused_params: Mapping[str, Any]) -> Applied:
    """Merge a table's optimizer over its sharder's `fused_params`, and over FBGEMM's defaults."""
    options = {k: v for k, v in fused_params.items() if k not in _NOT_OPTIMIZER_OPTIONS}
    kind = _TYPES[options.pop("optimizer", EmbOptimType.EXACT_SGD)]
    if chosen:
        kind, options = chosen.optimizer_type, options | chosen.kwargs
    if not options.pop("stochastic_rounding", True):
        raise ValueError("stochastic_rounding=False is not supported. jagrec always rounds so.")
    rate = options.pop("learning_rate", 0.01)
    options.setdefault("lr", rate)
    betas = options.pop("beta1", 0.9), options.pop("beta2", 0.999)
    if kind in (torch.optim.Adam, PartialRowWiseAdam, LAMB):
        options.setdefault("betas", betas)
    if kind is torch.optim.Adam:
        options.setdefault("decoupled_weight_decay", True)
    options.setdefault("eps", 1e-8)
    if kind is torch.optim.SGD:
        del options["eps"]
    return Applied(kind, options)
