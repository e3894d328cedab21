"""A generated click log in Criteo's layout, with skewed ids and a planted signal.

A click's logit is a sum of effects of single values, dot products between the values of pairs of
columns, and effects of the numbers. The signal is the same for every seed, which only draws the
rows. Since the true probabilities are known, so is the best AUC that any model can reach.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from pyarrow import csv

from jagrec.data.reading.layouts import CRITEO_COLUMNS
from jagrec.metrics import Metrics
from jagrec.support.files import OutputFile, gzipped_by_name

_DISTINCT_VALUES = (
    *(200, 60, 100_000, 30_000, 40, 12, 3_000, 100, 3, 10_000, 1_000, 50_000, 500),
    *(25, 2_000, 80_000, 10, 800, 300, 4, 60_000, 15, 20, 20_000, 50, 5_000),
)
_INTERACTING_COLUMNS = ((0, 1), (4, 7), (13, 24), (5, 22))
_OFTEN_MISSING_COLUMNS = (2, 11, 18, 19, 25)
_RANK, _NUMBERS, _MISSING = 2, 13, -1
_BLOCK_ROWS = 1 << 16


class ClickLog(NamedTuple):
    labels: np.ndarray  # [n] int8
    numbers: np.ndarray  # [n, 13] float32, NaN where missing
    categories: np.ndarray  # [n, 26] int64 of 32 bits, -1 where missing

    def to_text(self) -> bytes:
        columns = [pa.array(self.labels)]
        columns += [pa.array(x, from_pandas=True).cast(pa.int64()) for x in self.numbers.T]
        for values in self.categories.T:
            digits = np.frombuffer(values.astype(">u4").tobytes().hex().encode(), "S8")
            columns.append(pa.array(digits, pa.binary(), mask=values == _MISSING).cast(pa.string()))
        options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
        text = pa.BufferOutputStream()
        csv.write_csv(pa.table(columns, names=CRITEO_COLUMNS), text, options)
        return text.getvalue().to_pybytes()


def generate(rows: int, seed: int) -> Iterator[tuple[ClickLog, np.ndarray]]:
    """Blocks of rows, each with the true click probability of its rows."""
    signal = _Signal()
    for first in range(0, rows, _BLOCK_ROWS):
        yield signal.draw(min(_BLOCK_ROWS, rows - first), np.random.default_rng([seed, first, 1]))


def write(path: Path, rows: int, seed: int, overwrite: bool) -> dict[str, Any]:
    """Write a log, as gzip if the name ends in .gz, and describe it."""
    truth, clicks = Metrics(["auc"], local=True), 0
    output = OutputFile(path, "a generated log", overwrite)
    with output.publishing() as scratch, gzipped_by_name(scratch) as file:
        for log, probabilities in generate(rows, seed):
            file.write(log.to_text())
            truth.update(torch.from_numpy(probabilities), torch.from_numpy(log.labels))
            clicks += int(log.labels.sum())
    return {
        "data": "generated",
        "out": str(path),
        "rows": rows,
        "click_rate": clicks / rows,
        "best_reachable_auc": truth.compute()["auc"],
    }


class _Signal:
    def __init__(self) -> None:
        random = np.random.default_rng(0)
        # Zipf's law: the k-th most common value has a share proportional to 1 / k.
        self.shares = [
            (1 / k) / (1 / k).sum() for k in (np.arange(n) + 1 for n in _DISTINCT_VALUES)
        ]
        self.names = [random.choice(2**32, n, replace=False) for n in _DISTINCT_VALUES]
        for column in _OFTEN_MISSING_COLUMNS:
            self.names[column][1] = _MISSING
        self.effects = [self._centred(random.normal(0, 0.2, len(s)), s) for s in self.shares]
        # Centred, so that no sum of single effects can stand in for an interaction.
        self.factors = {
            c: self._centred(random.normal(0, 0.65, (_DISTINCT_VALUES[c], _RANK)), self.shares[c])
            for pair in _INTERACTING_COLUMNS
            for c in pair
        }
        self.log_means = random.uniform(1, 5, _NUMBERS)
        self.slopes = random.normal(0, 0.15, _NUMBERS)
        self.missing_rates = random.choice([0, 0.05, 0.4], _NUMBERS)

    def draw(self, rows: int, random: np.random.Generator) -> tuple[ClickLog, np.ndarray]:
        values = [random.choice(len(shares), rows, p=shares) for shares in self.shares]
        numbers = np.exp(random.normal(self.log_means, 1, (rows, len(self.log_means)))).round()
        numbers[random.random(numbers.shape) < self.missing_rates] = np.nan
        standard = np.nan_to_num(np.log1p(numbers) - self.log_means)

        logits = -1.7 + standard @ self.slopes + 0.3 * standard[:, 0] * standard[:, 1]
        for effects, column in zip(self.effects, values, strict=True):
            logits += effects[column]
        for a, b in _INTERACTING_COLUMNS:
            logits += (self.factors[a][values[a]] * self.factors[b][values[b]]).sum(axis=1)
        probabilities = 1 / (1 + np.exp(-logits))

        labels = (random.random(rows) < probabilities).astype(np.int8)
        names = np.stack([n[v] for n, v in zip(self.names, values, strict=True)], axis=1)
        return ClickLog(labels, numbers.astype(np.float32), names), probabilities

    @staticmethod
    def _centred(values: np.ndarray, shares: np.ndarray) -> np.ndarray:
        return values - shares @ values
