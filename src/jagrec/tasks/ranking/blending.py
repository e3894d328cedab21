"""The linear member of a `CrossStats`, and its share of the prediction.

It errs in other ways than the network does, most of all with few rows and on new ids.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagrec.data.batch import Batch
from jagrec.distributed.batches import move_batch
from jagrec.models.cross_stats.encoder import Encoder
from jagrec.models.cross_stats.network import CrossStats
from jagrec.tasks.ranking.linear_model import Design, answers_in, fit
from jagrec.tasks.ranking.objective import Target
from jagrec.tasks.ranking.samples import Sampling
from jagrec.tasks.ranking.statistics import Statistics

_PENALTIES = 100.0, 10.0, 1.0
_CROSS_VALUE = 0.3  # In place of 1, which gives a cross's cells a higher penalty.
_FITTED_ROWS, _FITTED_VALUES, _VALIDATION_ROWS = 1 << 18, 1 << 24, 1 << 13
_USUAL_SHARE, _PULL, _NEWTON_STEPS = 0.3, 8.0, 4
_PULL_OF_EARLIER, _MOST_SHIFT = 100.0, 0.1


class Earlier(NamedTuple):
    """What an update goes on from."""

    fitted: Mapping[str, Tensor]  # In today's layout, without today's rows.
    penalties: list[float]
    rows: int


class Blending:
    """Fits the linear model into `statistics.fitted`, with the penalty that validates best."""

    def __init__(
        self,
        sampling: Sampling,
        statistics: Statistics,
        targets: list[Target],
        earlier: Earlier | None = None,
    ) -> None:
        self._sampling, self._statistics, self._targets = sampling, statistics, targets
        self._earlier = earlier
        self._encoder = encoder = Encoder(dict(statistics.fitted))
        some = self._sampling.every("train", math.ceil(sampling.count("train") / _VALIDATION_ROWS))
        ids = len(some.sparse_features.values()) // len(some.labels)
        most = min(_FITTED_ROWS, _FITTED_VALUES // (len(encoder.slopes) + encoder.num_groups + ids))
        self._stride = math.ceil(sampling.count("train") / most)
        self._valid = self._sampling.every(
            "valid", math.ceil(sampling.count("valid") / _VALIDATION_ROWS)
        )
        self._answers = [tuple(map(torch.from_numpy, pair)) for pair in answers_in([self._valid])]
        batches = [self._sampling.every("train", self._stride)]
        if earlier is not None:
            self.penalties = earlier.penalties
            self._go_on(encoder, batches)
            return
        design, cells = self._design(batches)
        held = self._design([self._valid], cells)[0]
        self.penalties, fits = [], []
        for target, answers, (labels, weights) in zip(
            targets, answers_in(batches), self._answers, strict=True
        ):
            start, best = np.zeros(len(encoder.slopes) + len(cells)), (math.inf, _PENALTIES[0])
            fits.append(start)
            for penalty in _PENALTIES:
                (start,) = fit(design, start, target, *answers, [penalty])
                outputs = torch.from_numpy(held.times(start) + target.mean_output)
                if (loss := float((target.losses(outputs, labels) * weights).sum())) > best[0]:
                    break
                best, fits[-1] = (loss, penalty), start
            self.penalties.append(best[1])
        self._store(encoder, fits, cells)

    def refit(self, encoder: Encoder) -> None:
        """Fit it again, with the held-out rows."""
        batches = [self._sampling.every(use, self._stride) for use in ("train", "refit")]
        if self._earlier is not None:
            self._go_on(encoder, batches)
            return
        design, cells = self._design(batches)
        start = np.zeros(len(encoder.slopes) + len(cells))
        parts = zip(self._targets, answers_in(batches), self.penalties, strict=True)
        fits = [
            fit(design, start, target, *answers, [penalty])[0] for target, answers, penalty in parts
        ]
        self._store(encoder, fits, cells)

    def _go_on(self, encoder: Encoder, batches: Sequence[Batch]) -> None:
        """Fit the weights that these rows have, near the earlier ones. The others stay."""
        assert self._earlier is not None
        (design, cells), (before, _, rows) = self._design(batches), self._earlier
        first = len(encoder.slopes)
        squares = design._replace(dense=design.dense**2, values=design.values**2)
        # The earlier rows' inputs are taken to be like these, except that cells have counted them.
        sums = squares.transposed_times(
            np.full(len(design.dense), rows / len(design.dense)), first + len(cells)
        )
        effects = torch.cat([before["effects"], before["item_effects"]]).numpy()
        is_cell, values = cells < len(before["effects"]), self._values[cells]
        fits = []
        for i, (target, answers) in enumerate(zip(self._targets, answers_in(batches), strict=True)):
            start = np.r_[before["slopes"][:, i].numpy(), effects[cells, i] / values].astype(float)
            start[first - 1] -= target.mean_output
            own = sums[first:] * (start[first:] != 0)
            own[is_cell] = before["sums"].numpy()[cells[is_cell], i] * values[is_cell] ** 2
            held = np.r_[sums[:first], own] / self._stride
            fits += fit(design, start, target, *answers, [self.penalties[i]], held)
        self._store(encoder, fits, cells, effects.copy())

    def shares_for(self, network: CrossStats) -> Tensor:
        """Return the linear model's share that does best on the validation rows. Collective."""
        batch = move_batch(self._valid, network.encoder.blend.device)
        deep, linear = network.members(batch.dense_features, batch.sparse_features)
        assert linear is not None
        columns = deep.cpu().double().unbind(1), (linear - deep).cpu().double().unbind(1)
        shares = []
        usuals, pull = [_USUAL_SHARE] * len(self._targets), _PULL
        if self._earlier is not None:
            usuals, pull = self._earlier.fitted["blend"].tolist(), _PULL_OF_EARLIER
        for target, (labels, weights), usual, outputs, gaps in zip(
            self._targets, self._answers, usuals, *columns, strict=True
        ):
            share = usual  # Few rows move it little.
            for _ in range(_NEWTON_STEPS):
                found = target.predictions(outputs + share * gaps)
                errors = (found - labels) / (1 if target.is_binary else target.scale)
                slope = (weights * errors * gaps).sum() + pull * (share - usual)
                curvature = weights * gaps**2 * (found * (1 - found) if target.is_binary else 1)
                share = float((share - slope / (curvature.sum() + pull)).clamp(0, 1))
            if self._earlier is not None:  # Or it would hide a ruined network from the comparison.
                share = min(max(share, usual - _MOST_SHIFT), usual + _MOST_SHIFT)
            shares.append(share)
        return torch.tensor(shares)

    def _design(
        self, batches: Sequence[Batch], cells: np.ndarray | None = None
    ) -> tuple[Design, np.ndarray]:
        """Return it, and the slots and items that get a weight. A cross's cell needs two rows."""
        encoder, slots = self._encoder, len(self._encoder.effects)
        numbers = torch.cat([encoder.numbers(batch.dense_features) for batch in batches])
        dense = np.pad(numbers.numpy(), [(0, 0), (0, 1)], constant_values=1)
        found = torch.cat([self._statistics.slots(encoder, batch) for batch in batches]).numpy()
        parts = [(np.arange(len(dense)).repeat(found.shape[1]), found.ravel(), np.ones(found.size))]
        first = 0
        for batch in batches if encoder.num_items else ():
            sparse, size = batch.sparse_features, len(batch.labels)
            bags, items, weights = encoder.items(sparse.values(), sparse.lengths().view(-1, size))
            bags, items, weights = (one[weights > 0] for one in (bags, items, weights))
            parts.append((first + bags.numpy() % size, slots + items.numpy(), weights.numpy()))
            first += size
        rows, used, values = map(np.concatenate, zip(*parts, strict=True))
        if cells is None:
            self._values = np.ones(slots + encoder.num_items, np.float32)
            self._values[found[:, encoder.multipliers[1].numpy() != 0]] = _CROSS_VALUE
            uses = np.bincount(used, minlength=len(self._values))
            if self._earlier is not None:
                uses[:slots] += (uses[:slots] > 0) * self._earlier.fitted["sums"][
                    :, 0
                ].numpy().astype(bool)
            cells = np.flatnonzero((uses > (self._values != 1))[1:]) + 1
        places = np.zeros(len(self._values), np.int32)
        places[cells] = dense.shape[1] + np.arange(len(cells))
        rows, used, values = (one[places[used] > 0] for one in (rows, used, values))
        values = (values * self._values[used]).astype(np.float32)
        return Design(dense, rows.astype(np.int32), places[used], values), cells

    def _store(
        self,
        encoder: Encoder,
        fits: list[np.ndarray],
        cells: np.ndarray,
        effects: np.ndarray | None = None,
    ) -> None:
        slopes, found = np.split(np.stack(fits, axis=1), [len(encoder.slopes)])
        slopes[-1] += [target.mean_output for target in self._targets]
        if effects is None:
            effects = np.zeros((len(self._values), len(fits)), np.float32)
        effects[cells] = found * self._values[cells, None]
        encoder.slopes.copy_(torch.from_numpy(slopes))
        encoder.effects.copy_(torch.from_numpy(effects[: len(encoder.effects)]))
        encoder.item_effects.copy_(torch.from_numpy(effects[len(encoder.effects) :]))
