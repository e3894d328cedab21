"""Which rows are for validation, a run of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jagrec.data.columns.schema import CATEGORICAL, TIME
from jagrec.data.config import SplitMethod
from jagrec.data.preparing.array_files import ArrayFiles, sampled_runs
from jagrec.data.preparing.staging import Staged, named_time, own_times
from jagrec.support.errors import InputError, quoted

RUN_ROWS = 1 << 14  # A random split depends on it.
_SAMPLED_RUNS, _SAMPLED_ROWS = 256, 32
# A time that many rows lack is not that of the event. It may be that of a later purchase.
_MOST_MISSING_TIMES = 0.05
_IN_ORDER = 0.95  # Of the steps from one sampled row to the next.
_GROUPED, _SORTED = 0.5, 0.9  # Of `_clustering`.


@dataclass(frozen=True)
class Split:
    method: SplitMethod
    rows: int
    valid_rows: int
    seed: int = 0
    time_column: int = 0  # Among the schema's times.
    shuffles_ties: bool = False  # Or else the last of the rows at the cut in time are held out.

    def masks(self, files: ArrayFiles | None = None) -> Iterator[np.ndarray]:
        """Yield, for each run of rows, which are for validation. A split by time needs `files`."""
        kept = self.rows - self.valid_rows
        cut = kept_ties = ties = tied = 0
        if self.method == "time" and files:
            cut, kept_ties, ties = self._select(files, kept)
        for first in range(0, self.rows, RUN_ROWS):
            end = min(first + RUN_ROWS, self.rows)
            if self.method == "tail":
                yield np.arange(first, end) >= kept
            elif self.method == "random":
                yield _random_mask(self.valid_rows, self.rows, first, end, self.seed)
            else:
                assert files is not None
                keys = self._keys(files, first, end)
                is_valid, is_tied = keys > cut, keys == cut
                before, tied = tied, tied + int(is_tied.sum())
                if self.shuffles_ties:  # The cache counts on a split by time to have no seed.
                    is_valid[is_tied] = _random_mask(ties - kept_ties, ties, before, tied, seed=0)
                else:
                    is_valid[is_tied] = np.arange(before, tied) >= kept_ties
                yield is_valid

    def _select(self, files: ArrayFiles, rank: int) -> tuple[int, int, int]:
        """Return the key with `rank` rows before it, and how many of those and of all have it.

        It is found 16 bits at a time, so that the times are never all in memory.
        """
        prefix = 0
        for shift in 48, 32, 16, 0:
            counts = np.zeros(1 << 16, np.int64)
            for first in range(0, self.rows, 16 * RUN_ROWS):
                keys = self._keys(files, first, first + 16 * RUN_ROWS) >> np.uint64(shift)
                digits = keys[keys >> np.uint64(16) == prefix] & np.uint64(0xFFFF)
                counts += np.bincount(digits.astype(np.int64), minlength=len(counts))
            digit = int(np.searchsorted(np.cumsum(counts), rank, side="right"))
            prefix, rank = prefix << 16 | digit, rank - int(counts[:digit].sum())
        return prefix, rank, int(counts[digit])

    def _keys(self, files: ArrayFiles, first: int, end: int) -> np.ndarray:
        """Return integers in the order of the times. A row with no time counts as the oldest."""
        times = files.read("times", first, end)[:, self.time_column] + 0.0
        times[np.isnan(times)] = -np.inf
        bits = times.view(np.uint64)
        return np.where(times < 0, ~bits, bits | np.uint64(1 << 63))


def _random_mask(count: int, rows: int, first: int, end: int, seed: int) -> np.ndarray:
    """Return the part from `first` to `end` of a random choice of `count` among `rows`."""
    share = end * count // rows - first * count // rows
    return np.random.default_rng([seed, first]).permutation(end - first) < share


def choose_split(staged: Staged) -> tuple[Split, list[str]]:
    """Return the split that the settings ask for, or else one that suits the rows; and notices."""
    config, rows = staged.config, staged.rows
    if config.valid_fraction is None:
        training_rows = staged.training_rows
        if training_rows in (0, rows):
            empty = staged.valid if training_rows else staged.train
            raise InputError(f"{empty.origin}: no row is left that is not bad or blank.")
        return Split("tail", rows, rows - training_rows), []
    valid_rows = max(round(rows * config.valid_fraction), 1)
    if rows - valid_rows < 2:
        raise InputError(
            f"{staged.train.origin}: of {rows:,} rows, --valid-fraction {config.valid_fraction} "
            f"leaves {max(rows - valid_rows, 0)} to train on. Give more rows."
        )
    times, named = staged.schema.names(TIME), named_time(staged.schema, config)
    if config.split == "time":
        return _by_time(staged, valid_rows, times.index(named or own_times(staged.schema)[0])), []
    if config.split is not None:
        return Split(config.split, rows, valid_rows, config.seed), []
    if (found := event_time(staged)) is not None:
        notice = (
            f"the latest rows by {quoted(times[found])} are held out. If another column has the "
            "time of the event, name it with --time."
        )
        is_a_guess = len(own_times(staged.schema)) > 1 and times[found] != named
        return _by_time(staged, valid_rows, found), [notice] if is_a_guess else []
    if (is_grouped := _clustering(staged) > _GROUPED).any():
        names = [*(label.name for label in staged.schema.labels), *staged.schema.names(CATEGORICAL)]
        name = names[is_grouped.argmax()]
        notice = (
            f"the rows come grouped by {quoted(name)}, so the last ones are unlike the others, and "
            "random ones are held out. To judge the model on the last rows, pass --split tail."
        )
        return Split("random", rows, valid_rows, config.seed), [notice]
    return Split("tail", rows, valid_rows, config.seed), []


def split_setting(staged: Staged, split: Split) -> SplitMethod | None:
    """Return the value of the setting `split` that gives this split again.

    That is None for a split by time which `--split time` would refuse or make by another column.
    """
    if staged.config.valid_fraction is None:
        return None
    if split.method != "time" or staged.config.split:
        return split.method
    names, named = staged.schema.names(TIME), named_time(staged.schema, staged.config)
    is_clear = len(own_times(staged.schema)) == 1 or names[split.time_column] == named
    return "time" if is_clear and not staged.missing_times[split.time_column] else None


def _by_time(staged: Staged, valid_rows: int, column: int) -> Split:
    """Split by time. Ties are shuffled if rows are sorted by label, to hold out both labels."""
    shuffles_ties = staged.schema.rules.shuffles_ties and bool(_clustering(staged)[0] > _SORTED)
    return Split("time", staged.rows, valid_rows, time_column=column, shuffles_ties=shuffles_ties)


def event_time(staged: Staged) -> int | None:
    """Return the time column that says when a row happened, if there is one.

    That is the first of --time; else one that the rows are sorted by; else the finest one.
    """
    names = staged.schema.names(TIME)
    if not names:
        return None
    runs = _sample(staged, "times")
    distinct = np.array([len(np.unique(times[~np.isnan(times)])) for times in runs.T])
    steps = np.diff(runs[:, 0], axis=0)
    rises, falls = (steps > 0).sum(axis=0), (steps < 0).sum(axis=0)
    is_sorted = np.maximum(rises, falls) > _IN_ORDER * (rises + falls)
    is_usable = (np.isnan(runs).mean(axis=(0, 1)) <= _MOST_MISSING_TIMES) & (distinct > 1)
    named = named_time(staged.schema, staged.config)
    usable = [i for i in range(len(names)) if is_usable[i] and names[i] in own_times(staged.schema)]
    return max(usable, key=lambda i: (names[i] == named, is_sorted[i], distinct[i]), default=None)


def training_times(staged: Staged, column: int | None) -> np.ndarray | None:
    """Return the times of the rows of the training files, those that are held out too."""
    return None if column is None else staged.files.mapped("times")[: staged.training_rows, column]


def _clustering(staged: Staged) -> np.ndarray:
    """For each label and each categorical column: 0 if shuffled, 1 if equal values are together."""
    labels = _sample(staged, "labels").view(np.int32)  # As floats, large ids would merge.
    runs = np.dstack([labels, _sample(staged, "ids")])
    if runs.shape[1] < _SAMPLED_ROWS:
        return np.zeros(runs.shape[2])
    beside = (runs[:, 1:] == runs[:, :-1]).mean(axis=(0, 1))
    random = np.random.default_rng(0)
    by_chance = (runs == random.permutation(runs)[:, ::-1]).mean(axis=(0, 1))
    return (beside - by_chance) / np.where(by_chance < 0.99, 1 - by_chance, np.inf)


def _sample(staged: Staged, name: str) -> np.ndarray:
    """Return [runs, rows, ...] of a staged array."""
    return staged.files.mapped(name)[sampled_runs(staged.rows, _SAMPLED_RUNS, _SAMPLED_ROWS)]
