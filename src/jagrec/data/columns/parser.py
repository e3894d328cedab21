"""From a block's text to the values of a schema's columns. Training and prediction share it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jagrec.data.columns.schema import (
    CATEGORICAL,
    LABEL,
    MULTI_VALUED,
    NUMERIC,
    TIME,
    WEIGHT,
    Column,
    Schema,
)
from jagrec.data.reading.block import Block, Fault, key_of
from jagrec.data.reading.scanning import BadRows
from jagrec.data.values import numbers, times, tokens
from jagrec.data.values.cells import Cells
from jagrec.errors import quoted

_LABEL_WORDS = pa.array(["false", "true", "no", "yes", "f", "t", "n", "y"])
_SPREADSHEET_1970 = 25_569
_ROUNDED = "an id whose last digits are lost. Save the column as text, and not as numbers"


class Bags(NamedTuple):
    lengths: np.ndarray  # [n] int32
    items: Cells


class Parsed(NamedTuple):
    labels: np.ndarray | None  # [n] float32
    weights: np.ndarray | None  # [n] float32
    numbers: np.ndarray  # [n, k] float32; NaN where missing
    moments: np.ndarray | None  # [n] float64: the column that orders the rows
    ids: list[Cells]
    bags: list[Bags]
    times: np.ndarray | None = None  # [n, time columns] float64, if the labels are read


@dataclass
class Parser:
    schema: Schema
    bad_rows: BadRows
    answers: Sequence[str] = ()  # Which of LABEL and WEIGHT to read.
    date_order: str | None = None
    order_by: str | None = None
    # Once a file's dates were read in one order, the rest of it has to keep to that.
    date_orders: dict[str, str] = field(default_factory=dict)

    def parse(self, block: Block) -> Parsed:
        """The rows that are not bad."""
        reader, schema = _Reader(block, self), self.schema
        labels = [reader.labels(c) for c in schema.of_kind(LABEL) if LABEL in self.answers]
        weights = [reader.weights(c) for c in schema.of_kind(WEIGHT) if WEIGHT in self.answers]
        moments = {column.name: reader.moments(column) for column in schema.of_kind(TIME)}
        inputs = [reader.quantities(column) for column in schema.of_kind(NUMERIC)]
        if not schema.numbers_are_logged:
            inputs = list(map(logged, inputs))
        for column in schema.of_kind(TIME):
            inputs += _inputs_for_time(moments[column.name], column)
        parsed = Parsed(
            labels[0].astype(np.float32) if labels else None,
            weights[0].astype(np.float32) if weights else None,
            np.array(inputs, np.float32).reshape(len(inputs), len(block)).T,
            moments.get(self.order_by or ""),
            [reader.ids(column) for column in schema.of_kind(CATEGORICAL)],
            [reader.bags(column) for column in schema.of_kind(MULTI_VALUED)],
            np.column_stack([*moments.values()]) if moments and labels else None,
        )
        self.bad_rows.note(block, [*block.faults, *reader.faults])
        return _part(parsed, ~reader.is_bad) if reader.faults else parsed


def logged(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)


def _inputs_for_time(moments: np.ndarray, column: Column) -> list[np.ndarray]:
    """The time itself, and where in the day and the week it falls."""
    if column.time_unit == "count":
        return [moments]
    angles = [np.round(moments) % span * (2 * np.pi / span) for span in (times.DAY, 7 * times.DAY)]
    return [moments, *(wave(angle) for angle in angles for wave in (np.sin, np.cos))]


def _part(parsed: Parsed, is_kept: np.ndarray) -> Parsed:
    labels, weights, inputs, moments = (None if x is None else x[is_kept] for x in parsed[:4])
    assert inputs is not None
    bags = [Bags(n[is_kept], items[np.repeat(is_kept, n)]) for n, items in parsed.bags]
    ids = [cells[is_kept] for cells in parsed.ids]
    kept_times = None if parsed.times is None else parsed.times[is_kept]
    return Parsed(labels, weights, inputs, moments, ids, bags, kept_times)


class _Reader:
    """Reads the columns of one block, and notes the cells that are wrong."""

    def __init__(self, block: Block, parser: Parser) -> None:
        self._block, self._parser, self._schema = block, parser, parser.schema
        self.faults: list[Fault] = []
        self.is_bad = np.zeros(len(block), bool)

    def quantities(self, column: Column) -> np.ndarray:
        values, kinds = self._numbers(column, self._tidy(column).cells)
        cause = "which is no number. If the column holds categories, train with --categorical"
        self._refuse(column, kinds == numbers.TEXT, cause)
        return values

    def labels(self, column: Column) -> np.ndarray:
        cells, threshold = self._tidy(column).cells, self._schema.threshold
        values, kinds = self._numbers(column, cells)
        self._refuse(column, kinds == numbers.MISSING, "but every row needs a label")
        if threshold is not None or self._schema.task == "regression":
            self._refuse(column, kinds == numbers.TEXT, "but the label has to be a number")
            return values if threshold is None else values >= threshold
        if len(rows := np.flatnonzero(kinds == numbers.TEXT)):
            places = compute.index_in(compute.ascii_lower(cells[rows].to_arrow()), _LABEL_WORDS)
            values[rows] = places.to_numpy(zero_copy_only=False) % 2
        cause = "but a label is 0 or 1, true or false, yes or no"
        self._refuse(column, np.isnan(values), cause)
        hint = "Train with --threshold X to count it as 1 from X up, or with --task regression"
        self._refuse(column, (values != 0) & (values != 1), f"{cause}. {hint}")
        return values

    def weights(self, column: Column) -> np.ndarray:
        values = self._numbers(column, self._tidy(column).cells).values
        self._refuse(column, ~(values >= 0), "but a weight is a number from 0 up")
        return values

    def ids(self, column: Column) -> Cells:
        tidy = self._tidy(column)
        if tidy.seen & tokens.IS_NATIVE_LIST:
            is_list = tidy.flags & tokens.IS_NATIVE_LIST > 0
            self._refuse(column, is_list, "a list, but the column has one value a row")
        ids, rounded = tokens.ids_in(tidy)
        self._refuse_rows(column, rounded, _ROUNDED)
        typed = self._block.typed.get(self._block.name_for(column.name) or "")
        if typed is not None and typed.type == pa.float32():
            is_inexact = np.abs(typed.to_numpy(zero_copy_only=False)) > 2**24
            self._refuse(column, is_inexact, f"as a float32, and so {_ROUNDED}")
        return ids

    def bags(self, column: Column) -> Bags:
        declared = self._block.list_separators.get(key_of(column.name))
        separator = declared or self._schema.separator_of(column)
        mark = None if separator == "," else self._mark(column)  # Or 3,0 would be 3.
        lists = tokens.tidy(self._block.cells(column.name), mark, separator)
        items, rows = tokens.items_in(lists, separator)
        lengths = np.bincount(rows, minlength=len(self._block)).astype(np.int32)
        cause = f"a list of over {tokens.LONGEST_LIST:,} items, which is the limit"
        self._refuse(column, lengths > tokens.LONGEST_LIST, cause)
        ids, rounded = tokens.ids_in(items)
        self._refuse_rows(column, rows[rounded], f"which holds {_ROUNDED}")
        return Bags(lengths, ids)

    def moments(self, column: Column) -> np.ndarray:
        cells = self._tidy(column).cells
        values, kinds = self._numbers(column, cells)
        if column.time_unit == "count":
            self._refuse(column, kinds == numbers.TEXT, "but the column's times are numbers")
        else:
            kinds[times.mean_never(values)] = numbers.MISSING
            is_in_days = column.time_unit == "spreadsheet"
            days = (
                np.where(kinds == numbers.MISSING, np.nan, values - _SPREADSHEET_1970) * times.DAY
            )
            values = np.where(is_in_days & (values < 1e6), days, times.from_numbers(values))
            if len(rows := np.flatnonzero(kinds == numbers.TEXT)):
                values[rows] = self._dates(column, cells[rows], rows)
            cause = "which is no date. Write it like 2024-01-31 17:30:00, or in seconds since 1970"
            self._refuse(column, np.isnan(values) & (kinds != numbers.MISSING), cause)
        if column.name == self._parser.order_by:
            self._refuse(column, kinds == numbers.MISSING, "but --split time needs every time")
        return values

    def _dates(self, column: Column, cells: Cells, rows: np.ndarray) -> np.ndarray:
        found = times.times_in(cells, self._parser.date_order or self._schema.date_order)
        place, remembered = f"{self._block.origin}: {column.name}", self._schema.date_order
        if found.dmy is found.mdy:
            return found.dmy
        proofs = {order: found.proof_of(order) for order in ("dmy", "mdy")}
        shown = max(proofs, key=lambda order: proofs[order].sum())
        order = self._parser.date_order or self._parser.date_orders.get(place)
        order = order or (shown if proofs[shown].any() else remembered or column.date_order)
        if order is None:
            cause = "which may have the day or the month first. Pass --date-order dmy or mdy"
            self._refuse_rows(column, rows[found.are_doubtful()], cause)
            return found.dmy
        if proofs[order].any() or found.are_doubtful().any():
            self._parser.date_orders[place] = order
        first, other = ("day", "mdy") if order == "dmy" else ("month", "dmy")
        cause = f"but the file's dates are read with the {first} first. --date-order sets that"
        self._refuse_rows(column, rows[proofs[other]], cause)
        return getattr(found, order)

    def _tidy(self, column: Column) -> tokens.Tidy:
        cells, separator = self._block.cells(column.name), self._schema.list_separator
        return tokens.tidy(cells, self._mark(column), separator)

    def _mark(self, column: Column) -> str | None:
        return self._block.mark_of(column.name, self._schema.decimal_mark)

    def _numbers(self, column: Column, cells: Cells) -> numbers.Numbers:
        found = numbers.numbers_in(cells, self._mark(column))
        cause = (
            "and the decimal mark is not known. Pass --decimal . or --decimal , to say which it is"
        )
        self._refuse(column, found.kinds == numbers.DOUBTFUL, cause)
        return found

    def _refuse(self, column: Column, is_wrong: np.ndarray, cause: str) -> None:
        if is_wrong.any():
            self._refuse_rows(column, np.flatnonzero(is_wrong), cause)

    def _refuse_rows(self, column: Column, rows: np.ndarray, cause: str) -> None:
        if not len(rows):
            return
        rows = rows[~self.is_bad[rows]]
        texts = self._block.cells(column.name)[rows].shown().to_pylist()
        for line, text in zip(self._block.lines[rows].tolist(), texts, strict=True):
            what = f"column {quoted(column.name)} is {quoted(text) if text else 'empty'}"
            why = "so the header is repeated here" if key_of(text) == key_of(column.name) else cause
            self.faults.append((line, f"{what}, {why}."))
        self.is_bad[rows] = True
