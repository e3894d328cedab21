"""Label leakage: columns that give the label away, such as one filled in after the click."""

import numpy as np

from jagrec.data.arrays import Arrays, take_rows
from jagrec.data.columns.schema import CATEGORICAL, MULTI_VALUED, Schema
from jagrec.data.preparing.array_files import ArrayFiles, sampled_runs
from jagrec.support.errors import quoted

_SUSPECT_SHARE = 0.9  # Of the label's variance, explained by one column.
_RUNS, _RUN_ROWS = 64, 512
_FEWEST_ROWS = 50


def leaking_columns(schema: Schema, files: ArrayFiles) -> list[str]:
    """Return the columns that alone all but predict the label, in a sample of the training rows."""
    stored = [name for name in files.index if name.startswith("train-")]
    train = {name.removeprefix("train-"): files.mapped(name) for name in stored}
    sample = take_rows(train, np.unique(sampled_runs(len(train["labels"]), _RUNS, _RUN_ROWS)))
    found = []
    for labels in sample["labels"].reshape(len(sample["ids"]), -1).T:
        rows = np.flatnonzero(~np.isnan(labels))
        labelled = sample if len(rows) == len(labels) else take_rows(sample, rows)
        found += _leaking_in(schema, labelled, labels[rows])
    return [*dict.fromkeys(found)]


def _leaking_in(schema: Schema, sample: Arrays, labels: np.ndarray) -> list[str]:
    if len(labels) < _FEWEST_ROWS or not labels.var(dtype=np.float64):
        return []
    labels = (labels - labels.mean(dtype=np.float64)) / labels.std(dtype=np.float64)
    names = [name for name, _ in schema.number_inputs] + schema.names(CATEGORICAL, MULTI_VALUED)
    shares = [_explained_by_neighbours(one, labels, is_id=False) for one in sample["numbers"].T]
    shares += [_explained_by_neighbours(one, labels, is_id=True) for one in sample["ids"].T]
    for i in range(len(schema.of_kind(MULTI_VALUED))):
        shares.append(_explained_by_an_item(sample[f"items-{i}"], sample[f"bounds-{i}"], labels))
    pairs = zip(names, shares, strict=True)
    return [name for name, share in pairs if share > _SUSPECT_SHARE]


def leakage_notice(name: str) -> str:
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


def _explained_by_an_item(items: np.ndarray, bounds: np.ndarray, labels: np.ndarray) -> float:
    """Return the largest squared correlation of the label with an item's being in the list."""
    rows = np.repeat(np.arange(len(labels)), np.diff(bounds))
    codes = np.unique(items, return_inverse=True)[1]
    codes, rows = np.divmod(np.unique(codes * len(labels) + rows), len(labels))
    counts, sums = np.bincount(codes), np.bincount(codes, labels[rows])
    return float(np.max(sums**2 / np.maximum(counts * (len(labels) - counts), 1), initial=0))
