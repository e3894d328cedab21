"""A run's optimizers and their learning rates."""

import pkgutil
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from jagrec.distributed.planner import collections_of
from jagrec.modules.fused import Fused
from jagrec.optim.in_backward import apply_optimizer_in_backward, optimizer_applied_to
from jagrec.training.config import TABLE_OPTIMIZERS, TrainConfig
from jagrec.training.dense_optimizers import SGD, Adagrad, Adam

# From zero, Adagrad moves a row by the whole rate at its first use, however little it was wrong.
_FIRST_ACCUMULATOR = 0.003
ADAGRAD_EPS = 1e-8
_LEAST_RATE_SHARE = 1e-4


def table_optimizer(config: TrainConfig) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    assert config.batch_size is not None, "the config must be resolved"
    start = _FIRST_ACCUMULATOR / config.batch_size**2  # A gradient is a mean over the batch.
    own = {"adagrad": {"eps": ADAGRAD_EPS}, "rowwise_adagrad": {"initial_accumulator_value": start}}
    kind = pkgutil.resolve_name(TABLE_OPTIMIZERS[config.table_optimizer])
    return kind, {"lr": config.table_lr, **own.get(config.table_optimizer, {})}


def apply_table_optimizer(model: nn.Module, config: TrainConfig) -> None:
    """Give the config's optimizer to the tables that the model has not given one itself."""
    plain = [part for part in collections_of(model).values() if not isinstance(part, Fused)]
    weights = [weight for part in plain for weight in part.table_weights()]
    if without := [weight for weight in weights if not optimizer_applied_to(weight)]:
        kind, options = table_optimizer(config)
        apply_optimizer_in_backward(kind, without, options)


def dense_optimizer(config: TrainConfig, parameters: Sequence[Tensor]) -> torch.optim.Optimizer:
    if config.optimizer == "adagrad":
        return Adagrad(parameters, lr=config.lr, eps=ADAGRAD_EPS)
    if config.optimizer == "sgd":
        return SGD(parameters, lr=config.lr)
    return Adam(parameters, lr=config.lr, betas=(0.9, 0.999), eps=1e-8)


def rate_share(config: TrainConfig, steps_done: int) -> float:
    """Return the share of the full rates: a linear warm-up, a plateau and a quadratic decay."""
    share = min((steps_done + 1) / (config.warmup_steps or 1), 1)
    if config.decay_steps:
        left = 1 - (steps_done - (config.decay_start or 0)) / config.decay_steps
        share *= max(min(max(left, 0), 1) ** 2, _LEAST_RATE_SHARE)
    return share
