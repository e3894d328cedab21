"""Lists as users ask for them and get them: by their own ids, in Arrow tables."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jagrec.data.config import ReadOptions
from jagrec.data.events.histories import Histories
from jagrec.data.events.id_lists import IdList
from jagrec.data.events.listed import Listed, listed_values
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.reading.block import key_of
from jagrec.data.reading.sources import Source
from jagrec.kernels.top_k import Lists
from jagrec.support.errors import InputError, quoted, whole_number
from jagrec.tasks.retrieval.fresh import Fresh, histories_of, read_fresh
from jagrec.tasks.retrieval.model import RetrievalModel
from jagrec.tasks.retrieval.ranker import Ranker

_ROWS_AT_ONCE, _MOST_TOP = 1 << 17, 100_000


class Audience(NamedTuple):
    """Who gets lists: row r is for the user labels[r], who has had histories[r]."""

    labels: Any  # Slices of it are Arrow arrays.
    histories: Histories


@dataclass(frozen=True)
class _Labels:
    ids: IdList
    numbers: np.ndarray

    def __getitem__(self, rows: slice) -> pa.Array:
        return self.ids.spelled(self.numbers[rows])


@dataclass(frozen=True)
class Recommender:
    """A model, with what one request changes of it."""

    model: RetrievalModel
    ranker: Ranker
    fresh: Fresh | None = None

    @staticmethod
    def of(
        model: RetrievalModel, exact: bool = False, items: Listed | None = None
    ) -> "Recommender":
        """With `items`, lists have no others."""
        ranker = model.ranker
        if items is not None:
            items = _known_by(ranker, items)
            known = items.in_model[items.in_model >= 0]
            if not len(known):
                raise InputError(f"the model knows none of the allowed items ({items.origin}).")
            _warn_of_unknown(items, "allowed items", "cannot be recommended")
            ranker = ranker.only(known)
        elif exact and ranker.clusters:
            ranker = replace(ranker, clusters=None)
        return Recommender(model, ranker)

    def with_events(
        self, sources: Sequence[Source], options: ReadOptions, bad_rows: BadRows
    ) -> "Recommender":
        """Let these events count: in their users' histories, and in what is popular."""
        catalogue = self.model.catalogue
        fresh = read_fresh(catalogue, self.model.histories, sources, options, bad_rows)
        _, items, times = fresh.events.flat()
        is_known = items < len(catalogue.items)
        if unknown := len(items) - int(is_known.sum()):
            message = f"{unknown:,} of the {len(items):,} new events have an item that the model"
            warnings.warn(f"{message} does not know. They are left out.", stacklevel=1)
        trends = self.ranker.trends.with_events(items[is_known], times[is_known])
        return Recommender(self.model, replace(self.ranker, trends=trends), fresh)

    def audience(self, users: Listed | None = None) -> Audience:
        """Return these users; or else those of the fresh events; or else all of the model's."""
        model, fresh = self.model, self.fresh
        if users is None and fresh is None:
            everyone = np.flatnonzero(model.histories.lengths)
            return Audience(_Labels(model.catalogue.users, everyone), model.histories[everyone])
        if fresh is None:
            assert users is not None
            histories = histories_of(model.histories, users.in_model)
            return Audience(_Labels(users.ids, users.numbers), histories)
        whole = fresh.whole(len(model.catalogue.items))
        if users is None:
            return Audience(_Labels(fresh.users, np.arange(len(whole))), whole)
        in_fresh = fresh.users.find(users.ids)[users.numbers]
        others = histories_of(model.histories, np.where(in_fresh < 0, users.in_model, -1))
        events = zip(histories_of(whole, in_fresh).flat(), others.flat(), strict=True)
        owners, items, times = map(np.concatenate, events)
        histories = Histories.grouped(owners, items, times, len(in_fresh))
        return Audience(_Labels(users.ids, users.numbers), histories)

    def audience_of(self, histories: Iterable[Any]) -> Audience:
        """Return users who have just had these items, oldest first. They are numbered from 0."""
        lists = _values_of(histories)
        if any(isinstance(one, str | bytes) or not isinstance(one, Iterable) for one in lists):
            raise TypeError("histories is a list of lists of items, such as [['i3', 'i9']].")
        lists = list(map(_values_of, lists))
        flat = [item for items in lists for item in items]
        listed = listed_values(flat, self.model.catalogue.items, "histories")
        _warn_of_unknown(listed, "items", "are left out")
        sizes = np.array(list(map(len, lists)), np.int64)
        users, ends = np.arange(len(lists)).repeat(sizes), sizes.cumsum()
        times = self.ranker.trends.now - (ends[users] - 1 - np.arange(len(flat)))
        kept = listed.in_model >= 0
        found = Histories.grouped(users[kept], listed.in_model[kept], times[kept], len(lists))
        return Audience(pa.array(np.arange(len(lists))), found)

    def lists(self, audience: Audience, top: int, seen: str) -> Iterator[pa.Table]:
        """Yield at least one table. Its `source` is "history", or "popular" for an unknown user."""
        catalogue, top = self.model.catalogue, whole_number("top", top, most=_MOST_TOP)
        allows_seen, names = (
            self.model.allows_seen(seen),
            (catalogue.users.name, catalogue.items.name),
        )
        for rows in _slices(len(audience.histories), top):
            histories = audience.histories[rows]
            owners, ranks, items, scores = _flat(self.ranker.lists(histories, top, allows_seen))
            sources = pa.array(["popular", "history"]).take(histories.lengths.clip(max=1)[owners])
            columns = audience.labels[rows].take(owners), ranks, catalogue.items.spelled(items)
            rank, score, source = _free(names, "rank", "score", "source")
            yield pa.table([*columns, scores, sources], [names[0], rank, names[1], score, source])

    def similar(self, items: Listed | None, top: int) -> Iterator[pa.Table]:
        """By default for every item. `score` is the cosine of the two items' vectors."""
        known, top = self.model.catalogue.items, whole_number("top", top, most=_MOST_TOP)
        if items is None:
            asked = known.by_text()
            labels = _Labels(known, asked)
        elif ((items := _known_by(self.ranker, items)).in_model < 0).any():
            raise InputError(f"the model has no item {_first_unknown(items)}.")
        else:
            asked, labels = items.in_model, _Labels(items.ids, items.numbers)
        names = [known.name, *_free([known.name], "rank", "similar", "score")]
        for rows in _slices(len(asked), top):
            owners, ranks, found, scores = _flat(self.ranker.similar(asked[rows], top))
            yield pa.table([labels[rows].take(owners), ranks, known.spelled(found), scores], names)


def _known_by(ranker: Ranker, items: Listed) -> Listed:
    """An item with neither events nor features is as good as unknown."""
    return items._replace(
        in_model=np.where(ranker.is_candidate[items.in_model], items.in_model, -1)
    )


def _values_of(items: Any) -> list[Any]:
    return items.to_pylist() if isinstance(items, pa.Array | pa.ChunkedArray) else list(items)


def _slices(count: int, top: int) -> Iterator[slice]:
    size = max(_ROWS_AT_ONCE // top, 1)
    return (slice(first, first + size) for first in range(0, max(count, 1), size))


def _flat(lists: Lists) -> tuple[np.ndarray, ...]:
    owners, places = np.nonzero(lists.items >= 0)
    return owners, places + 1, lists.items[owners, places], lists.scores[owners, places]


def _free(taken: Sequence[str], *names: str) -> list[str]:
    """The user's own columns keep their names."""
    return [f"{name}_" if name in map(key_of, taken) else name for name in names]


def _first_unknown(listed: Listed) -> str:
    return quoted(listed.ids.written[listed.numbers[listed.in_model < 0][:1]].to_list()[0])


def _warn_of_unknown(listed: Listed, what: str, fate: str) -> None:
    if count := int((listed.in_model < 0).sum()):
        warnings.warn(
            f"{listed.origin}: the model does not know {count:,} of the {len(listed.numbers):,} "
            f"{what}, such as {_first_unknown(listed)}. They {fate}.",
            stacklevel=1,
        )
