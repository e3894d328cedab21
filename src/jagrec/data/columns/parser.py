"""From a block's text to the values of a schema's columns. Training and prediction share it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jagrec.data.columns import labels
from jagrec.data.columns.cell_faults import CellFaults
from jagrec.data.columns.ids import Bags, IdReader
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
from jagrec.data.columns.speller import Speller
from jagrec.data.reading.block import Block
from jagrec.data.reading.scanning import BadRows
from jagrec.data.values import numbers, times, tokens
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.spelling import Spelling
from jagrec.support.errors import quoted

_SPREADSHEET_1970 = 25_569
_NO_NUMBER = "which is no number. If the column holds categories, train with --categorical"
_NO_LABEL = "but every row needs a label"


class Parsed(NamedTuple):
    labels: np.ndarray | None  # [n] float32
    weights: np.ndarray | None  # [n] float32
    numbers: np.ndarray  # [n, k] float32; NaN where missing
    times: np.ndarray | None  # [n, time columns] float64, if the labels are read
    ids: list[StringColumn]
    bags: list[Bags]


@dataclass
class Parser:
    schema: Schema
    bad_rows: BadRows
    answers: Sequence[str] = ()  # Which of LABEL and WEIGHT to read.
    date_order: str | None = None
    order_by: str | None = None
    # Once a file's dates were read in one order, the rest of it has to keep to that.
    date_orders: dict[str, str] = field(default_factory=dict)
    speller: Speller | None = None  # By default, one that knows only the schema.
    # For training files: ids are taken as they are written, and their spellings are noted here.
    spellings: dict[str, Spelling] | None = None
    notes_shapes: bool = True  # It is quicker to take them from a vocabulary, if there will be one.

    def parse(self, block: Block) -> Parsed:
        """The rows that are not bad."""
        schema, faults = self.schema, CellFaults(block)
        reader = _Reader(block, self, faults)
        speller = self.speller or Speller(schema)
        id_reader = IdReader(block, schema, speller, faults, self.spellings, self.notes_shapes)
        answers = [reader.labels(c) for c in schema.of_kind(LABEL) if LABEL in self.answers]
        weights = [reader.weights(c) for c in schema.of_kind(WEIGHT) if WEIGHT in self.answers]
        moments = {column.name: reader.moments(column) for column in schema.of_kind(TIME)}
        inputs = [reader.quantities(column) for column in schema.of_kind(NUMERIC)]
        if not schema.numbers_are_logged:
            inputs = list(map(logged, inputs))
        for column in schema.of_kind(TIME):
            inputs += _inputs_for_time(moments[column.name], column)
        parsed = Parsed(
            answers[0].astype(np.float32) if answers else None,
            weights[0].astype(np.float32) if weights else None,
            np.array(inputs, np.float32).reshape(len(inputs), len(block)).T,
            np.column_stack([*moments.values()]) if moments and answers else None,
            [id_reader.ids(column) for column in schema.of_kind(CATEGORICAL)],
            [id_reader.bags(column) for column in schema.of_kind(MULTI_VALUED)],
        )
        self.bad_rows.note(block, [*block.faults, *faults.found])
        return _part(parsed, ~faults.is_bad) if faults.found else parsed


def logged(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)


def _inputs_for_time(moments: np.ndarray, column: Column) -> list[np.ndarray]:
    """The time itself, and where in the day and the week it falls."""
    if column.time_unit == "count":
        return [moments]
    angles = [np.round(moments) % span * (2 * np.pi / span) for span in (times.DAY, 7 * times.DAY)]
    return [moments, *(wave(angle) for angle in angles for wave in (np.sin, np.cos))]


def _part(parsed: Parsed, is_kept: np.ndarray) -> Parsed:
    answers, weights, inputs, moments = (None if x is None else x[is_kept] for x in parsed[:4])
    assert inputs is not None
    bags = [Bags(n[is_kept], items[np.repeat(is_kept, n)]) for n, items in parsed.bags]
    ids = [cells[is_kept] for cells in parsed.ids]
    return Parsed(answers, weights, inputs, moments, ids, bags)


class _Reader:
    """Reads the numbers, labels and times of one block, and notes the cells that are wrong."""

    def __init__(self, block: Block, parser: Parser, faults: CellFaults) -> None:
        self._block, self._parser, self._schema = block, parser, parser.schema
        self._faults = faults

    def quantities(self, column: Column) -> np.ndarray:
        cells = self._tidy(column).cells
        values, kinds = self._numbers(column, cells)
        is_wrong, cause = kinds == numbers.TEXT, _NO_NUMBER
        if column.has_words:  # A number with the other decimal mark is no word.
            rows = np.flatnonzero(is_wrong)
            is_wrong[rows] = numbers.numbers_in(cells[rows], "?").kinds != numbers.TEXT
            cause = "which has another decimal mark than the column's other numbers"
        self._faults.refuse(column, is_wrong, cause)
        return values

    def labels(self, column: Column) -> np.ndarray:
        schema = self._schema
        if schema.positive is not None:
            values = labels.by_values(self._raw(column), self._mark(column), schema.label_values)
            known = " or ".join(map(quoted, schema.label_values))
            self._faults.refuse(column, np.isnan(values), f"but the label is {known}")
            return values
        cells = self._tidy(column).cells
        values, kinds = self._numbers(column, cells)
        if schema.threshold is not None or schema.task == "regression":
            self._faults.refuse(column, kinds == numbers.MISSING, _NO_LABEL)
            self._faults.refuse(column, kinds == numbers.TEXT, "but the label has to be a number")
            return values if schema.threshold is None else values >= schema.threshold
        if len(rows := np.flatnonzero(kinds == numbers.TEXT)):
            values[rows] = labels.by_usual_words(cells[rows])
        if self._block.layout.has_signed_labels and not (values == 0).any():
            values[values == -1] = 0
        cause = "but a label is 0 or 1, true or false, yes or no"
        remedy, is_empty = ". For two other values, pass --positive", kinds == numbers.MISSING
        if schema.label_values:
            both = " and ".join(map(quoted, schema.label_values))
            cause = f"and its values are {both}. Name the one that counts as 1 with --positive"
            remedy = ""
            is_empty = self._raw(column).are_empty()  # One of the two may be None.
        self._faults.refuse(column, is_empty, _NO_LABEL)
        self._faults.refuse(column, np.isnan(values), cause + remedy)
        hint = "Train with --threshold X to count it as 1 from X up, or with --task regression"
        self._faults.refuse(column, (values != 0) & (values != 1), f"{cause}. {hint}")
        return values

    def weights(self, column: Column) -> np.ndarray:
        values = self._numbers(column, self._tidy(column).cells).values
        self._faults.refuse(column, ~(values >= 0), "but a weight is a number from 0 up")
        return values

    def moments(self, column: Column) -> np.ndarray:
        cells = self._tidy(column).cells
        values, kinds = self._numbers(column, cells)
        if column.time_unit == "count":
            self._faults.refuse(column, kinds == numbers.TEXT, "but the column's times are numbers")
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
            self._faults.refuse(column, np.isnan(values) & (kinds != numbers.MISSING), cause)
        if column.name == self._parser.order_by:
            self._faults.refuse(
                column, kinds == numbers.MISSING, "but --split time needs every time"
            )
        return values

    def _dates(self, column: Column, cells: StringColumn, rows: np.ndarray) -> np.ndarray:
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
            self._faults.refuse_rows(column, rows[found.are_doubtful()], cause)
            return found.dmy
        if proofs[order].any() or found.are_doubtful().any():
            self._parser.date_orders[place] = order
        first, other = ("day", "mdy") if order == "dmy" else ("month", "dmy")
        cause = f"but the file's dates are read with the {first} first. --date-order sets that"
        self._faults.refuse_rows(column, rows[proofs[other]], cause)
        return getattr(found, order)

    def _raw(self, column: Column) -> StringColumn:
        return self._block.cells(column.name)

    def _tidy(self, column: Column) -> tokens.Tidy:
        return tokens.tidy(self._raw(column), self._mark(column), self._schema.list_separator)

    def _mark(self, column: Column) -> str | None:
        return self._block.mark_of(column.name, self._schema.decimal_mark)

    def _numbers(self, column: Column, cells: StringColumn) -> numbers.Numbers:
        found = numbers.numbers_in(cells, self._mark(column))
        cause = (
            "and the decimal mark is not known. Pass --decimal . or --decimal , to say which it is"
        )
        self._faults.refuse(column, found.kinds == numbers.DOUBTFUL, cause)
        return found
