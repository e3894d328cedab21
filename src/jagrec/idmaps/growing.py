"""An id map whose table grows with its ids."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from jagrec.idmaps.base import Answer, IdMap, Request, Runs, rows_held
from jagrec.idmaps.growing_bucket import GrowingBucket, Rules
from jagrec.kernels.cpu import growing as kernels
from jagrec.kernels.cpu.threads import count_workers
from jagrec.kernels.slots import HIT, OUTCOMES, TOOK_OVER
from jagrec.support.devices import fetch, upload
from jagrec.support.errors import whole_number
from jagrec.support.settings import bytes_in

_ROWS, _WAITING = "_growing_rows", "_growing_counts"
_GROWTH, _BYTES_AN_ID, _BYTES_A_ROW = 1.5, 128, 64
_LATEST, _MOST_ROWS = 2**32 - 1, kernels.ROW_MASK - 1
_CPU, _NONE = torch.device("cpu"), np.empty(0, np.int64)


class GrowingIdMap(IdMap):
    """Gives each id that recurs a row of its own. Its collection adds rows as they are needed.

    Row k of bucket b is row k * buckets + b of the table. Ids with none share their bucket's first.
    The map is in host memory, whatever device its table is on.

    Args:
        size: The rows to start with.
        min_count: An id gets a row once training calls have had it this often.
        ttl: It loses that after this long without a use, or up to a quarter later.
        max_rows: At this size, new ids take the rows that were used longest ago.
        memory_budget: The same, as the bytes of the table's weights and optimizer state: "8GB".
        buckets: The equal parts that the rows form. Ranks hold whole buckets.
        clock: The time for `ttl`: "steps" (its training calls), or a function that returns the
            data's own time as an integer below 2**32.
    """

    evicts = grows = True
    _growing_rows = _growing_counts = None  # get_state_dict() wants an attribute for each key.

    def __init__(
        self,
        size: int,
        *,
        min_count: int = 1,
        ttl: int | None = None,
        max_rows: int | None = None,
        memory_budget: int | str | None = None,
        buckets: int = 1,
        clock: Literal["steps"] | Callable[[], int] = "steps",
    ) -> None:
        super().__init__(size, buckets)
        if clock != "steps" and not callable(clock):
            raise ValueError(f"clock is {clock!r}. Use 'steps', or a function.")
        self._min_count, self._clock = whole_number("min_count", min_count), clock
        self._ttl = None if ttl is None else whole_number("ttl", ttl, 0, _LATEST)
        self._max_rows = _MOST_ROWS
        if max_rows is not None:
            self._max_rows = whole_number("max_rows", max_rows, 2 * self._buckets, _MOST_ROWS)
        if isinstance(memory_budget, str):
            try:
                memory_budget = bytes_in(memory_budget)
            except ValueError as wanted:
                raise ValueError(f"memory_budget is {memory_budget!r}. Give {wanted}.") from None
        self.memory_budget = (
            None if memory_budget is None else whole_number("memory_budget", memory_budget)
        )
        self.row_bytes: int | None = None  # Its collection tells it.
        self._allocate(None)

    def counters(self) -> dict[str, float]:
        found = super().counters()
        return found | {"occupancy": 1 - int(self.open_slots()) / max(self._capacity(), 1)}

    def open_slots(self) -> Tensor:
        return super().open_slots() + int(self._tally[TOOK_OVER])

    def resident_ids(self) -> tuple[Tensor, Tensor]:
        ids, rows = [_NONE], [_NONE]
        for b, bucket in zip(self._held, self._parts, strict=True):
            ids.append(bucket.owners[bucket.is_owned])
            rows.append(np.flatnonzero(bucket.is_owned) * self._buckets + b)
        return torch.from_numpy(np.concatenate(ids)), torch.from_numpy(np.concatenate(rows))

    def owners_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ids, is_owned = np.zeros(len(rows), np.int64), np.zeros(len(rows), bool)
        numbers, homes = np.divmod(rows, self._buckets)
        for b, bucket in zip(self._held, self._parts, strict=True):
            mine = np.flatnonzero((homes == b) & (numbers < len(bucket.owners)))
            ids[mine], is_owned[mine] = bucket.owners[numbers[mine]], bucket.is_owned[numbers[mine]]
        return ids, is_owned

    def assign(self, rows: np.ndarray, ids: np.ndarray, is_owned: np.ndarray) -> None:
        numbers, homes = np.divmod(rows, self._buckets)
        for b, bucket in zip(self._held, self._parts, strict=True):
            bucket.assign(numbers[homes == b], ids[homes == b], is_owned[homes == b])

    def shared_rows(self, bucket: int = 0) -> range:
        return range(bucket, bucket + 1)

    def settings(self) -> dict[str, Any]:
        limits = {"max_rows": self._max_rows, "memory_budget": self.memory_budget}
        own = {"buckets": self._buckets, "min_count": self._min_count, "ttl": self._ttl}
        return {"size": self._size} | own | limits

    def bucket_bytes(self) -> int:
        return self._bucket_size * _BYTES_A_ROW

    def resize(self, size: int) -> None:
        if size < self._size:  # For a state that is about to be loaded.
            self._allocate(None)
        self._size, self._bucket_size = size, size // self._buckets

    def request(self, runs: Runs, trains: bool, pinned: Tensor, seed: int | None = None) -> Request:
        request = super().request(runs, trains, pinned, seed)
        if request.writes and self.memory_budget and self.row_bytes is None:
            raise ValueError("a map knows the size of a row only in a collection. Give max_rows.")
        held = self._size * (self.row_bytes or 0)
        if request.writes and self.memory_budget and held > self.memory_budget:
            raise ValueError(
                f"the table's {self._size:,} rows take {held:,} bytes, and its memory_budget is "
                f"{self.memory_budget:,}. A table never shrinks: raise that, or give max_rows."
            )
        if request.writes and callable(self._clock):
            return request._replace(now=whole_number("the clock's time", self._clock(), 0, _LATEST))
        return request

    def record(self, answer: Answer, queries: int) -> None:
        super().record(answer, queries)
        self._most_waiting = max(answer.backlog, 1)
        if answer.top > self._bucket_size:
            roomy = min(int(_GROWTH * self._bucket_size), self._most_rows())
            self.resize(max(answer.top, roomy) * self._buckets)

    def resized_entries(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
        return {name: self._entry(shapes[name][1]) for name in (_ROWS, _WAITING) if name in shapes}

    @classmethod
    def _answer(cls, requests: Sequence[Request], ids: Tensor, rows: Tensor) -> list[Answer]:
        raw, *pins = (ids, *(request.pinned for request in requests))
        if not ids.is_cpu:
            raw, *pins = fetch(raw, *pins)
        found, tables, runs = rows if ids.is_cpu else torch.empty_like(raw), list[int](), []
        maps = [request.map for request in requests if isinstance(request.map, cls)]
        for own, request in zip(maps, requests, strict=True):
            runs += own._runs(request, len(tables) // 2)
            for bucket in own._parts:
                tables += bucket.slots.ctypes.data, len(bucket.slots)
        total = sum(run[1] - run[0] for run in runs)
        workers, words = count_workers(total * _BYTES_AN_ID), np.array(runs, np.int64)
        listed = torch.from_numpy(np.array(tables, np.int64)), torch.from_numpy(words)
        kernels.find.complete(4 * workers, workers, *listed, total, raw, found)
        arrays = raw.numpy(), found.numpy()
        answers = [
            own._learn(request, pinned.numpy(), *arrays)
            for own, request, pinned in zip(maps, requests, pins, strict=True)
        ]
        for start, end, *_ in () if ids.is_cpu else runs:
            rows[start:end] = upload(found[start:end], rows.device)
        return answers

    def _runs(self, request: Request, first_table: int) -> list[tuple[int, ...]]:
        """As `find` takes them."""
        about = first_table - self._held.start, self._buckets, request.writes
        stamp = request.now if request.writes else -1
        return [(start, end, *about, stamp) for _, start, end in request.runs]

    def _learn(
        self, request: Request, pinned: np.ndarray, ids: np.ndarray, rows: np.ndarray
    ) -> Answer:
        """Count the ids that `find` has missed, and fill in their rows."""
        counts, changed, buckets = np.zeros(len(OUTCOMES), np.int64), [_NONE], self._buckets
        if not request.writes:
            return Answer(counts, _NONE)
        found = [start + (rows[start:end] < 0).nonzero()[0] for _, start, end in request.runs]
        missed = np.concatenate(found)
        homes, limits = -1 - rows[missed], (self._min_count, self._ttl, self._most_rows())
        for b, bucket in zip(self._held, self._parts, strict=True):
            mine, kept = missed, pinned
            if buckets > 1:
                mine, kept = missed[homes == b], pinned[pinned % buckets == b] // buckets
            rules = Rules(request.now, *limits, kept)
            if len(mine) or bucket.is_due(rules):
                numbers, own, outcomes = bucket.learn(ids[mine], rules)
                rows[mine], counts = numbers * buckets + b, counts + outcomes
                changed.append(own * buckets + b)
        asked = sum(end - start for _, start, end in request.runs)
        counts[HIT] = asked - counts.sum() + counts[TOOK_OVER]
        waiting, top = map(max, zip(*((one.waiting, one.top) for one in self._parts), strict=True))
        return Answer(counts, np.concatenate(changed), waiting, top)

    def _most_rows(self) -> int:
        """Of a bucket."""
        most = self._max_rows
        if self.memory_budget and self.row_bytes:
            most = min(most, self.memory_budget // self.row_bytes)
        return most // self._buckets

    def _capacity(self) -> int:
        return self._size - self._buckets

    def _allocate(self, device: torch.device | str | None) -> None:
        self._parts, self._most_waiting = [GrowingBucket() for _ in self._held], 1

    def _entry(self, length: int) -> Tensor:
        held = torch.zeros(len(self._held), length, 2, dtype=torch.int64, device=_CPU)
        return self._from_pieces([held] if self._held else [], (self._buckets, length, 2), _CPU)

    def _extras(self) -> dict[str, Tensor]:
        rows, waiting = self._entry(self._bucket_size), self._entry(self._most_waiting)
        for b, bucket in enumerate(self._parts):
            for entry, values in zip((rows, waiting), bucket.state(self._bucket_size), strict=True):
                held = rows_held(entry, self._held.start, len(self._held))
                held[b, : len(values)] = torch.from_numpy(values)
        return super()._extras() | {_ROWS: rows, _WAITING: waiting}

    def _load_extras(self, found: Mapping[str, Tensor]) -> None:
        super()._load_extras(found)
        self.resize(found[_ROWS].size(1) * self._buckets)
        self._most_waiting, place = found[_WAITING].size(1), (self._held.start, len(self._held))
        if self._held:
            entries = (rows_held(found[name], *place).cpu().numpy() for name in (_ROWS, _WAITING))
            self._parts = list(map(GrowingBucket.of_state, *entries))
