"""One bucket of a sorted map, and what its two kinds of revision share."""

from typing import NamedTuple

import torch
from torch import Tensor

from jagrec.idmaps.policies import Policy

VACANT = 2**63 - 1  # A vacancy sorts last. Its count of 0 tells it from the id of this value.
NO_ROW = -1


class Bucket(NamedTuple):
    """Views of the state, by ascending id. The last entry is the row that all other ids share."""

    ids: Tensor
    rows: Tensor
    counts: Tensor
    last_steps: Tensor


class Revised(NamedTuple):
    rows: Tensor  # Those that have new owners, and any number of NO_ROW.
    tally: Tensor  # How many they are, how many had an owner, and how many this step's ids got.


def apply_filter(policy: Policy, counts: Tensor, seed: int) -> None:
    """Zero the counts of the ids that the policy's filter, if it has one, keeps out."""
    if policy.threshold_filtering_func is not None:
        (was_seen,) = counts.nonzero().T
        with torch.random.fork_rng(devices=[]):  # So that a random filter follows no plan.
            torch.default_generator.manual_seed(seed)
            passes = policy.threshold_filtering_func(counts[was_seen].cpu())[0]
        counts[was_seen] *= passes.to(counts.device)


def scores_at(step: int, policy: Policy, counts: Tensor, steps: Tensor) -> Tensor:
    return policy.scores(counts.double(), (step + 1 - steps).double())
