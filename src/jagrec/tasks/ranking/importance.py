"""Permutation importance: how much worse a model does if a column is shuffled among the rows."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from jagrec.data import history
from jagrec.data.arrays import Arrays, take_rows
from jagrec.data.batch import Batch
from jagrec.data.batching import Batcher
from jagrec.data.columns.schema import CATEGORICAL, MULTI_VALUED, Schema
from jagrec.tasks.ranking.validated import Validated

_MOST_ROWS, _FEWEST_ROWS, _MOST_VALUES, _BATCH_ROWS = 4096, 64, 1 << 23, 4096


def importances(
    schema: Schema,
    batcher: Batcher,
    arrays: Arrays,
    validated: Validated,
    score: Callable[[Batch], Tensor],
) -> dict[str, dict[str, float]]:
    """Return each column's rise in the loss and fall in each quality metric, the largest first."""
    names = [*schema.features, *([history.NAME] if batcher.history else [])]
    most = min(max(_MOST_VALUES // len(names) ** 2, _FEWEST_ROWS), _MOST_ROWS)
    random, objective = np.random.default_rng(0), validated.objective
    places = np.sort(random.permutation(len(validated.rows))[:most])
    sample = validated.part(places)
    others, size = random.permutation(sample.rows), len(places)
    once = np.ones((1, size))
    before, found = sample.figures(once), {}
    at_once = max(_BATCH_ROWS // size, 1)
    for first in range(0, len(names), at_once):
        shuffled = names[first : first + at_once]
        batch = batcher.batch(_with_shuffled(schema, arrays, shuffled, sample.rows, others))
        scores = score(batch).numpy().reshape(len(shuffled), size, -1)
        for name, predictions in zip(shuffled, scores, strict=True):
            after, loss = sample.figures(once, predictions), objective.loss_metric
            found[name] = {loss: (after[loss] - before[loss]).item()}
            for key in (target.quality_metric for target in objective.targets):
                found[name][key] = (before[key] - after[key]).item()
    return dict(sorted(found.items(), key=lambda pair: -pair[1][objective.loss_metric]))


def _with_shuffled(
    schema: Schema, arrays: Arrays, names: list[str], rows: np.ndarray, others: np.ndarray
) -> Arrays:
    """Return a copy of `rows` for each name, in which that column is from `others`."""

    def origins(column: str) -> np.ndarray:
        return np.concatenate([others if name == column else rows for name in names])

    copies = take_rows(arrays, np.tile(rows, len(names)))
    owners = {
        "numbers": [name for name, _ in schema.number_inputs],
        "ids": schema.names(CATEGORICAL),
    }
    for kind, columns in owners.items():
        for i, column in enumerate(columns):
            if column in names:
                copies[kind][:, i] = arrays[kind][origins(column), i]
    for i, column in enumerate(schema.names(MULTI_VALUED)):
        if column in names:
            bags = {f"{part}-0": arrays[f"{part}-{i}"] for part in ("bounds", "items")}
            copies[f"bounds-{i}"], copies[f"items-{i}"] = take_rows(bags, origins(column)).values()
    if "actors" in copies:
        copies["actors"] = arrays["actors"][origins(history.NAME)]
    return copies
