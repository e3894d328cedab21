"""Read a block's numeric, time and weight columns."""

from dataclasses import dataclass, field

import numpy as np

from jagrec.data.columns.block_reader import BlockReader
from jagrec.data.columns.schema import NUMERIC, Column
from jagrec.data.reading.block import Names
from jagrec.data.values import times, tokens
from jagrec.data.values.base import Values
from jagrec.data.values.numbers import MISSING, TEXT

_NO_NUMBER = "which is no number. If the column holds categories, train with --categorical"
_OTHER_MARK = "which has another decimal mark than the column's other numbers"
_NO_DATE = "which is no date. Write it like 2024-01-31 17:30:00, or in seconds since 1970"


def read_numbers(reader: BlockReader, names: Names, values: Values) -> np.ndarray:
    """Return the model's inputs for a run of numeric columns, end to end. NaN is missing."""
    found = reader.numbers(names, values)
    if found.has(TEXT):
        with_words = {column.name for column in reader.schema.of_kind(NUMERIC) if column.has_words}
        places = np.flatnonzero(found.kinds == TEXT)
        may_be_word = np.array([name in with_words for name in names])[places // len(reader.block)]
        reader.refuse(names, places[~may_be_word], _NO_NUMBER)
        words = places[may_be_word]
        reader.refuse(names, words[values.take(words).numbers("?").kinds != TEXT], _OTHER_MARK)
    return found.values if reader.schema.numbers_are_logged else signed_logs(found.values)


def signed_logs(numbers: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(numbers)), numbers)


def read_weights(reader: BlockReader, name: str) -> np.ndarray:
    weights = reader.numbers((name,), reader.block.values(name)).values
    reader.refuse((name,), ~(weights >= 0), "but a weight is a number from 0 up")
    return weights.astype(np.float32)


@dataclass
class TimeReader:
    date_order: str | None = None  # If the user gave one.
    split_column: str | None = None  # It needs a time in every row.
    # Once a file's dates were read in one order, the rest of it has to keep to that.
    file_orders: dict[str, str] = field(default_factory=dict)

    def read(self, reader: BlockReader, column: Column) -> np.ndarray:
        """Return seconds since 1970, or the numbers of a column that counts. NaN is missing."""
        names, values = (column.name,), reader.block.values(column.name)
        if column.time_unit == "count":
            seconds, kinds = reader.numbers(names, values)
            reader.refuse(names, kinds == TEXT, "but the column's times are numbers")
        elif (typed := values.seconds()) is not None:
            seconds = typed
        else:
            found = reader.numbers(names, values)
            is_missing = (found.kinds == MISSING) | times.are_placeholders(found.values)
            seconds = times.from_numbers(found.values, column.time_unit == "spreadsheet")
            seconds[is_missing] = np.nan
            if found.has(TEXT):
                rows = (found.kinds == TEXT).nonzero()[0]
                seconds[rows] = self._dates(reader, column, values, rows)
            reader.refuse(names, np.isnan(seconds) & ~is_missing, _NO_DATE)
        if column.name == self.split_column:
            reader.refuse(names, np.isnan(seconds), "but --split time needs every time")
        return seconds

    def _dates(
        self, reader: BlockReader, column: Column, values: Values, rows: np.ndarray
    ) -> np.ndarray:
        names, remembered = (column.name,), reader.schema.date_order
        texts = tokens.clean(values.texts()[rows]).cells
        found = times.parse_dates(texts, self.date_order or remembered)
        if found.dmy is found.mdy:
            return found.dmy
        place = f"{reader.block.origin}: {column.name}"
        proofs = {order: found.proof_of(order) for order in ("dmy", "mdy")}
        shown = max(proofs, key=lambda order: proofs[order].sum())
        order = self.date_order or self.file_orders.get(place)
        order = order or (shown if proofs[shown].any() else remembered or column.date_order)
        if order is None:
            cause = "which may have the day or the month first. Pass --date-order dmy or mdy"
            reader.refuse(names, rows[found.are_ambiguous()], cause)
            return found.dmy
        if proofs[order].any() or found.are_ambiguous().any():
            self.file_orders[place] = order
        first, other = ("day", "mdy") if order == "dmy" else ("month", "dmy")
        cause = f"but the file's dates are read with the {first} first. --date-order sets that"
        reader.refuse(names, rows[proofs[other]], cause)
        return getattr(found, order)
