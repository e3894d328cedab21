"""Some rows of a file, with their columns found by name."""

import functools
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from jagrec.data.reading import layouts
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.conversion import TypedColumn
from jagrec.support.errors import InputError, quoted, suggest

MOST_COLUMNS = 2_000
DEEPEST_NESTING = 64
TOO_DEEP = f"values are nested over {DEEPEST_NESTING} levels deep, which is the limit"
Fault = tuple[int, str]  # A line, and what is wrong with it.


@functools.lru_cache(4 * MOST_COLUMNS)
def key_of(name: str) -> str:
    """Names with one key are one column."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


@dataclass(frozen=True)
class Block:
    origin: str
    format: str  # In words.
    columns: Mapping[
        str, Callable[[], StringColumn]
    ]  # Only those that are asked for get converted.
    lines: np.ndarray  # [rows]
    unit: str = "line"
    faults: Sequence[Fault] = ()  # Of lines that are not among the rows.
    decimal_mark: str | None = None  # Of numbers that are written as text. See numbers_in.
    may_omit_columns: bool = False  # As JSON does where all of a block's cells are empty.
    typed: Mapping[str, pa.Array] = field(default_factory=dict)  # If the format has types.
    has_typed_numbers: Callable[[str], bool] = lambda _: False  # Of a column.
    typed_column: Callable[[str], TypedColumn | None] = lambda _: None  # By this file's name.
    declared: layouts.Layout | None = None  # If the file itself says what its columns are.
    list_separators: Mapping[str, str] = field(default_factory=dict)  # Likewise. By key.

    def __len__(self) -> int:
        return len(self.lines)

    @functools.cached_property
    def layout(self) -> layouts.Layout:
        return self.declared or layouts.recognise(self._names)

    def name_for(self, name: str) -> str | None:
        """This file's spelling of a column's name."""
        key = key_of(name)
        found = self._names.get(key) or self._names.get(self.layout.aliases.get(key, ""))
        return found or self._names.get(layouts.untyped(key))

    def cells(self, name: str) -> StringColumn:
        found = self.name_for(name)
        if found is None and not self.may_omit_columns:
            raise no_column(self.origin, name, self.columns)
        return StringColumn.empty(len(self)) if found is None else self.columns[found]()

    def shown(self, name: str) -> pa.Array:
        """A column as text for people."""
        return self.cells(name).shown()

    def mark_of(self, name: str, remembered: str | None = None) -> str | None:
        """A column's decimal mark. `remembered` is that of a model's training files."""
        mark = self.decimal_mark
        if mark == "?":
            mark = remembered or mark
        elif mark is None and remembered == ",":
            mark = "?"  # This kind of file usually has points, so neither can be assumed.
        return None if mark and self.has_typed_numbers(self.name_for(name) or "") else mark

    def with_column(self, name: str, cells: StringColumn) -> "Block":
        return replace(self, columns={**self.columns, name: lambda: cells})

    def describe(self, fault: Fault) -> str:
        return f"{self.origin}, {self.unit} {fault[0]}: {fault[1]}"

    @functools.cached_property
    def _names(self) -> dict[str, str]:
        return {key_of(name): name for name in self.columns}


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
    return InputError(f"{origin} has no column {quoted(name)}. {suggest(name, known)}")
