"""Sorted zero-collision hashing: the best ids have rows of their own, and all others share one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagrec.idmaps import revision, revision_on_cpu
from jagrec.idmaps.base import (
    QUERIES,
    SEED,
    STEPS,
    Answer,
    Features,
    IdMap,
    Request,
    Runs,
    refuse,
    rows_held,
)
from jagrec.idmaps.buckets import NO_ROW, VACANT, Bucket
from jagrec.idmaps.policies import Policy
from jagrec.jagged import JaggedTensor
from jagrec.kernels.rng import make_key
from jagrec.kernels.slots import COLLIDED, HIT, INSERTED, OUTCOMES, TOOK_OVER
from jagrec.support.devices import fetch
from jagrec.support.errors import whole_number
from jagrec.support.sets import are_in

# [buckets, any number, 2]: the ids seen since the last revision, with their steps. Then zeros.
_HISTORY = "_mch_history"


class MCHManagedCollisionModule(IdMap):
    """Sorted zero-collision hashing (MCH): the ids that score best have rows of their own.

    Args:
        zch_size: The number of rows.
        eviction_policy: How ids are scored.
        eviction_interval: Every so many training calls, the rows are given out anew.
        input_hash_func: If given, ids are first replaced by input_hash_func(ids, input_hash_size).
        mch_size: Has no effect, as in TorchRec. Nor has `mch_hash_func`.
        buckets: The equal parts that the rows form. Each is a map by itself, whose last row is
            for all its ids that have none. Ranks hold whole buckets.
    """

    _STATE = (
        "_mch_sorted_raw_ids",
        "_mch_remapped_ids_mapping",
        "_mch_counts",
        "_mch_last_access_iter",
    )
    evicts, _learns_in_remap = True, False
    _mch_history = None  # get_state_dict() wants an attribute for each key of the state_dict.

    def __init__(
        self,
        zch_size: int,
        device: torch.device | str | None,
        eviction_policy: Policy,
        eviction_interval: int,
        input_hash_size: int = 2**63 - 1,
        input_hash_func: Callable[[Tensor, int], Tensor] | None = None,
        mch_size: int | None = None,
        mch_hash_func: Callable[[Tensor, int], Tensor] | None = None,
        name: str | None = None,
        output_global_offset: int = 0,
        output_segments: None = None,
        buckets: int = 1,
    ) -> None:
        super().__init__(zch_size, buckets)
        refuse(
            type(self).__name__,
            output_global_offset=output_global_offset != 0,
            output_segments=output_segments is not None,
        )
        if not isinstance(eviction_policy, Policy):
            raise TypeError(
                f"eviction_policy is {eviction_policy!r}. Use LFU_EvictionPolicy(), "
                "LRU_EvictionPolicy() or DistanceLFU_EvictionPolicy() from jagrec."
            )
        whole_number("zch_size / buckets", self._bucket_size, 2)
        self._policy = eviction_policy
        self._interval = whole_number("eviction_interval", eviction_interval)
        self._input_size = whole_number("input_hash_size", input_hash_size, 0, 2**64)
        self._input_hash = input_hash_func
        self._history: dict[int, list[Tensor]] = {}
        self._waiting: dict[int, Any] = {}  # How many entries of each bucket's history count.
        self._backlog = 0
        self._allocate(device)

    def input_size(self) -> int:
        return self._input_size

    def preprocess(self, features: Features) -> Features:
        hashed = {}
        for name, bags in features.items():
            ids = self.hash_inputs(bags.values().long(), [(name, 0, len(bags.values()))])
            hashed[name] = JaggedTensor(ids, bags.weights_or_none(), bags.lengths())
        return hashed

    def profile(self, features: Features) -> Features:
        self._called(features, learns=True, hashes=False)
        return features

    def resident_ids(self) -> tuple[Tensor, Tensor]:
        if not self._held:
            return super().resident_ids()
        ids, rows, counts, _ = map(self._local, self._STATE)
        is_own = (counts > 0) & ((rows + 1) % self._bucket_size > 0)  # Not a shared row.
        return ids[is_own], rows[is_own]

    def assign(self, rows: np.ndarray, ids: np.ndarray, is_owned: np.ndarray) -> None:
        state = [
            self._local(name).view(-1, self._bucket_size) for name in self._STATE if self._held
        ]
        for columns in zip(*state, strict=True):
            owners, numbers, counts, _ = own = [one[:-1].cpu().numpy().copy() for one in columns]
            is_given = are_in(numbers, rows)
            at = rows.searchsorted(numbers[is_given])
            owners[is_given], counts[is_given] = np.where(is_owned, ids, VACANT)[at], is_owned[at]
            order = np.lexsort([counts == 0, owners])
            for column, values in zip(columns, own, strict=True):
                column[:-1] = torch.from_numpy(values[order]).to(column.device)

    def shared_rows(self, bucket: int = 0) -> range:
        return super().shared_rows(bucket)[-1:]

    @classmethod
    def _answer(cls, requests: Sequence[Request], ids: Tensor, rows: Tensor) -> list[Answer]:
        pending = []
        for request in requests:
            assert isinstance(request.map, cls)
            wanted = torch.cat([ids[start:end] for _, start, end in request.runs])
            found, *results = request.map._map(wanted, request)
            parts = found.split([end - start for _, start, end in request.runs])
            for (_, start, end), part in zip(request.runs, parts, strict=True):
                rows[start:end] = part
            pending += results
        arrived = [tensor.numpy() for tensor in fetch(*pending)]  # One wait for all maps.
        return list(map(_answer_from, arrived[::2], arrived[1::2]))

    def _map(self, ids: Tensor, request: Request) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows; and if it writes, figures for each bucket, and the changed rows."""
        state = [self._local(name).view(-1, self._bucket_size) for name in self._STATE]
        rows, figures, changed = torch.zeros_like(ids), [ids.new_zeros(0, 6)], [ids[:0]]
        steps = revision_on_cpu if ids.is_cpu else revision
        homes = ids % self._buckets if self._buckets > 1 else torch.zeros_like(ids)
        for b, *columns in zip(self._held, *state, strict=True):
            bucket, tally, is_mine = Bucket(*columns), ids.new_zeros(3), homes == b
            if request.writes:
                self._history.setdefault(b, []).append(_sightings(ids, is_mine, request.now))
                self._waiting[b] = self._waiting.get(b, 0) + (uses := is_mine.count_nonzero())
                if request.now % self._interval == 0:
                    seen, seed = torch.cat(self._history.pop(b)), make_key(request.now, b)
                    given, tally = steps.revise(
                        bucket, seen, request.now, self._policy, request.pinned, seed
                    )
                    self._waiting[b] *= 0
                    changed.append(given)
            own = steps.fill_rows(bucket, ids, is_mine, rows)
            if request.writes:
                figures.append(torch.cat([tally, torch.stack([uses, own, self._waiting[b]])])[None])
        return rows, torch.cat(figures), torch.cat(changed)

    def record(self, answer: Answer, queries: int) -> None:
        super().record(answer, queries)
        self._backlog = answer.backlog

    def settings(self) -> dict[str, Any]:
        policy = type(self._policy).__name__, getattr(self._policy, "decay_exponent", None)
        return super().settings() | {"policy": policy, "eviction_interval": self._interval}

    def _blank(self, name: str, rows: range) -> Tensor:
        if name == self._STATE[1]:
            return torch.arange(rows.start, rows.stop, device="cpu")
        return torch.tensor([VACANT if name == self._STATE[0] else 0], device="cpu")

    def _capacity(self) -> int:
        return self._size - self._buckets

    def hash_inputs(self, ids: Tensor, runs: Runs) -> Tensor:
        if self._input_hash is None:
            return ids
        for _, start, end in runs:
            hashed = self._input_hash(ids[start:end], self._input_size)
            if hashed.shape != (end - start,) or hashed.is_floating_point():
                raise ValueError("input_hash_func has to return an integer for each id.")
            ids = ids.slice_scatter(hashed.long(), 0, start, end)
        return ids

    def resized_entries(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
        return {_HISTORY: self._empty_history(shapes[_HISTORY][1])} if _HISTORY in shapes else {}

    def _allocate(self, device: torch.device | str | None) -> None:
        super()._allocate(device)
        self._history, self._waiting, self._backlog = {}, {}, 0

    def _convert_tensors(self, convert: Callable[[Tensor], Tensor], recurse: bool) -> None:
        self._history = {b: list(map(convert, seen)) for b, seen in self._history.items()}
        self._waiting = {b: convert(count) for b, count in self._waiting.items()}
        super()._convert_tensors(convert, recurse)

    def _empty_history(self, length: int) -> Tensor:
        held = torch.zeros(len(self._held), length, 2, dtype=torch.int64, device=self.device)
        return self._from_pieces(
            [held] if self._held else [], (self._buckets, length, 2), self.device
        )

    def _extras(self) -> dict[str, Tensor]:
        history = self._empty_history(max(self._backlog, 1))
        for b, parts in self._history.items():
            seen, held = torch.cat(parts), rows_held(history, self._held.start, len(self._held))
            seen = seen[seen[:, 1] > 0]
            # In the order of the ids, so that it does not depend on which rank sent them.
            held[b - self._held.start, : len(seen)] = seen[seen[:, 0].argsort(stable=True)]
        return super()._extras() | {_HISTORY: history}

    def _load_extras(self, found: Mapping[str, Tensor]) -> None:
        super()._load_extras(found)
        held = rows_held(found[_HISTORY], self._held.start, len(self._held)) if self._held else ()
        pairs = zip(self._held, held, strict=True)
        self._history = {b: [seen[seen[:, 1] > 0].to(self.device)] for b, seen in pairs}
        self._waiting = {b: (seen[:, 1] > 0).sum() for b, (seen,) in self._history.items()}
        self._backlog = found[_HISTORY].size(1)

    def _convert_from_torchrec(self, entries: dict[str, Tensor]) -> None:
        is_owned, step = entries[self._STATE[0]] != VACANT, int(entries.pop("_current_iter_tensor"))
        entries.pop("_output_segments_tensor", None)
        for name, usual in zip(self._STATE[2:], (1, step), strict=True):
            entries[name] = entries.get(name, usual) * is_owned
        order = entries[self._STATE[0]].argsort(stable=True)  # Sharded, each rank had its own list.
        entries |= {name: entries[name][order] for name in self._STATE}
        # It becomes one sorted list. TorchRec does not save the ids since its last revision.
        entries["_layout"] = torch.tensor([1])
        entries[_HISTORY] = torch.zeros(1, 1, 2, dtype=torch.int64)
        entries["_tally"] = torch.from_numpy(np.zeros(SEED + 1, np.int64))
        entries["_tally"][[INSERTED, QUERIES]] = is_owned.sum().cpu()
        entries["_tally"][STEPS] = step


def _sightings(ids: Tensor, is_mine: Tensor, step: int) -> Tensor:
    """Return [n, 2]: an id, and the step, or 0 if it does not count. A CPU leaves those out."""
    if not ids.is_cpu:
        return torch.stack([ids, is_mine * step], 1)
    mine = ids.numpy()[is_mine.numpy()]
    return torch.from_numpy(np.column_stack([mine, np.full(len(mine), step)]))


def _answer_from(figures: np.ndarray, changed: np.ndarray) -> Answer:
    given, evicted, given_now, uses, own, _ = figures.sum(0)
    counts = np.zeros(len(OUTCOMES), np.int64)
    # One occurrence of each newcomer is recounted: here, or else an earlier collision.
    hits = own - given_now
    counts[[HIT, INSERTED, TOOK_OVER, COLLIDED]] = (
        hits,
        given - evicted,
        evicted,
        uses - hits - given,
    )
    return Answer(counts, changed[changed != NO_ROW], int(figures[:, -1].max(initial=0)))
