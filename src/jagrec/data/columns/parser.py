"""The one path from a block to the values of a schema's columns, for training and prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jagrec.data.arrays import Arrays
from jagrec.data.columns.block_reader import BlockReader
from jagrec.data.columns.ids import Bags, IdReader, Ids
from jagrec.data.columns.labels import read_labels
from jagrec.data.columns.quantities import TimeReader, read_numbers, read_weights, signed_logs
from jagrec.data.columns.schema import (
    CATEGORICAL,
    LABEL,
    MULTI_VALUED,
    TIME,
    VECTOR,
    WEIGHT,
    Schema,
)
from jagrec.data.columns.vectors import read_vectors
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.reading.block import Block
from jagrec.data.values import times
from jagrec.data.values.hashing import raw_ids_of
from jagrec.data.values.python_values import UnreadableValueError


class Parsed(NamedTuple):
    """A block's good rows. The ids have no table rows yet."""

    # float32 `numbers` [n, inputs], with NaN where missing; and `labels` and `weights`, if read.
    arrays: Arrays
    times: list[np.ndarray]  # float64, for each time column
    ids: list[Ids]  # Runs of the categorical columns.
    bags: list[Bags]


@dataclass
class Parser:
    schema: Schema
    ids: IdReader
    bad_rows: BadRows
    times: TimeReader = field(default_factory=TimeReader)

    def parse(self, block: Block, targets: Sequence[str] = ()) -> Parsed:
        """Read the features, and those of LABEL and WEIGHT that are in `targets`."""
        reader = BlockReader(block, self.schema)
        try:
            parsed = self._read(reader, targets)
        except UnreadableValueError as error:
            raise block.located(error) from None
        if block.faults or reader.faults:
            self.bad_rows.add(block, [*block.faults, *reader.faults.values()])
        return _without(parsed, list(reader.faults)) if reader.faults else parsed

    def _read(self, reader: BlockReader, targets: Sequence[str]) -> Parsed:
        schema, block, arrays = self.schema, reader.block, {}
        if LABEL in targets and schema.labels:
            arrays["labels"] = read_labels(reader)
        if WEIGHT in targets and (weights := schema.names(WEIGHT)):
            arrays["weights"] = read_weights(reader, weights[0])
        time_columns = schema.by_kind[TIME]
        seconds = [self.times.read(reader, column) for column in time_columns]
        inputs = [read_numbers(reader, *run) for run in block.stacked(schema.numeric_names)]
        for column, values in zip(time_columns, seconds, strict=True):
            inputs.append(times.model_inputs(values).ravel() if column.is_date else values)
        for _, run in block.stacked(schema.ambiguous_names):  # A word there is only an id.
            inputs.append(signed_logs(run.numbers(reader.decimal_mark).values))
        ids = self.ids.categories(reader)
        bags = [self.ids.bags(reader, column) for column in schema.by_kind[MULTI_VALUED]]
        item = _raw_ids(schema, ids, schema.item) if schema.item else None
        if schema.user and item is not None:
            arrays["actors"] = np.stack([_raw_ids(schema, ids, schema.user), item], axis=1)
        for column in schema.histories:
            inputs += _list_inputs(bags[schema.by_kind[MULTI_VALUED].index(column)], item)
        inputs += [read_vectors(reader, column).T.ravel() for column in schema.by_kind[VECTOR]]
        arrays["numbers"] = by_row(inputs, len(schema.number_inputs), len(block), np.float32)
        return Parsed(arrays, seconds, ids, bags)


def _raw_ids(schema: Schema, runs: list[Ids], name: str) -> np.ndarray:
    """Return the 64-bit ids of a categorical column."""
    place = schema.names(CATEGORICAL).index(name)
    for ids in runs:
        if place < ids.columns:
            break
        place -= ids.columns
    return ids.for_cells(raw_ids_of(ids.texts)).reshape(ids.columns, -1)[place]


def _list_inputs(history: Bags, item: np.ndarray | None) -> list[np.ndarray]:
    """Return the LIST_INPUTS: its length; how often it has the item; and 1 / how far back."""
    lengths, earlier = history
    if item is None:
        return [np.log1p(lengths)]
    rows = np.arange(len(lengths)).repeat(lengths)
    places = np.flatnonzero(earlier.for_cells(raw_ids_of(earlier.texts)) == item[rows])
    recency = np.zeros(len(lengths))
    np.maximum.at(recency, rows[places], 1 / (lengths.cumsum()[rows[places]] - places))
    return [np.log1p(lengths), np.log1p(np.bincount(rows[places], minlength=len(lengths))), recency]


def by_row(runs: list[np.ndarray], columns: int, rows: int, dtype: type) -> np.ndarray:
    """Return [rows, columns], from runs of columns that are end to end."""
    if not runs:
        return np.empty((rows, 0), dtype)
    values = runs[0] if len(runs) == 1 else np.concatenate(runs, dtype=dtype)
    return values.reshape(columns, rows).T.astype(dtype, "C")


def _without(parsed: Parsed, rows: list[int]) -> Parsed:
    is_kept = np.ones(len(parsed.arrays["numbers"]), bool)
    is_kept[rows] = False
    return Parsed(
        {name: values[is_kept] for name, values in parsed.arrays.items()},
        [seconds[is_kept] for seconds in parsed.times],
        [ids.filtered(np.tile(is_kept, ids.columns)) for ids in parsed.ids],
        [Bags(sizes[is_kept], ids.filtered(is_kept.repeat(sizes))) for sizes, ids in parsed.bags],
    )
