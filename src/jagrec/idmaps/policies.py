"""How a sorted map scores ids, and the filters that keep some from being scored at all."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# From the counts of the ids seen since the last revision to a mask of those that pass.
Filter = Callable[[Tensor], tuple[Tensor, float | Tensor]]


class Policy:
    threshold_filtering_func: Filter | None

    def _scores(self, counts: Tensor, ages: Tensor) -> Tensor:
        """Of float64 tensors. The lowest lose their rows."""
        raise NotImplementedError


@dataclass
class LFU_EvictionPolicy(Policy):
    """Keeps the ids with the highest counts."""

    threshold_filtering_func: Filter | None = None

    def _scores(self, counts: Tensor, ages: Tensor) -> Tensor:
        return counts


@dataclass
class LRU_EvictionPolicy(Policy):
    """Keeps the ids that were seen last."""

    decay_exponent: float = 1.0
    threshold_filtering_func: Filter | None = None

    def _scores(self, counts: Tensor, ages: Tensor) -> Tensor:
        return -(ages**self.decay_exponent)


@dataclass
class DistanceLFU_EvictionPolicy(Policy):
    """Keeps the ids with the highest count / age ** decay_exponent."""

    decay_exponent: float = 1.0
    threshold_filtering_func: Filter | None = None

    def _scores(self, counts: Tensor, ages: Tensor) -> Tensor:
        return counts / ages**self.decay_exponent


def dynamic_threshold_filter(
    id_counts: Tensor, threshold_skew_multiplier: float = 10.0
) -> tuple[Tensor, Tensor]:
    """Passes counts above this multiple of their mean. Returns the mask and the threshold."""
    threshold = id_counts.sum() * threshold_skew_multiplier / id_counts.numel()
    return id_counts > threshold, threshold


def average_threshold_filter(id_counts: Tensor) -> tuple[Tensor, Tensor]:
    """Passes counts above their mean."""
    return dynamic_threshold_filter(id_counts, 1.0)


def probabilistic_threshold_filter(
    id_counts: Tensor, per_id_probability: float = 0.01
) -> tuple[Tensor, Tensor]:
    """Each occurrence has this chance of getting its id through."""
    draws = torch.rand(id_counts.shape, device=id_counts.device)
    return 1 - (1 - per_id_probability) ** id_counts.double() > draws, draws
