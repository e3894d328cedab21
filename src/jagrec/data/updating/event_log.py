"""Change the log that a retrieval model holds: drop events, add some, and hold some out."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jagrec.data.arrays import bounds_of
from jagrec.data.config import DataConfig, SplitMethod
from jagrec.data.events.catalogue import Catalogue
from jagrec.data.events.histories import Histories
from jagrec.data.events.overlap import without_known
from jagrec.data.events.reading import Events

_VALID_FRACTION, _FEWEST_RETURNING = 0.1, 3


class Merged(NamedTuple):
    whole: Histories
    new: Histories  # The events that the training sources have added.
    # Places in `whole`, for each user:
    firsts: np.ndarray  # The first new event.
    later: np.ndarray  # From here on, all are new. It is after `firsts` if one has come late.
    training_ends: np.ndarray  # The events of the validation sources start here.
    repeated: int  # Events that were known already.


def without(
    log: Histories, users: np.ndarray, items: np.ndarray, num_users: int, num_items: int
) -> Histories:
    """Return the log without the events of these users and these items. It may gain users."""
    owners, numbers, times = log.flat()
    is_kept = np.bincount(users, minlength=num_users)[owners] == 0
    is_kept &= np.bincount(items, minlength=num_items)[numbers] == 0
    bounds = bounds_of(np.bincount(owners[is_kept], minlength=num_users))
    return Histories.between(bounds, numbers[is_kept], times[is_kept])


def merged(before: Histories, events: Events, training: int, catalogue: Catalogue) -> Merged:
    """The first `training` events take their places in time. The others come after all."""
    new = _unknown(before, events, slice(training), catalogue)
    whole = trained = _joined(before, new, is_in_order=True)
    if training < len(events.items):
        valid = _unknown(trained, events, slice(training, None), catalogue)
        whole = _joined(trained, valid, is_in_order=False)
    earliest, latest = _extremes(new, np.minimum, np.inf), _extremes(before, np.maximum, -np.inf)
    firsts, later = (
        whole.starts + _counts_before(trained, times)
        for times in (earliest, np.nextafter(latest, np.inf))
    )
    repeated = int((events.items >= 0).sum()) - len(whole.items) + len(before.items)
    return Merged(whole, new, firsts, later, whole.starts + trained.lengths, repeated)


def held_out(
    log: Histories, later: np.ndarray, config: DataConfig, catalogue: Catalogue
) -> tuple[np.ndarray, SplitMethod]:
    """Return where each user's held-out events start, and how they were chosen.

    They are the latest of the events from `later` on; or if too few users have those, some users'
    last basket.
    """
    share, new = config.valid_fraction or _VALID_FRACTION, replace(log, starts=later)
    if catalogue.order != "positions" and config.split != "last":
        time = np.quantile(new.flat()[2], 1 - share, method="higher")
        known = np.maximum(log.starts + _counts_before(log, np.full(len(log), time)), later)
        is_mostly_kept = 2 * (known - later).sum() >= new.lengths.sum()
        if config.split or (count_returning(log, known) >= _FEWEST_RETURNING and is_mostly_kept):
            return known, "time"
    lasts = log.starts + _counts_before(log, log.times[log.ends - 1])
    users = np.flatnonzero((new.lengths > 0) & (lasts > log.starts))
    wanted = max(round(share * len(users)), min(_FEWEST_RETURNING, len(users) // 2), 1)
    users, known = np.random.default_rng(0).permutation(users)[:wanted], log.ends.copy()
    known[users] = lasts[users]
    return known, "last"


def count_returning(log: Histories, known: np.ndarray) -> int:
    """Count the users who have events both before `known` and from there on."""
    return int(((log.starts < known) & (known < log.ends)).sum())


def _unknown(log: Histories, events: Events, rows: slice, catalogue: Catalogue) -> Histories:
    """Return those of these events whose item has a number, and that the log does not have."""
    owners, items, times = (one[rows][events.items[rows] >= 0] for one in events)
    found = Histories.grouped(owners, items, times, len(log))
    if catalogue.order != "times" and not catalogue.is_sequences:
        return found
    # Only the histories of the day's users can have them.
    theirs = replace(log, ends=np.where(found.lengths > 0, log.ends, log.starts))
    return without_known(theirs, found, has_times=catalogue.order == "times")


def _joined(log: Histories, new: Histories, is_in_order: bool) -> Histories:
    """Put the new events after each user's own; or `is_in_order`, an early one in its place."""
    owners, items, times = new.flat()
    places = log.ends[owners]
    if is_in_order and len(log.times):
        is_early = (log.lengths[owners] > 0) & (times < log.times[places - 1])
        for i in np.flatnonzero(is_early):
            start = log.starts[owners[i]]
            places[i] = start + log.times[start : places[i]].searchsorted(times[i], "right")
    both = np.insert(log.items, places, items), np.insert(log.times, places, times)
    return Histories.between(bounds_of(log.lengths + new.lengths), *both)


def _extremes(log: Histories, choose: np.ufunc, otherwise: float) -> np.ndarray:
    """Return each user's least or greatest time. Validation events may be out of order."""
    found, (owners, _, times) = np.full(len(log), otherwise), log.flat()
    choose.at(found, owners, times)
    return found


def _counts_before(log: Histories, times: np.ndarray) -> np.ndarray:
    """Count each user's events before that user's time."""
    owners, _, own = log.flat()
    return np.bincount(owners[own < times[owners]], minlength=len(log))
