"""Where each row of an offloaded shard is. It is on the host, whatever computes.

A row gets a *home* in the backing store when it first needs one. Homes are given out in order, so
the store is as large as what was touched. A cached row also has a *slot*.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagrec.kernels.memory import allocate
from jagrec.kernels.records import DIRECTORY_FIELDS, ENTRY, HOME, IS_DIRTY, Visit

MOST_ROWS = 2**31 - 2
_LAST_TICK = 2**30
_BYTES_AN_ID = 128  # Two cache lines.


class Changes(NamedTuple):
    """What has to be copied, in this order. Each is [2, n]."""

    write_backs: np.ndarray  # slots, and their homes
    loads: np.ndarray  # slots, and their homes
    fills: np.ndarray  # slots, and the untouched rows that they get


class Directory(ctypes.Structure):
    """The record that the kernels keep up to date. With no cache, the homes are the slots."""

    _fields_ = [(name, ctypes.c_int64) for name in DIRECTORY_FIELDS]
    homes: int
    filled: int
    evictions: int

    def __init__(self, height: int, capacity: int, by_frequency: bool) -> None:
        super().__init__(height=height, capacity=capacity, by_frequency=by_frequency)
        # 0 for an untouched row, 1 + its home, or -1 - its slot.
        self.places = _zeros((height,), torch.int32)
        self._entries = _zeros((capacity + 1, ENTRY), torch.int32)
        self.use(_zeros((capacity or height,), torch.int64))

    def use(self, row_of: np.ndarray) -> None:
        """Take `row_of`, the row in each slot, and record the arrays' addresses for the kernels."""
        self.row_of, self.row_of_at = row_of, row_of.ctypes.data
        self.places_at, self.entries_at = self.places.ctypes.data, self._entries.ctypes.data

    def give_homes(self, rows: np.ndarray) -> np.ndarray:
        """Give homes to distinct, untouched rows, and return those."""
        homes = self._next_homes(len(rows))
        self.places[rows] = homes + 1
        if not self.capacity:
            self.row_of[homes] = rows
        return homes

    def grow(self, height: int) -> None:
        """Add untouched rows."""
        self.places, self.height = _extended(self.places, height), height
        self.use(self.row_of if self.capacity else _extended(self.row_of, height))

    def mark_dirty(self, slots: np.ndarray) -> None:
        self._entries[slots + 1, IS_DIRTY] = 1

    def resize(self, capacity: int) -> np.ndarray:
        """Change the number of slots. Returns the write-backs of those that go."""
        row_of = _zeros((capacity,), torch.int64)
        entries = _zeros((capacity + 1, ENTRY), torch.int32)
        kept = min(self.filled, capacity)
        leaving = self._entries[1 + kept : 1 + self.filled]
        dirty = np.flatnonzero(leaving[:, IS_DIRTY])
        homeless = dirty[leaving[dirty, HOME] == 0]
        leaving[homeless, HOME] = self._next_homes(len(homeless)) + 1
        self.places[self.row_of[kept : self.filled]] = leaving[:, HOME]
        row_of[:kept], entries[: kept + 1] = self.row_of[:kept], self._entries[: kept + 1]
        self._entries, self.capacity = entries, capacity
        self.use(row_of)
        self.evictions, self.filled, self.hand = self.evictions + len(leaving), kept, 0
        return np.stack([kept + dirty, leaving[dirty, HOME] - 1])

    def _next_homes(self, count: int) -> np.ndarray:
        self.homes += count
        return np.arange(self.homes - count, self.homes)


class Search:
    """Looks a batch's ids up in several directories. `slots` gets the slot of each hit."""

    def __init__(
        self, ids: np.ndarray, runs: np.ndarray, visits: Sequence[Visit], counts: bool, writes: bool
    ) -> None:
        from jagrec.kernels.cpu.directories import find_rows
        from jagrec.kernels.cpu.threads import count_workers

        self._ids, self.slots = ids, ids.copy()
        self._missed = np.empty(int((runs[:, 1] - runs[:, 0]).sum()) + len(visits), np.int64)
        self._tasks = len(visits), count_workers(_BYTES_AN_ID * len(ids))
        arrays = np.array(visits, np.int64), ids, self.slots, self._missed
        self._arguments: list[Tensor | int] = [*map(torch.from_numpy, arrays)]
        self._arguments += int(counts), int(writes)
        find_rows.complete(*self._tasks, *self._arguments, torch.from_numpy(runs), _LAST_TICK)

    def missing_rows(self, directory: Directory, visit: Visit) -> int:
        return len(np.unique(self._ids[self._missed[visit.start : visit.start + directory.missed]]))

    def admit(self) -> None:
        """Give the misses slots. There have to be enough."""
        from jagrec.kernels.cpu.directories import admit_rows

        self._lists = np.empty((3, 2, len(self._missed)), np.int64)
        admit_rows.complete(*self._tasks, *self._arguments, torch.from_numpy(self._lists))

    def changes(self, directory: Directory, visit: Visit) -> Changes:
        ends = directory.written, directory.loaded, directory.initialised
        return Changes(*(self._lists[i, :, visit.start : end] for i, end in enumerate(ends)))


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> np.ndarray:
    return allocate([(shape, dtype)])[0].numpy()


def _extended(values: np.ndarray, length: int) -> np.ndarray:
    longer = _zeros((length,), torch.from_numpy(values).dtype)
    longer[: len(values)] = values
    return longer
