"""Find columns that give the label away, such as one that is filled in after the click."""

import math

import numpy as np

from jagrec.data.columns.schema import CATEGORICAL, MULTI_VALUED, NUMERIC, TIME, Schema
from jagrec.data.preparing.arrays import ArrayFiles
from jagrec.support.errors import quoted

_SUSPECT_SHARE = 0.9  # Of the label's variance, explained by one column.
_RUNS, _RUN_ROWS = 64, 512
_FEWEST_ROWS = 50


def giveaways(schema: Schema, files: ArrayFiles) -> list[str]:
    """The columns that alone predict the label almost exactly, in a sample of the training rows."""
    rows = files.rows("train-labels")
    stride = math.ceil(rows / _RUNS)
    runs = [(first, first + min(stride, _RUN_ROWS)) for first in range(0, rows, stride)]
    labels, numbers, ids = (
        np.concatenate([files.read(f"train-{name}", *run) for run in runs])
        for name in ("labels", "numbers", "ids")
    )
    if len(labels) < _FEWEST_ROWS or not labels.var(dtype=np.float64):
        return []
    labels = (labels - labels.mean(dtype=np.float64)) / labels.std(dtype=np.float64)
    times = [
        c.name for c in schema.of_kind(TIME) for _ in range(1 if c.time_unit == "count" else 5)
    ]
    names = [*schema.names(NUMERIC), *times, *schema.names(CATEGORICAL, MULTI_VALUED)]
    shares = [
        *(_explained_by_neighbours(column, labels, is_id=False) for column in numbers.T),
        *(_explained_by_neighbours(column, labels, is_id=True) for column in ids.T),
        *(
            _explained_by_an_item(files, i, runs, labels)
            for i in range(len(schema.of_kind(MULTI_VALUED)))
        ),
    ]
    pairs = zip(names, shares, strict=True)
    return [*dict.fromkeys(name for name, share in pairs if share > _SUSPECT_SHARE)]


def notice_of_giveaway(name: str) -> str:
    return (
        f"column {quoted(name)} alone gives the label away. If it is not known at the time of a "
        "prediction, the metrics mean nothing: leave it out with --ignore."
    )


def _explained_by_neighbours(values: np.ndarray, labels: np.ndarray, is_id: bool) -> float:
    """Rows with the same id or the nearest number differ by twice the variance that is left."""
    # Ties are shuffled, since the order of the file may follow the label too.
    shuffled = np.random.default_rng(0).permutation(len(values))
    order = shuffled[np.argsort(values[shuffled], kind="stable")]
    values, labels = values[order], labels[order]
    errors = np.diff(labels) ** 2 / 2
    if is_id:  # Nothing is known of an id at its first sight.
        errors = np.where(values[1:] == values[:-1], errors, labels[1:] ** 2)
    return 1 - float(errors.mean())


def _explained_by_an_item(
    files: ArrayFiles, column: int, runs: list[tuple[int, int]], labels: np.ndarray
) -> float:
    """The largest squared correlation of the label with an item's being in the list."""
    bounds = [files.read(f"train-bounds-{column}", first, end + 1) for first, end in runs]
    items = np.concatenate([files.read(f"train-items-{column}", b[0], b[-1]) for b in bounds])
    rows = np.repeat(np.arange(len(labels)), np.concatenate([np.diff(b) for b in bounds]))
    codes = np.unique(items, return_inverse=True)[1]
    codes, rows = np.divmod(np.unique(codes * len(labels) + rows), len(labels))
    counts, sums = np.bincount(codes), np.bincount(codes, labels[rows])
    return float(np.max(sums**2 / np.maximum(counts * (len(labels) - counts), 1), initial=0))
