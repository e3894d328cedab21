"""The rows of one offloaded shard. Its weights and each part of its state move together."""

import ctypes
import enum
import os
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagrec.kernels import memory
from jagrec.kernels.growable import with_rows
from jagrec.kernels.interface import Fill, Move
from jagrec.kernels.moves import move_rows
from jagrec.kernels.records import Visit
from jagrec.support import devices
from jagrec.support.errors import InputError
from jagrec.tables.offload.config import StorageConfig
from jagrec.tables.offload.copies import LOCK, PendingCopies, copying
from jagrec.tables.offload.directory import MOST_ROWS, Changes, Directory, Search
from jagrec.tables.offload.scratch import Region, allocate_regions

_OVERSIZE = 4  # A cache that has grown shrinks again once it is this many times a batch.
_ROWS_AT_ONCE = 1 << 16
COUNTERS = ("hits", "misses", "prefetched", "evictions", "write_backs")


class Initial(NamedTuple):
    """The values of untouched rows: uniform from `low` to `high`, seeded by `key`."""

    key: int = 0
    low: float = 0.0
    high: float = 0.0


class Purpose(enum.Enum):
    LOOK_UP, UPDATE, READ, PREFETCH = range(4)


class RowStore:
    """The directory of an offloaded shard, and the arrays that follow it."""

    def __init__(
        self, height: int, origin: tuple[int, ...], device: torch.device, storage: StorageConfig
    ) -> None:
        _check_height(height)
        self.height, self.origin, self.storage = height, origin, storage
        self.device = devices.with_index(device)
        self.cache_size = storage.cached_rows(height)
        self.directory = Directory(height, self.cache_size, storage.algorithm == "lfu")
        self.arrays: weakref.WeakSet[RowArray] = weakref.WeakSet()
        self.counts: Counter[str] = Counter()
        self.resizes, self._owner = 0, os.getpid()
        self._publish_row_of()

    def __reduce__(self) -> Any:
        """Pickle it without rows, which its arrays restore."""
        return _empty_store, (self.height, self.origin, self.device, tuple(self.storage))

    def shrink_for(self, ids: int) -> None:
        if self.directory.capacity > max(self.cache_size, _OVERSIZE * ids):
            self._resize(max(self.cache_size, ids))

    def make_room(self, search: Search, visit: Visit) -> None:
        directory = self.directory
        if self.cache_size and directory.held + directory.missed > directory.capacity:
            needed = directory.held + search.missing_rows(directory, visit)
            if needed > directory.capacity:
                self._resize(min(needed + needed // 8, self.height))
        self.reserve(directory.missed)

    def follow(self, changes: Changes, purpose: Purpose, copies: PendingCopies) -> None:
        """List the copies with which every array follows a change of the directory."""
        write_backs, loads, fills = changes
        for array in self.arrays:
            copies.write_backs.append(Move(array.home, write_backs[1], array.slots, write_backs[0]))
            copies.loads.append(Move(array.slots, loads[0], array.home, loads[1]))
            copies.fills.append(array.fill(array.slots, fills[1], fills[0]))
        if self.cache_size and not self.row_of.is_cpu:
            new = np.concatenate([loads[0], fills[0]])
            row_of = torch.from_numpy(self.directory.row_of)
            copies.loads.append(Move(self.row_of, new, row_of, new))
        fetched = loads.shape[1] + fills.shape[1]
        if purpose is Purpose.LOOK_UP:
            self.counts["hits"] -= fetched
            self.counts["misses"] += fetched
        elif purpose is Purpose.PREFETCH:
            self.counts["prefetched"] += fetched
        self.counts["write_backs"] += write_backs.shape[1]

    def counters(self) -> Counter[str]:
        with LOCK:
            return self.counts + Counter(evictions=self.directory.evictions)

    def reserve(self, more: int) -> None:
        """Reserve disk for more homes. This comes first, so that a full disk changes nothing."""
        for array in self.arrays:
            if array.region is not None:
                array.region.reserve(min(self.directory.homes + more, self.height))

    def touch(self, rows: np.ndarray) -> None:
        """Give untouched rows homes, with their initial values."""
        rows = np.unique(rows)
        with copying() as copies:
            self.reserve(len(rows))
            homes = self.directory.give_homes(rows)
            copies.fills += [array.fill(array.home, rows, homes) for array in self.arrays]

    def grow(self, height: int) -> None:
        """Add rows of zeros, up to `height`. The others stay, and no longer depend on `origin`."""
        _check_height(height)
        self.check_process()
        directory, arrays = self.directory, list(self.arrays)
        cache_size = self.storage.cached_rows(height)
        capacity = max(cache_size, directory.capacity)
        with torch.inference_mode(False), copying():
            if any(array.initial.low or array.initial.high for array in arrays):
                self._store_initial_values()
            if height <= self.height:
                return
            # All that can fail comes first.
            grown = [array.grown(height, capacity) for array in arrays]
            directory.grow(height)
            if capacity > directory.capacity:
                directory.resize(capacity)
            for array, parts in zip(arrays, grown, strict=True):
                array.home, array.region, array.slots = parts
            self.height, self.cache_size = height, cache_size
            self.resizes += 1
            self._publish_row_of()

    def _store_initial_values(self) -> None:
        """Give every row a home, so that untouched rows can be zeros from now on."""
        directory = self.directory
        for first in range(0, self.height, _ROWS_AT_ONCE):
            self.touch(first + np.flatnonzero(directory.places[first : first + _ROWS_AT_ONCE] == 0))
        directory.mark_dirty(np.arange(directory.filled))
        for array in self.arrays:
            array.initial = Initial()

    def check_process(self) -> None:
        if os.getpid() != self._owner:
            raise RuntimeError(
                "a forked process would share its parent's offloaded tables, but not their index. "
                "Start it with 'spawn', or build the model after the fork."
            )

    def _resize(self, capacity: int) -> None:
        directory, arrays = self.directory, list(self.arrays)
        self.reserve(max(directory.filled - capacity, 0))
        caches = [array.new_cache(capacity) for array in arrays]
        slots, homes = directory.resize(capacity)
        move_rows([Move(array.home, homes, array.slots, slots) for array in arrays])
        for array, cache in zip(arrays, caches, strict=True):
            cache[: directory.filled] = array.slots[: directory.filled]
            array.slots = cache
        self.counts["write_backs"] += len(slots)
        self.resizes += 1
        self._publish_row_of()

    def _publish_row_of(self) -> None:
        """Put the directory's `row_of` where the kernels can read it."""
        self.row_of = torch.from_numpy(self.directory.row_of)
        if self.cache_size:
            self.row_of = devices.upload(self.row_of, self.device)
        elif devices.is_gpu(self.device):
            devices.pin_in_place(self.row_of, self.device)


def fetch_rows(
    stores: Sequence[tuple[RowStore, int, int]], ids: np.ndarray, runs: np.ndarray, purpose: Purpose
) -> np.ndarray:
    """Give the rows of a batch slots, and return `ids` with those in their place.

    `runs` [n, 2] are the starts and ends of runs of `ids`, and each store has a range of them.
    """
    before = [0, *(runs[:, 1] - runs[:, 0]).cumsum().tolist()]
    visits = {}
    with copying() as copies:
        for i, (store, first, end) in enumerate(stores):
            count, address = before[end] - before[first], ctypes.addressof(store.directory)
            visits[store] = Visit(address, first, end, count, before[first] + i)
            store.check_process()
            store.shrink_for(count)
        use = purpose is Purpose.LOOK_UP, purpose is Purpose.UPDATE
        search = Search(ids, runs, list(visits.values()), *use)
        missing = {store: visit for store, visit in visits.items() if store.directory.missed}
        for store, visit in missing.items():
            store.make_room(search, visit)
        if missing:
            search.admit()
        for store, visit in missing.items():
            store.follow(search.changes(store.directory, visit), purpose, copies)
        if purpose is Purpose.LOOK_UP:
            for store, visit in visits.items():
                store.counts["hits"] += visit.ids
    return search.slots


class RowArray:
    """A matrix with a store's rows. The kernels work on `slots`: its cache, or else its home."""

    def __init__(self, store: RowStore, home: Tensor, region: Region | None) -> None:
        self.store, self.home, self.region, self.initial = store, home, region, Initial()
        self.slots = self.new_cache(store.directory.capacity) if store.cache_size else home
        if region is not None:  # Rows that are touched already read as its zeros.
            region.reserve(store.directory.homes)
        store.arrays.add(self)

    def new_cache(self, capacity: int) -> Tensor:
        shape = capacity, self.home.size(1)
        with torch.inference_mode(False):
            return memory.allocate([(shape, self.home.dtype)], self.store.device)[0]

    def grown(self, height: int, capacity: int) -> tuple[Tensor, Region | None, Tensor]:
        """Return a larger home, its region and its slots, where possible over the same memory."""
        region = self.region and self.region.with_rows(height)
        if region:
            home = region.tensor
            region.reserve(self.store.directory.homes)
        elif capacity:
            home = with_rows(self.home, height)
        else:  # Pinned memory cannot grow.
            torch.accelerator.synchronize(self.store.device.index)
            (home,) = memory.allocate([((height, self.home.size(1)), self.home.dtype)])
            home[: len(self.home)] = self.home
            devices.pin_in_place(home, self.store.device)
        return home, region, with_rows(self.slots, capacity) if capacity else home

    def fill(self, target: Tensor, rows: np.ndarray, places: np.ndarray) -> Fill:
        row, column = self.store.origin
        return Fill(target, (row, column), rows + row, *self.initial, places)

    def restart(self, initial: Initial) -> None:
        """Give all rows these values."""
        with copying() as copies:
            self.initial, rows = initial, self.touched()
            for tensor, chosen, places in self._locate(rows, writes=True):
                copies.fills.append(self.fill(tensor, rows[chosen], places))

    def touched(self) -> np.ndarray:
        """The rows that may have other than their initial values, ascending."""
        directory = self.store.directory
        with LOCK:
            is_new = not directory.homes + directory.filled
            return np.flatnonzero(directory.places[: 0 if is_new else None])

    def read(self, rows: np.ndarray) -> Tensor:
        """A copy of these rows in host memory. Untouched rows stay untouched."""
        with copying() as copies:
            values = self.home.new_empty(len(rows), self.home.size(1))
            for tensor, chosen, places in self._locate(rows, writes=False):
                copies.loads.append(Move(values, chosen, tensor, places))
            untouched = np.flatnonzero(self.store.directory.places[rows] == 0)
            copies.fills.append(self.fill(values, rows[untouched], untouched))
        return values

    def write(self, rows: np.ndarray, values: Tensor) -> None:
        """Overwrite rows. An untouched row that gets its initial values stays untouched."""
        values = values.detach().to("cpu", self.home.dtype).contiguous()
        with copying() as copies:
            untouched = np.flatnonzero(self.store.directory.places[rows] == 0)
            if len(untouched):
                given = values if len(untouched) == len(rows) else values[untouched]
                differs = (given != self.read(rows[untouched])).any(1).numpy()
                self.store.touch(rows[untouched[differs]])
            for tensor, chosen, places in self._locate(rows, writes=True):
                copies.loads.append(Move(tensor, places, values, chosen))

    def _locate(
        self, rows: np.ndarray, writes: bool
    ) -> list[tuple[Tensor, np.ndarray, np.ndarray]]:
        """The home and the cache, each with the positions of the rows in it, and their places."""
        self.store.check_process()
        if devices.is_gpu(self.store.device):  # Its kernels may be using the home.
            torch.accelerator.synchronize(self.store.device.index)
        places = self.store.directory.places[rows].astype(np.int64)
        at_home, cached = np.flatnonzero(places > 0), np.flatnonzero(places < 0)
        if writes:
            self.store.directory.mark_dirty(-1 - places[cached])
        return [
            (self.home, at_home, places[at_home] - 1),
            (self.slots, cached, -1 - places[cached]),
        ]


def new_arrays(wanted: Sequence[tuple[RowStore, int, torch.dtype]]) -> list[RowArray]:
    """Zeroed arrays of these widths and dtypes. The stores have one device and one folder."""
    shapes = [((store.height, width), dtype) for store, width, dtype in wanted]
    stores = [store for store, _, _ in wanted]
    with torch.inference_mode(False), copying():
        if stores[0].device.type == "cpu":
            regions = allocate_regions(shapes, stores[0].storage.folder)
            return [RowArray(s, r.tensor, r) for s, r in zip(stores, regions, strict=True)]
        homes = [memory.allocate([shape])[0] for shape in shapes]
        for store, home in zip(stores, homes, strict=True):
            if not store.cache_size:  # The kernels read it over the bus.
                devices.pin_in_place(home, store.device)
        return [RowArray(store, home, None) for store, home in zip(stores, homes, strict=True)]


def _check_height(height: int) -> None:
    if height > MOST_ROWS:
        raise InputError(f"an offloaded shard has under 2**31 rows. Cut these {height:,}.")


def _empty_store(
    height: int, origin: tuple[int, ...], device: torch.device, storage: tuple[Any, ...]
) -> RowStore:
    return RowStore(height, origin, device, StorageConfig(*storage))


torch.serialization.add_safe_globals([_empty_store])
