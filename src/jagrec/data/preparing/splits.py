"""Which rows are for validation, a run of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jagrec.data.columns.schema import CATEGORICAL, LABEL, NUMERIC, TIME
from jagrec.data.preparing.arrays import ArrayFiles
from jagrec.data.preparing.staging import Staged

RUN_ROWS = 1 << 14  # A random split depends on it.
_SAMPLED_RUNS, _SAMPLED_ROWS = 256, 32


@dataclass(frozen=True)
class Split:
    method: str
    rows: int
    valid_rows: int
    seed: int = 0

    def masks(self, files: ArrayFiles | None = None) -> Iterator[np.ndarray]:
        """For each run of rows, which are for validation. A split by time needs `files`."""
        kept = self.rows - self.valid_rows
        cut, ties = _select(files, kept) if self.method == "time" and files else (0, 0)
        for first in range(0, self.rows, RUN_ROWS):
            end = min(first + RUN_ROWS, self.rows)
            if self.method == "tail":
                yield np.arange(first, end) >= kept
            elif self.method == "random":
                count = end * self.valid_rows // self.rows - first * self.valid_rows // self.rows
                yield np.random.default_rng([self.seed, first]).permutation(end - first) < count
            else:  # Of rows with one time, those that come first in the files train.
                assert files is not None
                keys = _sortable(files.read("moments", first, end))
                yield (keys > cut) | ((keys == cut) & (np.cumsum(keys == cut) > ties))
                ties -= int(np.sum(keys == cut))


def grouping_column(staged: Staged) -> str | None:
    """A column whose equal values stand together, as in a file that is sorted by user."""
    firsts = np.unique(
        np.linspace(0, max(staged.rows - _SAMPLED_ROWS, 0), _SAMPLED_RUNS, dtype=int)
    )

    def sample(first: int) -> np.ndarray:
        labels, codes = (
            staged.files.read(n, first, first + _SAMPLED_ROWS) for n in ("labels", "codes")
        )
        return np.column_stack([labels.view(np.int32), codes])  # As floats, large ids would merge.

    runs = np.stack(list(map(sample, firsts.tolist())))
    if runs.shape[1] < _SAMPLED_ROWS:
        return None
    beside = (runs[:, 1:] == runs[:, :-1]).mean(axis=(0, 1))
    random = np.random.default_rng(0)
    by_chance = (runs == random.permutation(runs)[:, ::-1]).mean(axis=(0, 1))
    is_grouped = (by_chance < 0.99) & (beside - by_chance > 0.5 * (1 - by_chance))
    return staged.schema.names(LABEL, CATEGORICAL)[is_grouped.argmax()] if any(is_grouped) else None


def is_newest_first(staged: Staged) -> bool:
    """By the only time column, in a sample of the rows."""
    if len(staged.schema.of_kind(TIME)) != 1:
        return False
    rows, column = np.linspace(0, staged.rows - 1, 64, dtype=int), len(staged.schema.names(NUMERIC))
    steps = np.diff([staged.files.read("numbers", i, i + 1)[0, column] for i in rows.tolist()])
    return bool(np.sum(steps < 0) > 20 * np.sum(steps > 0)) and staged.rows >= _SAMPLED_ROWS


def _select(files: ArrayFiles, rank: int) -> tuple[int, int]:
    """The key with `rank` rows before it in sorted order, and how many of those rows have it too.

    It is found 16 bits at a time, so that the times are never all in memory.
    """
    prefix = 0
    for shift in 48, 32, 16, 0:
        counts = np.zeros(1 << 16, np.int64)
        for first in range(0, files.rows("moments"), 16 * RUN_ROWS):
            keys = _sortable(files.read("moments", first, first + 16 * RUN_ROWS)) >> np.uint64(
                shift
            )
            digits = keys[keys >> np.uint64(16) == prefix] & np.uint64(0xFFFF)
            counts += np.bincount(digits.astype(np.int64), minlength=len(counts))
        digit = int(np.searchsorted(np.cumsum(counts), rank, side="right"))
        prefix, rank = prefix << 16 | digit, rank - int(counts[:digit].sum())
    return prefix, rank


def _sortable(moments: np.ndarray) -> np.ndarray:
    bits = (moments + 0.0).view(np.uint64)
    return np.where(moments < 0, ~bits, bits | np.uint64(1 << 63))
