"""A log's users, or its items: their numbers, and how the files spelled them."""

import functools
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jagrec.data.arrays import Arrays
from jagrec.data.columns.block_reader import BlockReader
from jagrec.data.columns.ids import IdReader
from jagrec.data.columns.schema import CATEGORICAL, Column, schema_of
from jagrec.data.columns.speller import Speller, with_known_ids
from jagrec.data.values.arrow_values import ArrowValues
from jagrec.data.values.base import Values
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.dictionary import Dictionary
from jagrec.data.values.hashing import hashes_of
from jagrec.data.values.spelling import Spelling
from jagrec.data.vocabulary import are_vacant


@dataclass(frozen=True)
class IdList:
    """Ids in the order of their numbers. Threads may share one."""

    column: Column
    keys: StringColumn  # As they are compared: 17850.0 is 17850.
    written: StringColumn
    type: str  # Arrow's name for their type in the training data.

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def name(self) -> str:
        return self.column.name

    @functools.cached_property
    def speller(self) -> Speller:
        return Speller(schema_of(self.column), [self.keys])

    @functools.cached_property
    def _dictionary(self) -> Dictionary:
        return Dictionary(self.keys)

    def find(self, others: "IdList") -> np.ndarray:
        """Return the number of each of these ids, or -1."""
        return self._dictionary.find(others.keys)

    def by_text(self) -> np.ndarray:
        """Return the numbers in the order of the ids, shorter ones first."""
        order = _order(self.keys, self.keys.ends - self.keys.starts)
        return order[~are_vacant(self.keys)[order]]

    def spelled(self, numbers: np.ndarray) -> pa.Array:
        """Return these ids as the training data had them."""
        return self.written[numbers].to_arrow().cast(pa.type_for_alias(self.type))

    def to_stored(self, role: str) -> tuple[dict[str, Any], Arrays]:
        arrays = {}
        for name, cells in ("keys", self.keys), ("written", self.written):
            arrays[f"{role}.{name}.text"], arrays[f"{role}.{name}.bounds"] = cells.packed()
        return {"column": asdict(self.column), "type": self.type}, arrays

    @staticmethod
    def from_stored(role: str, metadata: Mapping[str, Any], arrays: Arrays) -> "IdList":
        keys, written = (
            StringColumn.between(arrays[f"{role}.{name}.text"], arrays[f"{role}.{name}.bounds"])
            for name in ("keys", "written")
        )
        column = metadata["column"] | {"spelling": Spelling(**metadata["column"]["spelling"])}
        return IdList(Column(**column), keys, written, metadata["type"])


class IdCollector:
    """Numbers a column's ids in order of arrival. With `known`, they are spelled to match those."""

    def __init__(self, name: str, known: IdList | None = None) -> None:
        self.name, self._keys = name, Dictionary()
        self._column = (
            known.column if known is not None else Column(name, CATEGORICAL, "--user or --item")
        )
        self._written: list[pa.Array] = []
        self._types: set[str] = set()
        self._is_settled = False
        self._reader = IdReader(known.speller if known is not None else self._speller())
        if known is None:
            self._reader.spellings = {name: self._column.spelling}
            self._reader.records_shapes = False

    def __len__(self) -> int:
        return len(self._keys)

    def read(self, reader: BlockReader) -> StringColumn:
        """Return each row's key, which is empty if it is missing. Faults go to `reader`."""
        (ids,) = self._reader.categories(reader)
        return ids.cells()

    def add(self, keys: StringColumn, values: Values, rows: np.ndarray) -> np.ndarray:
        """Return the numbers of these rows' ids."""
        before, numbers = len(self), self._keys.add(keys[rows])
        if len(self) > before:
            is_new = numbers > np.maximum.accumulate(np.r_[before - 1, numbers[:-1]])
            firsts = values.take(rows[is_new])
            texts = firsts.texts().to_arrow()
            self._written.append(texts if values.is_typed else compute.utf8_trim_whitespace(texts))
            self._types |= set() if self._is_settled else {_type_of(firsts)}
        return numbers

    def hashes(self, numbers: np.ndarray) -> np.ndarray:
        return hashes_of(self._keys.values()[numbers])

    def settle_spelling(self) -> list[str]:
        """Spell and type all further ids to match those so far. Returns notices."""
        if self._reader.spellings is None:
            return []
        schema = schema_of(replace(self._column, spelling=self._reader.spellings[self.name]))
        schema, notices = with_known_ids(schema, [self._keys.values()])
        self._column, self._is_settled = schema.columns[0], True
        self._reader = IdReader(self._speller())
        return notices

    def in_order(self, by_hash: bool = False) -> tuple[IdList, np.ndarray]:
        """Return the ids in an order that the files' has no part in, and each one's place in it."""
        found = self.collected()
        sizes = found.keys.ends - found.keys.starts
        order = _order(found.keys, hashes_of(found.keys)) if by_hash else _order(found.keys, sizes)
        places = np.empty(len(order), np.int32)
        places[order] = np.arange(len(order))
        return replace(found, keys=found.keys[order], written=found.written[order]), places

    def collected(self) -> IdList:
        written = pa.chunked_array(self._written, pa.large_string()).combine_chunks()
        kind = min(self._types, default="string")
        if len(self._types) > 1:  # As when pandas has made floats of one frame's, for a NaN.
            kind = "string" if "string" in self._types else "int64"
        try:
            written.cast(pa.type_for_alias(kind))
        except pa.ArrowInvalid:  # Python's objects may be of any size, or of mixed types.
            kind = "string"
        return IdList(self._column, self._keys.values(), StringColumn.from_arrow(written), kind)

    def _speller(self) -> Speller:
        return Speller(schema_of(self._column), [self._keys.values()])


def _type_of(values: Values) -> str:
    if not isinstance(values, ArrowValues):
        return "int64" if values.are_unspelled().all() else "string"
    kind = getattr(values.type, "value_type", values.type)
    return str(kind) if pa.types.is_integer(kind) or pa.types.is_floating(kind) else "string"


def _order(keys: StringColumn, first: np.ndarray) -> np.ndarray:
    table = pa.table({"first": first, "text": keys.to_arrow()})
    order = compute.sort_indices(table, [("first", "ascending"), ("text", "ascending")])
    return order.to_numpy().astype(np.int64)
