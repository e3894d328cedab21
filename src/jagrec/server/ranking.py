"""A ranking model as it is served."""

import re
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from jagrec.data.arrays import Arrays
from jagrec.data.columns.schema import TIME
from jagrec.data.reading.block import key_of
from jagrec.modules.id_maps import id_maps_in
from jagrec.server.columns import Input, inputs_of
from jagrec.server.config import MOST_NAME_CHARACTERS
from jagrec.server.metrics import Metrics
from jagrec.server.replies import Refusal
from jagrec.serving.predictor import Predictor
from jagrec.support.errors import InputError, quoted
from jagrec.tasks.ranking.model import RankingModel

Row = dict[str, Any]
_YEAR_FIRST_OR_EMPTY = re.compile(r"\W*(\d{4}|$)")


class Ranking:
    task = "ranking"

    def __init__(self, predictor: Predictor, metrics: Metrics) -> None:
        self.predictor, self._metrics = predictor, metrics
        self.adopt(predictor)

    def adopt(self, version: Predictor) -> None:
        """Describe a version and warm it up. Raises if it gives no finite predictions."""
        with version.pinned() as model:
            assert isinstance(model, RankingModel)
            schema, inputs = model.features.schema, inputs_of(model.features)
            row = {one.name: one.example for one in inputs if one.is_required}
            empty = dict.fromkeys(row)
            for rows in [empty], [empty] * 32, [row], [row, empty]:
                try:
                    scores = model.predict_rows(rows)
                except InputError:  # An example that was made up.
                    if row not in rows:
                        raise
                if not np.isfinite(scores).all():
                    raise InputError("the model's predictions are not finite.")
        self.inputs: list[Input] = inputs
        self.outputs, self.labels = model.output_names, [label.name for label in schema.labels]
        self.user, self.item = schema.user, schema.item
        self._times = {key_of(name) for name in schema.names(TIME)}
        self._time_keys: dict[Hashable, list[str]] = {}

    def group_of(self, rows: list[Row]) -> Hashable:
        """Return what requests have to share for a batch to read each as it would be read alone.

        One request's columns would stand in for those that another lacks, and its 13/02 would say
        how to read the other's 01/02.
        """
        flat = _flat(rows) if any(dict in map(type, row.values()) for row in rows) else rows
        names = frozenset[str]().union(*flat)
        if any(len(row) < len(names) for row in flat):
            self._check_whole(flat)
        if (keys := self._time_keys.get(names)) is None:
            keys = [name for name in names if key_of(name) in self._times]
            self._time_keys = {names: keys}  # Nearly all requests have the same.
        times = (row.get(key) for key in keys for row in flat)
        is_plain = all(type(t) is not str or _YEAR_FIRST_OR_EMPTY.match(t) for t in times)
        return names if is_plain else None

    def _check_whole(self, rows: list[Row]) -> None:
        """A row needs the same columns among others as alone, or a misspelt one would pass."""
        needed = {key_of(one.name): one.name for one in self.inputs if one.is_required}
        shapes = {frozenset(row): number for number, row in reversed([*enumerate(rows)])}
        for names, number in sorted(shapes.items(), key=lambda pair: pair[1]):
            own = set(map(key_of, names))
            for key, name in needed.items():
                if key not in own and key.partition(".")[0] not in own:  # Or its object is null.
                    raise Refusal(
                        422,
                        f"row {number} has no column {quoted(name)}. Give null for no value.",
                    )

    def predict(self, rows: list[Row]) -> tuple[np.ndarray, dict[str, str]]:
        with self.predictor.pinned() as model:
            assert isinstance(model, RankingModel)
            arrays = model.encode_rows(rows)
            scores = model.predict_encoded(arrays)
            for counts in _unknown_ids(model, arrays) if rows else ():
                self._metrics.count_ids(*counts)
            return scores, {"version": self.predictor.version}


def _flat(rows: list[Row]) -> list[Row]:
    """An object's name is repeated for each of its keys, so a small request could be huge."""
    if sum(map(_length_of_names, rows)) > MOST_NAME_CHARACTERS:
        raise Refusal(
            413,
            f"the names of the nested columns have over {MOST_NAME_CHARACTERS:,} characters, "
            "which is the limit.",
        )
    return [dict(_flattened(row)) for row in rows]


def _length_of_names(row: Row, prefix: int = 0) -> int:
    return sum(
        _length_of_names(value, prefix + len(key) + 1) if type(value) is dict else prefix + len(key)
        for key, value in row.items()
    )


def _flattened(row: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _unknown_ids(model: RankingModel, arrays: Arrays) -> Iterator[tuple[str, int, int]]:
    """Yield each column, its ids, and those with no row of their own. A hash cannot tell."""
    features, batcher = model.features, model.batcher
    if features.keeps_ids:
        columns = dict(zip(batcher.keys, features.id_columns, strict=False))
        for maps in id_maps_in(model.network).values():
            found = maps.last_batch()
            for config, id_map in zip(maps.mapped_configs, maps.by_table().values(), strict=True):
                shared = id_map.shared_rows()
                for key in columns.keys() & config.feature_names if shared.start else ():
                    yield (
                        columns[key],
                        len(found[key][1]),
                        int((found[key][1] >= shared.start).sum()),
                    )
        return
    limits = [one.unknown_rows if len(one.values) else 0 for one in features.vocabularies]
    counts = (arrays["ids"] < limits[: batcher.singles]).sum(axis=0).tolist()
    for i, (name, limit) in enumerate(zip(features.id_columns, limits, strict=True)):
        if limit and i < batcher.singles:
            yield name, len(arrays["ids"]), counts[i]
        elif limit:
            items = arrays[f"items-{i - batcher.singles}"]
            yield name, len(items), int((items < limit).sum())
