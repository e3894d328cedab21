"""All that the metrics need to know of some batches. Tallies add up, across steps and ranks."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from jagrec.metrics.groups import Array, Rankings, Samples, top_k_mask
from jagrec.metrics.score_counts import ScoreCounts

OF_PROBABILITIES = ("log_loss", "ne")
OF_DECISIONS = ("accuracy", "precision", "recall")
OF_CLASSES = (*OF_PROBABILITIES, *OF_DECISIONS, "auc", "auprc", "grouped_auc")
OF_ERRORS = ("mse", "rmse", "mae", "r2")
AT_K = ("ndcg", "hit_rate")
NAMES = (*OF_CLASSES, *OF_ERRORS, "calibration", "ctr", "throughput")
_LEAST_PROBABILITY = np.finfo(np.float64).eps


class Tally:
    """The sums and counts from which the metrics `names` follow."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = set(names)
        self.of_groups = {name for name in self.names if name == "grouped_auc" or "@" in name}
        self.sums: dict[str, float] = defaultdict(float)
        self.scores = ScoreCounts()
        self._grouped: list[Samples] = []  # A group may go on in a later batch, or on another rank.

    @property
    def looks_at_samples(self) -> bool:
        return bool(self.names - self.of_groups - {"throughput"})

    def count(self, p: Array, y: Array, w: Array, groups: Array | None, threshold: float) -> None:
        """Fill an empty tally from one batch. Without `groups`, each row of a matrix is one."""
        if self.looks_at_samples:
            self._count_samples(threshold, *(x.astype(np.float64).ravel() for x in (p, y, w)))
        if not self.of_groups or not p.size:
            return
        if groups is not None:
            self._grouped.append(Samples(*(x.flatten() for x in (groups, p, y, w))))
            return
        depths = [int(name.partition("@")[2] or p.shape[1]) for name in self.of_groups]
        kept = top_k_mask(p, y, max(depths)).nonzero()
        rankings = Rankings(Samples(kept[0], p[kept], y[kept], w[kept]))
        self.sums.update(self._group_sums(rankings, w.mean(1, np.float64)))

    def merge_from(self, other: "Tally") -> None:
        mine, theirs = self.sums["weight"], other.sums["weight"]
        if mine and theirs:  # Deviations from each part's own mean keep a large label's variance.
            gap = self._mean("label") - other._mean("label")
            self.sums["deviation"] += gap**2 * mine * theirs / (mine + theirs)
        for name, value in other.sums.items():
            self.sums[name] += value
        self.scores.merge_from(other.scores)
        self._grouped += other._grouped

    def values(self) -> dict[str, float]:
        sums = self.sums.copy()
        if self._grouped:
            rankings = Rankings(Samples(*map(np.concatenate, zip(*self._grouped, strict=True))))
            for name, value in self._group_sums(rankings, rankings.weights()).items():
                sums[name] += value
        rate = self._mean("label")
        entropy = -sum(share * math.log(share) for share in (rate, 1 - rate) if share > 0)
        by_sorting = {"auc": self.scores.auc, "auprc": self.scores.average_precision}
        return {
            **{name: measure() for name, measure in by_sorting.items() if name in self.names},
            "log_loss": self._mean("log_loss"),
            "ne": ratio(self._mean("log_loss"), entropy),
            "calibration": ratio(sums["prediction"], sums["label"]),
            "ctr": rate,
            "accuracy": self._mean("right"),
            "precision": ratio(sums["found"], sums["taken"]),
            "recall": ratio(sums["found"], sums["label"]),
            "mse": self._mean("squared"),
            "rmse": math.sqrt(self._mean("squared")),
            "mae": self._mean("absolute"),
            "r2": 1 - ratio(sums["squared"], sums["deviation"]),
            "throughput": ratio(sums["timed_samples"], sums["seconds"]),
            **{name: ratio(sums[name], sums[f"weight of {name}"]) for name in self.of_groups},
        }

    def _count_samples(self, threshold: float, p: Array, y: Array, w: Array) -> None:
        terms = {"weight": np.ones_like(y), "label": y, "prediction": p}
        if self.names.intersection(OF_PROBABILITIES):
            terms["log_loss"] = -np.log(np.where(y, p, 1 - p).clip(_LEAST_PROBABILITY))
        if self.names.intersection(OF_DECISIONS):
            taken = p >= threshold
            terms |= {"taken": taken, "found": taken * y, "right": taken == y}
        if self.names.intersection(OF_ERRORS) and w.any():
            spread = y - y[0] - np.average(y - y[0], weights=w)
            terms |= {"squared": (p - y) ** 2, "absolute": abs(p - y), "deviation": spread**2}
        self.sums.update({name: float((w * term).sum()) for name, term in terms.items()})
        self.scores.add(p, y, w)

    def _group_sums(self, rankings: Rankings, weights: Array) -> dict[str, float]:
        sums = {}
        for name in self.of_groups:
            kind, _, k = name.partition("@")
            values = getattr(rankings, kind)(int(k)) if k else rankings.auc()
            known = ~np.isnan(values)
            sums[name] = float((values * weights)[known].sum())
            sums[f"weight of {name}"] = float(weights[known].sum())
        return sums

    def _mean(self, name: str) -> float:
        return ratio(self.sums[name], self.sums["weight"])


def ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan
