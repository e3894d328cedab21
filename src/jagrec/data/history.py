"""Earlier events as features: counts, recency and labels of a row's user, its item and the pair.

They are computed for each batch, by the same code in training and in scoring. A row sees only the
events strictly before its time.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jagrec.data.arrays import Arrays, bounds_of
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.hashing import mixed, raw_ids_of

NAME = "earlier events"
ENTITIES = "user", "item", "pair"
LISTS = "liked_items", "other_items"  # By whether the first label was above its mean.
LIST_LENGTH = 30
RECENT_SHARE, LATEST_EVENTS, PRIOR_WEIGHT = 0.05, 5, 3.0
_ARRAYS = "actors", "clock", "labels", "items"


class _Index(NamedTuple):
    """Events by entity, and then in order of time."""

    keys: np.ndarray  # Ascending, with one more that nothing reaches.
    places: np.ndarray  # For each entry: its key's number * `stride` + its event.
    stride: int

    @staticmethod
    def of(keys: np.ndarray, events: np.ndarray, stride: int) -> "_Index":
        distinct, numbers = np.unique(keys, return_inverse=True)
        places = np.sort(numbers * stride + events)
        return _Index(np.r_[distinct, np.uint64(2**64 - 1)], places, stride)

    def entries_before(self, keys: np.ndarray, *events: np.ndarray | int) -> list[np.ndarray]:
        """Return where each key's entries reach these events. An unknown key has none."""
        numbers = self.keys.searchsorted(keys)
        first = np.where(self.keys[numbers] == keys, numbers, len(self.keys)) * self.stride
        return [self.places.searchsorted(first + event) for event in events]


@dataclass(frozen=True)
class History:
    """The events that a model knows, in order of time."""

    time: str | None  # The column. Without one, events are timed by their rows' numbers.
    item: int  # Among the categorical columns.
    label_means: list[float]
    label_scales: list[float]
    actors: np.ndarray  # [events, 2]: the user's and the item's 64-bit ids.
    clock: np.ndarray
    labels: np.ndarray  # [events, labels], with NaN where missing.
    items: np.ndarray  # Each item's table row, or under an id map its id.

    @staticmethod
    def empty(time: str | None, item: int, means: list[float], scales: list[float]) -> "History":
        events = np.empty((0, 2), np.int64), np.empty(0), np.empty((0, len(means)), np.float32)
        return History(time, item, means, scales, *events, np.empty(0, np.int32))

    def with_rows(self, rows: Mapping[str, np.ndarray], drops_known: bool = False) -> "History":
        """Return it with these encoded rows as events. In a timed log, those need a time."""
        clock, count = rows["clock"], len(rows["clock"])
        if self.time is None:
            clock = len(self.clock) + np.arange(count, dtype=np.float64)
        labels = rows["labels"].reshape(count, len(self.label_means))
        is_kept = ~np.isnan(clock)
        if drops_known:
            is_kept &= ~np.isin(
                stamps_of(rows["actors"], clock), stamps_of(self.actors, self.clock)
            )
        new = rows["actors"], clock, labels, rows["ids"][:, self.item]
        both = {
            name: np.concatenate([getattr(self, name), values[is_kept]])
            for name, values in zip(_ARRAYS, new, strict=True)
        }
        # Events of one time are ordered by their ids, so that the order of files does not matter.
        order = np.lexsort([*both["labels"].T, *both["actors"].T[::-1], both["clock"]])
        ordered: dict[str, Any] = {name: values[order] for name, values in both.items()}
        return replace(self, **ordered)

    @functools.cached_property
    def inputs(self) -> list[tuple[str, str, int | None]]:
        """For each dense input: its entity, what it takes, and from which label."""
        takes: list[tuple[str, int | None]] = [("count", None), ("recent", None), ("age", None)]
        takes += [(take, i) for take in ("mean", "latest") for i in range(len(self.label_means))]
        return [*((of, *take) for of in ENTITIES for take in takes), ("log", "age", None)]

    def features(
        self, rows: Arrays, lags: np.ndarray | None = None
    ) -> tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
        """Return the dense inputs, and the lengths and items of each of LISTS.

        Args:
            lags: How many of the latest events each row does not see.
        """
        clock, (index, entry_sums, log_sums) = rows["clock"], self._entities
        if not len(self.clock):
            nothing = np.zeros(len(clock), np.int32), self.items
            return np.zeros((len(clock), len(self.inputs)), np.float32), [nothing] * len(LISTS)
        cut = self.clock.searchsorted(clock)  # NaN comes after all.
        now = np.where(np.isnan(clock), self.clock[-1] + 1, clock)
        cut = cut if lags is None else np.maximum(cut - lags, 0)
        keys = _entity_keys(rows["actors"])
        recent_cut = cut - (cut * RECENT_SHARE).astype(np.int64)
        first, recent, end = index.entries_before(keys, 0, recent_cut, cut)
        last = self.clock[index.places[end - 1] % index.stride] if len(index.places) else now
        counts = np.log1p([end - first, end - recent]) / 2
        ages = np.log1p(np.where(end > first, now - last, 0)) / 8
        prior = _shrunk(log_sums[cut], 0.0)
        means = [
            _shrunk(entry_sums[end] - entry_sums[start], prior) - prior
            for start in (first, np.maximum(first, end - LATEST_EVENTS))
        ]
        by_entity = np.concatenate([np.stack([*counts, ages], axis=2), *means], axis=2)
        log_age = np.log1p(np.where(cut > 0, now - self.clock[cut - 1], 0)) / 8
        dense = np.concatenate([*by_entity, log_age[:, None]], axis=1, dtype=np.float32)
        return dense, [self._latest_items(one, keys[0], cut) for one in self._lists]

    def to_stored(self) -> tuple[dict[str, Any], Arrays]:
        about = {"time": self.time, "item": self.item}
        return about, {f"history-{name}": getattr(self, name) for name in _ARRAYS}

    @staticmethod
    def from_stored(
        about: Mapping[str, Any], arrays: Arrays, means: list[float], scales: list[float]
    ) -> "History":
        events = (arrays[f"history-{name}"] for name in _ARRAYS)
        return History(about["time"], about["item"], means, scales, *events)

    @functools.cached_property
    def _is_named(self) -> np.ndarray:
        """[entities, events]. Rows without a user are not those of one user."""
        has_user, has_item = raw_ids_of(StringColumn.of([""])) != self.actors.T
        return np.stack([has_user, has_item, has_user & has_item])

    @functools.cached_property
    def _entities(self) -> tuple[_Index, np.ndarray, np.ndarray]:
        """The index; and the running counts and sums of labels, over its entries and the log."""
        stride = len(self.clock) + 1
        index = _Index.of(
            _entity_keys(self.actors)[self._is_named], self._is_named.nonzero()[1], stride
        )
        labels = (self.labels.astype(np.float64) - self.label_means) / self.label_scales
        terms = np.stack([~np.isnan(labels), np.nan_to_num(labels)], axis=2)
        return index, _running(terms[index.places % stride]), _running(terms)

    @functools.cached_property
    def _lists(self) -> list[_Index]:
        users, is_liked = _entity_keys(self.actors)[0], self.labels[:, 0] > self.label_means[0]
        kinds = (np.flatnonzero(self._is_named[2] & chosen) for chosen in (is_liked, ~is_liked))
        return [_Index.of(users[events], events, len(self.clock) + 1) for events in kinds]

    def _latest_items(
        self, index: _Index, users: np.ndarray, cut: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        first, end = index.entries_before(users, 0, cut)
        lengths = np.minimum(end - first, LIST_LENGTH)
        bounds = bounds_of(lengths)
        entries = (end - bounds[1:]).repeat(lengths) + np.arange(bounds[-1])
        return lengths, self.items[index.places[entries] % index.stride]


def _entity_keys(actors: np.ndarray) -> np.ndarray:
    """Return [entities, rows] hashes."""
    users, items = mixed(actors.T.astype(np.uint64))
    return mixed(np.stack([users, ~items, users + mixed(items + np.uint64(1))]))


def stamps_of(actors: np.ndarray, clock: np.ndarray) -> np.ndarray:
    return _entity_keys(actors)[2] ^ mixed(np.ascontiguousarray(clock).view(np.uint64))


def _running(terms: np.ndarray) -> np.ndarray:
    sums = np.zeros((len(terms) + 1, *terms.shape[1:]))
    terms.cumsum(axis=0, out=sums[1:])
    return sums


def _shrunk(sums: np.ndarray, prior: np.ndarray | float) -> np.ndarray:
    return (sums[..., 1] + PRIOR_WEIGHT * prior) / (sums[..., 0] + PRIOR_WEIGHT)
