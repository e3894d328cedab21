"""From a column's values to the rows of its table."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jagrec.data.values.cells import StringColumn
from jagrec.data.values.dictionary import Dictionaries, Dictionary
from jagrec.data.values.hashing import hashes_of, raw_ids_of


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
        """For values that come most frequent first.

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

    def rows(self, ids: StringColumn) -> np.ndarray:
        """int32; or with `keeps_ids`, the raw ids as int64."""
        if self.keeps_ids:
            return raw_ids_of(ids)
        if not len(self.values):
            return self.shared_rows(ids)
        rows = self._dictionary.find(ids) + np.int32(self.unknown_rows)
        if self.unknown_rows > 1:
            is_unknown = rows < self.unknown_rows
            rows[is_unknown] = self.shared_rows(ids[is_unknown])
        return rows

    def shared_rows(self, ids: StringColumn) -> np.ndarray:
        return (hashes_of(ids) % np.uint64(self.unknown_rows)).astype(np.int32)

    @functools.cached_property
    def _dictionary(self) -> Dictionary:
        return Dictionary(self.values)


class Vocabularies:
    """`Vocabulary.rows` for all columns at once, whose cells come end to end."""

    def __init__(self, vocabularies: Sequence[Vocabulary]) -> None:
        self._all, self._keeps_ids = vocabularies, any(one.keeps_ids for one in vocabularies)
        self._unknown = np.array([[one.unknown_rows] for one in vocabularies], np.int32)
        self._hashes = bool((self._unknown > 1).any())

    def rows(self, ids: StringColumn) -> np.ndarray:
        if self._keeps_ids:
            return raw_ids_of(ids)
        rows = self._dictionaries.find(ids).reshape(len(self._unknown), -1) + self._unknown
        if self._hashes:
            shared = hashes_of(ids).reshape(rows.shape) % self._unknown.astype(np.uint64)
            rows = np.where(rows < self._unknown, shared.astype(np.int32), rows)
        return rows.ravel()

    @functools.cached_property
    def _dictionaries(self) -> Dictionaries:
        return Dictionaries([one._dictionary for one in self._all])
