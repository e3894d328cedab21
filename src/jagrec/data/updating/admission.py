"""Which ids gain a place in a list, and which lose theirs. An id that stays keeps its place."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jagrec.data.arrays import Arrays
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.dictionary import Dictionary
from jagrec.data.values.hashing import hashes_of
from jagrec.data.vocabulary import are_vacant, vacancies
from jagrec.support.errors import InputError

_LEAST_WAITING = 1 << 20


class Rules(NamedTuple):
    day: int  # The number of the update. The first run is 0.
    min_count: int = 1
    max_idle: int | None = None
    most: int | None = None  # Places.
    reuses_places: bool = True


class Ledger(NamedTuple):
    """What a run remembers of one list, beside its ids."""

    last_day: np.ndarray  # For each place.
    waiting: np.ndarray  # Ascending hashes of the ids that have not occurred often enough,
    counts: np.ndarray  # and how often they have.

    @staticmethod
    def stored(state: Mapping[str, np.ndarray], name: str, size: int) -> "Ledger":
        blank: list[np.ndarray] = [np.zeros(size, np.int32), *np.empty((2, 0), np.int64)]
        pairs = zip(Ledger._fields, blank, strict=True)
        return Ledger(*(state.get(f"{name}/{field}", empty) for field, empty in pairs))

    def to_stored(self, name: str) -> Arrays:
        return {f"{name}/{field}": array for field, array in self._asdict().items()}


class Admission(NamedTuple):
    ids: StringColumn  # The whole list.
    ledger: Ledger
    freed: np.ndarray  # The places that have lost their id. Some may have a new one.
    # For each id that was seen:
    places: np.ndarray  # Or -1.
    is_new: np.ndarray  # Whether it has gained its place now.
    earlier: np.ndarray  # How often it occurred while it had none.

    def unknown_share(self, counts: np.ndarray) -> float:
        """Return the share of these occurrences whose id is new, or has no place."""
        return float(counts[self.is_new | (self.places < 0)].sum() / max(counts.sum(), 1))

    def changed_places(self) -> np.ndarray:
        """Return the places that have lost an id, and those that have gained one."""
        return np.r_[self.freed, self.places[self.is_new]]


def admit(
    known: StringColumn, ledger: Ledger, seen: StringColumn, counts: np.ndarray, rules: Rules
) -> Admission:
    """Revise the list for distinct ids that were `seen` this often. Their order does not matter."""
    if rules.most is not None and len(known) > rules.most:
        raise InputError(
            "--table-rows is below the rows that a table has, and tables never shrink."
        )
    places, last_day = Dictionary(known).find(seen).astype(np.int64), ledger.last_day.copy()
    last_day[places[(places >= 0) & (counts > 0)]] = rules.day
    is_vacant, idle = are_vacant(known), rules.day - last_day
    is_freed = ~is_vacant & (idle >= (rules.max_idle or np.inf))

    hashes = hashes_of(seen).view(np.int64)
    at = ledger.waiting.searchsorted(hashes)
    earlier = np.r_[ledger.counts, 0][at] * (np.r_[ledger.waiting, 0][at] == hashes)
    totals = (earlier + counts) * (places < 0) * (counts > 0)
    new = np.flatnonzero(totals >= rules.min_count)
    new = new[np.lexsort([hashes[new], -totals[new]])]
    if rules.most is not None:
        room = rules.most - len(known) + int((is_vacant | is_freed).sum())
        others = np.flatnonzero(~is_vacant & ~is_freed & (idle > 0))
        oldest = others[last_day[others].argsort(kind="stable")][: max(len(new) - room, 0)]
        is_freed[oldest], new = True, new[: room + len(oldest)]
    places[np.r_[is_freed, False][places]] = -1

    free = np.flatnonzero((is_vacant | is_freed) & rules.reuses_places)[: len(new)]
    added = len(new) - len(free)
    places[new] = np.r_[free, len(known) + np.arange(added)]
    freed, last_day = np.flatnonzero(is_freed), np.r_[last_day, np.zeros(added, np.int32)]
    last_day[places[new]] = rules.day
    ids = with_ids(with_ids(known, freed, vacancies(freed)), places[new], seen[new])
    is_new = np.bincount(new, minlength=len(seen)) > 0
    ledger = _waiting(ledger._replace(last_day=last_day), hashes, totals * ~is_new, counts > 0)
    return Admission(ids, ledger, freed, places, is_new, earlier)


def with_ids(ids: StringColumn, places: np.ndarray, others: StringColumn) -> StringColumn:
    """Return the list with `others` at these places, which may go on beyond its end."""
    more = np.zeros(max(places.max(initial=-1) + 1 - len(ids), 0), np.int64)
    longer = StringColumn(ids.data, np.r_[ids.starts, more], np.r_[ids.ends, more])
    return longer.replaced(places, StringColumn.between(*others.packed()))


def _waiting(ledger: Ledger, hashes: np.ndarray, totals: np.ndarray, is_seen: np.ndarray) -> Ledger:
    """With too many, all counts fall alike, so that the rarest ids are forgotten (Misra-Gries)."""
    is_kept = ~np.isin(ledger.waiting, hashes[is_seen])
    waiting = np.r_[ledger.waiting[is_kept], hashes[is_seen]]
    counts = np.r_[ledger.counts[is_kept], totals[is_seen]].astype(np.int64)
    if len(counts) > (most := max(_LEAST_WAITING, 2 * len(ledger.last_day))):
        counts -= np.partition(counts, -most)[-most]
    order = np.flatnonzero(counts > 0)
    order = order[waiting[order].argsort()]
    return Ledger(ledger.last_day, waiting[order], counts[order])
