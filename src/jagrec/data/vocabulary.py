"""From a column's ids to the rows of its embedding table."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jagrec.data.arrays import bounds_of
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.dictionary import Dictionaries
from jagrec.data.values.hashing import hashes_of, raw_ids_of
from jagrec.support.sets import distinct

_FIRST = slice(1)
_MOST_REVISED = 1 / 8  # Of the ids. With more, an index is built anew.
# A row that has lost its id has this, with its number. Unicode keeps the character for such uses.
_VACANCY = "\uffff"


def vacancies(numbers: np.ndarray) -> StringColumn:
    return StringColumn.of([f"{_VACANCY}{number}" for number in numbers.tolist()])


def are_vacant(ids: StringColumn) -> np.ndarray:
    found = np.flatnonzero(ids.ends - ids.starts > len(mark := _VACANCY.encode()))
    for place, byte in enumerate(mark):
        found = found[ids.data[ids.starts[found] + place] == byte]
    return np.bincount(found, minlength=len(ids)) > 0


@dataclass(frozen=True)
class Vocabulary:
    """Each known value has a row of its own. All others share the rows before those, by hash.

    With no known values, that is plain hashing. With `keeps_ids` the model maps the ids itself.
    """

    values: StringColumn  # In the order of their rows.
    unknown_rows: int
    keeps_ids: bool = False

    @staticmethod
    def ranked(values: StringColumn, unknown_rows: int) -> "Vocabulary":
        """Make one of values that come most frequent first.

        Steps of the golden ratio spread any number of first ones evenly over the table, and so over
        its row shards, however many there will be.
        """
        count = len(values)
        step = round(count * (math.sqrt(5) - 1) / 2)
        while count and math.gcd(step, count) != 1:
            step += 1
        ranks = np.empty(count, np.int64)
        ranks[np.arange(1, count + 1) * step % max(count, 1)] = np.arange(count)
        return Vocabulary(StringColumn.between(*values[ranks].packed()), unknown_rows)

    def __len__(self) -> int:
        return self.unknown_rows + len(self.values)


class VocabularyIndex:
    """Finds the table rows of ids, for several columns in one call. Threads may share one."""

    def __init__(self, vocabularies: Sequence[Vocabulary]) -> None:
        self._keeps_ids = any(one.keeps_ids for one in vocabularies)
        self._shared = np.array([one.unknown_rows for one in vocabularies], np.uint64)
        self._hashes = any(one.unknown_rows > 1 for one in vocabularies)
        self._known: Dictionaries | None = None
        if any(len(one.values) for one in vocabularies):
            first_rows = [one.unknown_rows for one in vocabularies]
            self._known = Dictionaries([one.values for one in vocabularies], first_rows)
        self._revised: _Revised | None = None

    def revised(
        self, vocabularies: Sequence[Vocabulary], changed: Sequence[np.ndarray]
    ) -> "VocabularyIndex":
        """Return the index of later vocabularies, which differ at these of their values."""
        found = changed
        if self._revised is not None:
            found = list(map(distinct, changed, self._revised.places))
        is_large = sum(map(len, found)) > _MOST_REVISED * sum(map(len, vocabularies))
        if self._known is None or is_large:
            return VocabularyIndex(vocabularies)
        new = copy.copy(self)
        new._revised = _Revised(vocabularies, found) if any(map(len, found)) else None
        return new

    def rows(self, ids: StringColumn, columns: slice = _FIRST) -> np.ndarray:
        """Return int32 rows for an equal run of ids in each column; with `keeps_ids`, int64 ids."""
        if self._keeps_ids:
            return raw_ids_of(ids)
        if self._known and not self._hashes:
            return self._find(ids, columns)
        shared = self._shared[columns].repeat(len(ids) // len(self._shared[columns]))
        if self._known is None:
            return (hashes_of(ids) % shared).astype(np.int32)
        rows = self._find(ids, columns)
        is_unknown = rows < shared
        rows[is_unknown] = hashes_of(ids[is_unknown]) % shared[is_unknown]
        return rows

    def _find(self, ids: StringColumn, columns: slice) -> np.ndarray:
        assert self._known is not None
        rows = self._known.find(ids, columns)
        return rows if self._revised is None else self._revised.corrected(rows, ids, columns)


class _Revised:
    """The values that differ from those in an index, by their `places` in each vocabulary."""

    def __init__(self, vocabularies: Sequence[Vocabulary], places: Sequence[np.ndarray]) -> None:
        self.places, pairs = places, list(zip(vocabularies, places, strict=True))
        self._shared = np.array([one.unknown_rows for one in vocabularies], np.int32)
        # A column's first entry is for an id that is none of these. Each has the column above it.
        entries = [i << 32 | np.r_[0, one.unknown_rows + at] for i, (one, at) in enumerate(pairs)]
        self._entries, firsts = np.concatenate(entries), bounds_of(np.array([*map(len, entries)]))
        self._ids = Dictionaries([one.values[at] for one, at in pairs], (firsts[:-1] + 1).tolist())

    def corrected(self, rows: np.ndarray, ids: StringColumn, columns: slice) -> np.ndarray:
        numbers = np.arange(len(self._shared))[columns]
        owners = numbers.repeat(len(rows) // len(numbers))
        keys = owners << 32 | rows
        is_stale = self._entries.take(self._entries.searchsorted(keys), mode="clip") == keys
        new = self._entries[self._ids.find(ids, columns)].astype(np.int32)
        return np.where(new > 0, new, np.where(is_stale, self._shared[owners] - 1, rows))
