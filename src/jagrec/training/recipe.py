"""From settings to a network, its optimizers and their rates, for `train` and `bench train`."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from jagrec.models.dlrm import DLRM
from jagrec.optim.row_optimizers import RowWiseAdagrad
from jagrec.serving.tabular_model import Architecture
from jagrec.support import torch_compat
from jagrec.support.errors import InputError
from jagrec.training.config import TrainConfig

# From zero, Adagrad moves a row by the whole rate at its first use, however little it was wrong.
_FIRST_ACCUMULATOR = 0.003
ADAGRAD_EPS = 1e-8
_LEAST_RATE_SHARE = 1e-4


def architecture_of(config: TrainConfig, keeps_ids: bool) -> Architecture:
    return Architecture(
        config.model,
        config.embedding_dim,
        config.bottom_layers,
        config.top_layers,
        config.multi_hot,
        config.id_map if keeps_ids else None,
        config.ttl,
        config.eviction_interval,
        config.cross_layers,
        config.cross_rank,
        config.table_dtype,
        config.projection_layers,
        config.projection_vectors,
    )


def table_optimizer(config: TrainConfig) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    assert config.batch_size is not None, "the config must be resolved"
    if config.table_optimizer == "sgd":
        return torch.optim.SGD, {"lr": config.table_lr}
    if config.table_optimizer == "adagrad":
        return torch.optim.Adagrad, {"lr": config.table_lr, "eps": ADAGRAD_EPS}
    start = _FIRST_ACCUMULATOR / config.batch_size**2  # A gradient is a mean over the batch.
    return RowWiseAdagrad, {"lr": config.table_lr, "initial_accumulator_value": start}


def dense_optimizer(config: TrainConfig, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    """Fused: one pass over each parameter and its state."""
    held = list(parameters)
    if config.optimizer == "adagrad":  # PyTorch has fused it for CPUs only.
        return torch.optim.Adagrad(held, config.lr, eps=ADAGRAD_EPS, fused=held[0].is_cpu or None)
    kind = torch.optim.SGD if config.optimizer == "sgd" else torch.optim.Adam
    return kind(held, config.lr, fused=True)


def rate_share(config: TrainConfig, steps_done: int) -> float:
    """Of the full rates: up in a line, level, and down in a parabola."""
    share = min((steps_done + 1) / (config.warmup_steps or 1), 1)
    if config.decay_steps:
        left = 1 - (steps_done - (config.decay_start or 0)) / config.decay_steps
        share *= max(min(max(left, 0), 1) ** 2, _LEAST_RATE_SHARE)
    return share


def compile_network(network: DLRM, config: TrainConfig, ranks: int) -> None:
    """In place. Exchanges, id maps and loss scaling all come between the tables and the MLPs."""
    compiler = os.environ.get("CXX") or {"win32": "cl", "darwin": "clang++"}.get(
        sys.platform, "g++"
    )
    if next(network.over_arch.parameters()).is_cpu and not shutil.which(compiler):
        raise InputError(f"--compile needs the C++ compiler {compiler}. Install it, or set CXX.")
    has_maps = hasattr(network.sparse_arch.embedding_bag_collection, "id_maps")
    is_whole = ranks == 1 and not has_maps and config.precision != "fp16"
    for part in (
        [network] if is_whole else [network.dense_arch, network.inter_arch, network.over_arch]
    ):
        # Inductor would otherwise drop the roundings that stand for a precision.
        part.compile(fullgraph=True, dynamic=True, options={"emulate_precision_casts": True})


@contextlib.contextmanager
def explaining_compiler(config: TrainConfig) -> Iterator[None]:
    """It runs within the first step, and may lack Python's headers or a folder to write to."""
    failures = torch_compat.compiler_failures() if config.compile else ()
    try:
        yield
    except failures as error:
        lines = str(error).splitlines()
        cause = next((line for line in lines if "error:" in line), lines[0]).strip()
        raise InputError(f"--compile failed: {cause}. Mend that, or leave it out.") from None
