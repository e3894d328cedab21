"""How a sorted map scores ids, and the filters that keep some from being scored at all."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# From the counts of the ids seen since the last revision to a mask of those that pass.
Filter = Callable[[Tensor], tuple[Tensor, float | Tensor]]


class Policy:
    threshold_filtering_func: Filter | None

    def scores(self, counts: Tensor, ages: Tensor) -> Tensor:
        """Return the ids' scores, from float64 tensors. The lowest lose their rows."""
        raise NotImplementedError


@dataclass
class LFU_EvictionPolicy(Policy):
    """An MCH policy that keeps the ids with the highest counts."""

    threshold_filtering_func: Filter | None = None

    def scores(self, counts: Tensor, ages: Tensor) -> Tensor:
        return counts


@dataclass
class LRU_EvictionPolicy(Policy):
    """An MCH policy that keeps the ids that were seen last."""

    decay_exponent: float = 1.0
    threshold_filtering_func: Filter | None = None

    def scores(self, counts: Tensor, ages: Tensor) -> Tensor:
        return -(ages**self.decay_exponent)


@dataclass
class DistanceLFU_EvictionPolicy(Policy):
    """An MCH policy that keeps the ids with the highest count / age ** decay_exponent."""

    decay_exponent: float = 1.0
    threshold_filtering_func: Filter | None = None

    def scores(self, counts: Tensor, ages: Tensor) -> Tensor:
        return counts / ages**self.decay_exponent


def dynamic_threshold_filter(
    id_counts: Tensor, threshold_skew_multiplier: float = 10.0
) -> tuple[Tensor, Tensor]:
    """Admit ids whose count is above this multiple of the mean. Return the mask and threshold."""
    threshold = id_counts.sum() * threshold_skew_multiplier / id_counts.numel()
    return id_counts > threshold, threshold


def average_threshold_filter(id_counts: Tensor) -> tuple[Tensor, Tensor]:
    """Admit ids whose count is above the mean."""
    return dynamic_threshold_filter(id_counts, 1.0)


def probabilistic_threshold_filter(
    id_counts: Tensor, per_id_probability: float = 0.01
) -> tuple[Tensor, Tensor]:
    """Admit each id at random: each of its occurrences has this chance."""
    draws = torch.rand(id_counts.shape, device=id_counts.device)
    return 1 - (1 - per_id_probability) ** id_counts.double() > draws, draws
