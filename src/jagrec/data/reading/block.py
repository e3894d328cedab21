"""A block: some rows of a file or frame, with their columns found by name."""

import functools
import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from jagrec.data.reading import layouts
from jagrec.data.values.arrow_values import ArrowValues
from jagrec.data.values.base import TextValues, Values
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.python_values import PythonValues, UnreadableValueError
from jagrec.data.values.tokens import matches
from jagrec.support.errors import InputError, quoted, suggest

BLOCK_ROWS = 1 << 14  # Of typed formats.
MOST_COLUMNS = 2_000
DEEPEST_NESTING = 64
TOO_DEEP = f"values are nested over {DEEPEST_NESTING} levels deep, which is the limit"
_FEW_ROWS = 2048  # Up to here, calls cost more than values do.
_TRIED_LISTS = 1000

Fault = tuple[int, str]  # A line, and what is wrong with it.
Names = tuple[str, ...]


@functools.lru_cache(4 * MOST_COLUMNS)
def key_of(name: str) -> str:
    """Return what identifies a column: its name, whatever the letter case and spaces."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


class Header:
    """What follows from the names of a block's columns. Blocks share it, by `header_of`."""

    def __init__(self, names: Names) -> None:
        self._by_key = {key_of(name): name for name in names if isinstance(name, str)}
        self.is_valid = len(self._by_key) == len(names) <= MOST_COLUMNS
        self.places = {name: place for place, name in enumerate(names)}
        self.layout = layouts.recognise(self._by_key)
        self.find_all = functools.lru_cache(16)(lambda wanted: tuple(map(self.find, wanted)))

    def find(self, name: str) -> str | None:
        key = key_of(name)
        found = self._by_key.get(key) or self._by_key.get(self.layout.aliases.get(key, ""))
        return found or self._by_key.get(layouts.untyped(key))


header_of = functools.lru_cache(64)(Header)


class Records(Mapping[str, Values]):
    """The columns of dicts that have the same keys. None is made until it is asked for."""

    def __init__(self, names: Names, values: list[Any], types: set[type]) -> None:
        """`values` are those of the first row, then those of the next."""
        self._names, self._values, self._types = names, values, types if len(types) == 1 else None
        self._places = header_of(names).places

    def __getitem__(self, name: str) -> Values:
        return self.stacked((name,))

    def stacked(self, names: Names) -> Values:
        """Return these columns end to end."""
        objects, width = [], len(self._names)
        for name in names:
            objects += self._values[self._places[name] :: width]
        return PythonValues(objects, self._types)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass
class Block:
    origin: str
    format: str  # In words.
    columns: Mapping[str, Values]
    lines: np.ndarray  # [rows]
    unit: str = "line"
    faults: Sequence[Fault] = ()  # Of lines that are not among the rows.
    decimal_mark: str | None = None  # Of numbers that are written as text. See parse_numbers.
    may_omit_columns: bool = False  # As JSON does where all of a block's cells are empty.
    declared: layouts.Layout | None = None  # If the file itself says what its columns are.

    def __post_init__(self) -> None:
        self._header = header_of(tuple(self.columns))

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def layout(self) -> layouts.Layout:
        return self.declared or self._header.layout

    def name_for(self, name: str) -> str | None:
        """Return this block's spelling of a column's name."""
        return self._header.find(name)

    def values(self, name: str) -> Values:
        if (found := self._header.find(name)) is not None:
            return self.columns[found]
        if not self.may_omit_columns:
            raise no_column(self.origin, name, self.columns)
        return TextValues(StringColumn.repeat("", len(self)), is_typed=True)

    def shown(self, name: str) -> pa.Array:
        """Return a column as strings for people."""
        return self.values(name).shown()

    def stacked(self, names: Names) -> list[tuple[Names, Values]]:
        """Return these columns in runs, each with its columns' values end to end.

        For a few rows, a run is all columns of one type, so that one call of a kernel serves them.
        """
        if len(self.lines) > _FEW_ROWS or len(names) < 2:
            return [((name,), self.values(name)) for name in names]
        keys: tuple[Any, ...] = self._header.find_all(names)
        if type(self.columns) is Records and None not in keys:
            return [(names, self.columns.stacked(keys))]
        columns: list[tuple[str, Any]] = [(name, self.values(name)) for name in names]
        runs = []
        for _, run in itertools.groupby(columns, lambda pair: getattr(pair[1], "type", object())):
            run_names, parts = zip(*run, strict=True)
            values = ArrowValues.concatenated(parts) if len(parts) > 1 else parts[0]
            runs.append((run_names, values))
        return runs

    def list_separator(self, name: str) -> str | None:
        """Return what separates the items of a RecBole token_seq: spaces, or bars if more have."""
        if not key_of(self.name_for(name) or "").endswith(":token_seq"):
            return None
        texts = self.values(name).texts()[:_TRIED_LISTS].to_arrow()
        return "|" if matches(texts, r"\S\|\S").sum() > matches(texts, " ").sum() else " "

    def with_columns(self, columns: Mapping[str, Values]) -> "Block":
        """Return the block with those of `columns` that it lacks."""
        new = {name: values for name, values in columns.items() if self.name_for(name) is None}
        return replace(self, columns={**self.columns, **new}) if new else self

    def take(self, rows: np.ndarray) -> "Block":
        columns = {name: values.take(rows) for name, values in self.columns.items()}
        return replace(self, columns=columns, lines=self.lines[rows])

    def describe(self, fault: Fault) -> str:
        return f"{self.origin}, {self.unit} {fault[0]}: {fault[1]}"

    def located(self, error: UnreadableValueError) -> InputError:
        """Return the error with the row and column of its value, unless that is within a list."""
        for name, values in self.columns.items():
            for row, value in enumerate(getattr(values, "objects", ())):
                if value is error.value:
                    cause = f"column {quoted(name)} is {error.what}."
                    return InputError(self.describe((self.lines[row], cause)))
        return InputError(f"{self.origin}: {error}")


def check_names(names: Sequence[str], place: str) -> None:
    if len(names) > MOST_COLUMNS:
        raise too_many_columns(place)
    seen: dict[str, int] = {}
    for number, name in enumerate(names, 1):
        if (first := seen.setdefault(key_of(name), number)) != number:
            raise InputError(
                f"{place}: columns {first} and {number} are both named {quoted(name)}, if letter "
                "case and spaces are set aside. Rename one."
            )


def too_many_columns(place: str) -> InputError:
    return InputError(f"{place}: there are over {MOST_COLUMNS:,} columns, which is the limit.")


def no_column(origin: str, name: str, known: Iterable[str]) -> InputError:
    return InputError(f"{origin} has no column {quoted(name)}. {suggest(name, known, 'It has')}")
