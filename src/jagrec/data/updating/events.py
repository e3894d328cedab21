"""Add new events to the log that a retrieval model holds, and their ids to its catalogue."""

import zlib
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jagrec.data import learnt
from jagrec.data.arrays import bounds_of
from jagrec.data.config import DataConfig, SplitMethod
from jagrec.data.events.catalogue import Catalogue
from jagrec.data.events.histories import Histories
from jagrec.data.events.id_lists import IdCollector, IdList
from jagrec.data.events.item_features import JoinedTokens
from jagrec.data.events.overlap import without_known
from jagrec.data.events.reading import EventReader, Events
from jagrec.data.preparing.prepared import Prepared
from jagrec.data.preparing.staging import Inputs
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.updating.admission import Admission, Ledger, Rules, admit, with_ids
from jagrec.data.updating.item_features import merged_bags
from jagrec.data.updating.update import ALL_NEW, FEWEST_TO_JUDGE, State, Update, refuse
from jagrec.data.values.cells import StringColumn
from jagrec.support.errors import InputError, quoted

_VALID_FRACTION, _FEWEST_RETURNING = 0.1, 3


@dataclass(frozen=True)
class EventUpdate(Update):
    firsts: np.ndarray  # Where each user's new events start in the log.
    new_items: np.ndarray  # Numbers that stand for another item than they did, or did for none.
    new_users: np.ndarray
    learnt: np.ndarray  # Where each user's events of the training sources end.


class _Day(NamedTuple):
    events: Events  # Of all sources, by the reader's numbers.
    training: int  # How many are of the training sources.
    learnt: learnt.Learnt
    mistakes: list[str]


def prepare_events(
    catalogue: Catalogue,
    log: Histories,
    state: State,
    config: DataConfig,
    inputs: tuple[Inputs, Inputs],
    rules: Rules,
    force: bool,
) -> EventUpdate:
    ids = [IdCollector(known.name, known) for known in (catalogue.users, catalogue.items)]
    about = catalogue.time, config, BadRows(config.skip_bad_rows), catalogue.is_sequences
    reader, origin = EventReader(ids[0], ids[1], *about, catalogue.header), inputs[0].origin
    day = _read(reader, inputs, catalogue, state)
    refuse(day.mistakes, force)
    joined = JoinedTokens(config, reader.items)
    if config.join and sorted(joined.columns) != sorted(catalogue.joined_columns):
        raise InputError(
            f"the --join files give the columns {joined.columns}, and the model has "
            f"{catalogue.joined_columns}. Give the same tables, or leave --join out."
        )
    seen = {"users": reader.users.collected(), "items": reader.items.collected()}
    found, lists, arrays = {}, {}, dict(state.arrays)
    for role, listed in ("users", catalogue.users), ("items", catalogue.items):
        counts = np.bincount(getattr(day.events, role), minlength=len(seen[role])) + 1
        own = rules if role == "items" else rules._replace(most=None, reuses_places=True)
        ledger = Ledger.stored(state.arrays, role, len(listed))
        found[role] = admit(listed.keys, ledger, seen[role].keys, counts, own)
        lists[role] = _grown(listed, seen[role], found[role])
        arrays |= found[role].ledger.to_stored(role)
    users, items = found["users"], found["items"]
    unknown = {
        seen[role].name: float((one.is_new | (one.places < 0))[getattr(day.events, role)].mean())
        for role, one in found.items()
    }
    mistakes, name = list(day.mistakes), catalogue.items.name
    if unknown[name] >= ALL_NEW and day.training >= FEWEST_TO_JUDGE:
        old, first = (
            quoted(one.written[:1].to_list()[0]) for one in (catalogue.items, seen["items"])
        )
        mistakes.append(
            f"{origin}: column {quoted(name)} seems to have changed its kind. The model knows "
            f"items such as {old}, and nearly all events have others, such as {first}."
        )

    before = _without(log, users.freed, items.freed, len(lists["users"]), len(lists["items"]))
    owners, numbers = users.places[day.events.users], items.places[day.events.items]
    times, is_training = day.events.times, np.arange(len(owners)) < day.training
    if catalogue.order != "times":  # They follow the stored ones, wherever their count starts.
        times = times - times.min() + log.latest_time() + 1
    whole, repeated, earliest = before, 0, np.full(len(before), np.inf)
    for chosen in (is_training & (numbers >= 0), ~is_training & (numbers >= 0)):
        given = owners[chosen], numbers[chosen].astype(np.int32), times[chosen]
        new, learnt_sizes = Histories.grouped(*given, len(before)), whole.lengths
        if catalogue.order == "times" or catalogue.is_sequences:
            new = without_known(whole, new, has_times=catalogue.order == "times")
        repeated += int(chosen.sum() - new.lengths.sum())
        np.minimum.at(earliest, *new.flat()[::2])
        whole = _joined(whole, new, is_in_order=whole is before)
    if not (added := int((learnt_sizes - before.lengths).sum())):
        raise InputError(f"{origin} has been learnt already: the model has all of its events.")
    if repeated > added:
        mistakes.append(f"{origin} has been learnt already: the model has most of its events.")
    notices = [*refuse(mistakes, force), *reader.notices(), *joined.notices]
    notices += [f"{repeated:,} events are known already, and are left out."] if repeated else []
    if refused := int((numbers < 0).sum()):
        notices.append(f"{refused:,} events are left out, since --table-rows has no room for them.")

    firsts, ends = _ends_before(whole, earliest), whole.starts + learnt_sizes
    known, split = (
        (ends, None) if inputs[1].sources else _held_out(whole, firsts, config, catalogue)
    )
    if not _returning(whole, known):
        raise InputError(
            f"{origin}: no user has events at several times, so nothing can be validated. Give "
            "it together with the next day."
        )
    old_bags = catalogue.feature_bounds, catalogue.feature_tokens
    new_bags = joined.bags(np.arange(len(items.places)))
    bags = merged_bags(old_bags, items.freed, new_bags, items.places, len(lists["items"]))
    titles = catalogue.titles
    if titles is not None:
        renewed = np.r_[items.freed, len(titles) : len(lists["items"])]
        titles = with_ids(titles, renewed, StringColumn.repeat("", len(renewed)))
        titles = joined.titles(items.places, titles) or titles
    stored, tensors = replace(
        catalogue,
        users=lists["users"],
        items=lists["items"],
        feature_bounds=bags[0],
        feature_tokens=bags[1],
        titles=titles,
    ).to_stored()
    events = {"bounds": np.r_[0, whole.ends], "known": known, "items": whole.items}
    events["times"] = whole.times
    metadata = {
        "settings": asdict(replace(config, split=split)),
        "split": split,
        "catalogue": stored,
        "notices": notices,
        "skipped_rows": reader.bad_rows.count,
        "arrays": {name: zlib.crc32(array.data) for name, array in events.items()},
        "tensors_crc32": zlib.crc32(bags[1].data),
        "events": {
            "users": int(np.count_nonzero(whole.lengths)),
            "items": len(lists["items"].by_text()),
            "train_events": int((known - np.minimum(firsts, known)).sum()),
            "valid_events": int((whole.ends - known).sum()),
            "rows_without_user": reader.without_user,
            "rows_without_item": reader.without_item,
        },
    }
    record = {
        "rows": added,
        "new_ids": {seen[role].name: int(one.is_new.sum()) for role, one in found.items()},
        "evictions": {seen[role].name: len(one.freed) for role, one in found.items()},
        "drift": {"unknown_ids": unknown},
    }
    return EventUpdate(
        Prepared(metadata, tensors, {"events": events}),
        state | State({"learnt": day.learnt}, arrays),
        {name: items.freed if rules.reuses_places else items.freed[:0]},
        record,
        firsts,
        np.r_[items.freed, items.places[items.is_new]],
        np.r_[users.freed, users.places[users.is_new]],
        ends,
    )


def _read(
    reader: EventReader, inputs: tuple[Inputs, Inputs], catalogue: Catalogue, state: State
) -> _Day:
    (train, valid), earlier = inputs, state.facts["learnt"]
    blocks = list(reader.read(train.sources))
    if not reader.events:
        raise InputError(" ".join([f"{train.origin} has no events.", *reader.notices()]))
    events = Events(*map(np.concatenate, zip(*blocks, strict=True)))
    marks, clock = reader.marks(*events), events.times if catalogue.order == "times" else None
    by_source = [] if clock is None else np.split(clock, reader.source_bounds[1:-1])
    mistakes = learnt.mistakes_in(train.sources, marks, by_source, catalogue.time, earlier)
    both = Events(*map(np.concatenate, zip(events, *reader.read(valid.sources), strict=True)))
    if reader.bad_rows.count > reader.events:
        raise InputError(f"most rows are bad, so skipping them will not do. {reader.notices()[-1]}")
    return _Day(
        both, len(events.users), learnt.learnt_from(train.sources, marks, clock, earlier), mistakes
    )


def _grown(known: IdList, seen: IdList, found: Admission) -> IdList:
    """New ids keep the list's type if they can: 17850.0 among integers is 17850."""
    spellings = [(one[found.is_new], known.type) for one in (seen.written, seen.keys)]
    written, kind = next((pair for pair in spellings if _fits(*pair)), (spellings[0][0], "string"))
    emptied = with_ids(known.written, found.freed, StringColumn.repeat("", len(found.freed)))
    return IdList(
        known.column, found.ids, with_ids(emptied, found.places[found.is_new], written), kind
    )


def _fits(texts: StringColumn, kind: str) -> bool:
    try:
        texts.to_arrow().cast(pa.type_for_alias(kind))
    except pa.ArrowInvalid:
        return False
    return True


def _without(
    log: Histories, users: np.ndarray, items: np.ndarray, count: int, num_items: int
) -> Histories:
    """Return the log of `count` users, without the events of these users and these items."""
    owners, numbers, times = log.flat()
    is_kept = np.bincount(users, minlength=count)[owners] == 0
    is_kept &= np.bincount(items, minlength=num_items)[numbers] == 0
    bounds = bounds_of(np.bincount(owners[is_kept], minlength=count))
    return Histories.between(bounds, numbers[is_kept], times[is_kept])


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


def _ends_before(log: Histories, times: np.ndarray) -> np.ndarray:
    """Return where each user's events reach that user's time."""
    owners, _, own = log.flat()
    return log.starts + np.bincount(owners[own < times[owners]], minlength=len(log))


def _held_out(
    log: Histories, firsts: np.ndarray, config: DataConfig, catalogue: Catalogue
) -> tuple[np.ndarray, SplitMethod]:
    """The latest of the new events; or if too few users have those, some users' last basket."""
    share, new = config.valid_fraction or _VALID_FRACTION, replace(log, starts=firsts)
    if catalogue.order != "positions" and config.split != "last":
        time = np.quantile(new.flat()[2], 1 - share, method="higher")
        known = np.maximum(_ends_before(log, np.full(len(log), time)), firsts)
        is_mostly_kept = 2 * (known - firsts).sum() >= new.lengths.sum()
        if config.split or (_returning(log, known) >= _FEWEST_RETURNING and is_mostly_kept):
            return known, "time"
    lasts = _ends_before(log, log.times[log.ends - 1])
    users = np.flatnonzero((new.lengths > 0) & (lasts > log.starts))
    wanted = max(round(share * len(users)), min(_FEWEST_RETURNING, len(users) // 2), 1)
    users, known = np.random.default_rng(0).permutation(users)[:wanted], log.ends.copy()
    known[users] = lasts[users]
    return known, "last"


def _returning(log: Histories, known: np.ndarray) -> int:
    return int(((log.starts < known) & (known < log.ends)).sum())
