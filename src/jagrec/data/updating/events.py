"""Add new events to the log that a retrieval model holds, and their ids to its catalogue."""

import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jagrec.data import learnt
from jagrec.data.arrays import bounds_of
from jagrec.data.config import DataConfig, SplitMethod
from jagrec.data.events.catalogue import Catalogue
from jagrec.data.events.histories import Histories
from jagrec.data.events.id_lists import IdCollector, IdList
from jagrec.data.events.item_features import JoinedTokens
from jagrec.data.events.overlap import without_known
from jagrec.data.events.reading import EventReader, Events
from jagrec.data.events.tokens import Tokens
from jagrec.data.preparing.prepared import Prepared
from jagrec.data.preparing.staging import Inputs
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.updating.admission import Admission, Ledger, Rules, admit, with_ids
from jagrec.data.updating.mistakes import SeenIds, changed_ids, refuse
from jagrec.data.updating.update import State, Update, checksum_of
from jagrec.data.values.cells import StringColumn
from jagrec.support.errors import InputError

_VALID_FRACTION, _FEWEST_RETURNING = 0.1, 3


@dataclass(frozen=True)
class EventUpdate(Update):
    new: Histories  # The events that the training sources have added.
    # In the log: where each user's first new event is; and from where on all are new. They differ
    # if one has come late.
    firsts: np.ndarray
    later: np.ndarray
    new_items: np.ndarray  # Numbers that stand for another item than they did, or did for none.
    new_users: np.ndarray


class _Log(NamedTuple):
    whole: Histories
    new: Histories
    firsts: np.ndarray
    later: np.ndarray
    ends: np.ndarray  # Of each user's events, without those of the validation sources.
    repeated: int  # Events that were known already.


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
    joined = JoinedTokens(config, reader.items, Tokens.from_stored(state.facts, state.arrays))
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
    ids_seen = [
        SeenIds(
            one.name,
            known.keys,
            one.keys,
            np.bincount(codes, minlength=len(one)),
            float((admitted.is_new | (admitted.places < 0))[codes].mean()),
        )
        for known, one, admitted, codes in (
            (catalogue.users, seen["users"], users, day.events.users),
            (catalogue.items, seen["items"], items, day.events.items),
        )
    ]
    mistakes = [*day.mistakes, *_changed_columns(origin, ids_seen, state)]

    before = _without(log, users.freed, items.freed, len(lists["users"]), len(lists["items"]))
    owners, numbers = users.places[day.events.users], items.places[day.events.items]
    times = day.events.times
    if catalogue.order != "times":  # They follow the stored ones, wherever their count starts.
        times = times - times.min() + log.latest_time() + 1
    events_given = Events(owners, numbers.astype(np.int32), times)
    whole, new, firsts, later, ends, repeated = _added(
        before, events_given, day.training, catalogue
    )
    if not (added := int(new.lengths.sum())):
        raise InputError(f"{origin} has been learnt already: the model has all of its events.")
    if repeated > added:
        mistakes.append(f"{origin} has been learnt already: the model has most of its events.")
    notices = [*refuse(mistakes, force), *reader.notices(), *joined.notices]
    notices += [f"{repeated:,} events are known already, and are left out."] if repeated else []
    if refused := int((numbers < 0).sum()):
        notices.append(f"{refused:,} events are left out, since --table-rows has no room for them.")

    known, split = (ends, None) if inputs[1].sources else _held_out(whole, later, config, catalogue)
    if not _returning(whole, known):
        raise InputError(
            f"{origin}: no user has events at several times, so nothing can be validated. Give "
            "it together with the next day."
        )
    had = np.arange(len(catalogue.items)).repeat(np.diff(catalogue.feature_bounds))
    old = np.stack([had, catalogue.feature_tokens])[:, ~np.isin(had, items.freed)]
    bags = joined.bags(items.places, len(lists["items"]), old)
    titles = catalogue.titles
    if titles is not None:
        renewed = np.r_[items.freed, len(titles) : len(lists["items"])]
        titles = with_ids(titles, renewed, StringColumn.repeat("", len(renewed)))
        titles = joined.titles(items.places, titles) or titles
    stored, tensors = replace(
        catalogue,
        users=lists["users"],
        items=lists["items"],
        num_tokens=len(joined.tokens),
        feature_bounds=bags[0],
        feature_tokens=bags[1],
        titles=titles,
    ).to_stored()
    events = {"bounds": np.r_[0, whole.ends], "known": known, "items": whole.items}
    events["times"] = whole.times
    files, of_tokens = joined.tokens.to_stored()
    metadata = {
        **files,
        "settings": asdict(replace(config, split=split)),
        "split": split,
        "catalogue": stored,
        "notices": notices,
        "skipped_rows": reader.bad_rows.count,
        "arrays": {name: zlib.crc32(array.data) for name, array in events.items()},
        "tensors_crc32": checksum_of(tensors),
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
        "drift": {"unknown_ids": {one.name: one.unknown_share for one in ids_seen}},
    }
    return EventUpdate(
        Prepared(metadata, tensors | of_tokens, {"events": events}),
        state | State({"learnt": day.learnt}, arrays),
        {catalogue.items.name: items.freed if rules.reuses_places else items.freed[:0]},
        record,
        new,
        firsts,
        later,
        np.r_[items.freed, items.places[items.is_new]],
        np.r_[users.freed, users.places[users.is_new]],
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


def _changed_columns(origin: str, columns: list[SeenIds], state: State) -> Iterator[str]:
    """Before the first update, items are taken to stay. Users may be sessions, which do not."""
    users, items = columns
    usual = state.days[-1]["drift"]["unknown_ids"] if state.days else {items.name: 0}
    for ids in items, users:
        yield from changed_ids(origin, ids, usual.get(ids.name, 0), ids.name in usual)


def _added(before: Histories, events: Events, training: int, catalogue: Catalogue) -> _Log:
    """The first `training` events take their places in time. The others come after all."""

    def unknown(log: Histories, rows: slice) -> Histories:
        owners, items, times = (one[rows][events.items[rows] >= 0] for one in events)
        found = Histories.grouped(owners, items, times, len(log))
        if catalogue.order == "times" or catalogue.is_sequences:
            return without_known(log, found, has_times=catalogue.order == "times")
        return found

    trained = _joined(before, new := unknown(before, slice(training)), is_in_order=True)
    whole = _joined(trained, unknown(trained, slice(training, None)), is_in_order=False)
    earliest, latest = np.full(len(before), np.inf), np.full(len(before), -np.inf)
    np.minimum.at(earliest, *new.flat()[::2])
    np.maximum.at(latest, *before.flat()[::2])
    firsts, later = (
        _ends_before(trained, times) - trained.starts + whole.starts
        for times in (earliest, np.nextafter(latest, np.inf))
    )
    repeated = int((events.items >= 0).sum()) - len(whole.items) + len(before.items)
    return _Log(whole, new, firsts, later, whole.starts + trained.lengths, repeated)


def _grown(known: IdList, seen: IdList, found: Admission) -> IdList:
    """New ids keep the list's type if they can: 17850.0 among integers is 17850."""
    written, keys = seen.written[found.is_new], seen.keys[found.is_new]
    spellings = [(one, known.type) for one in (_spelled_like(known, written, keys), keys)]
    written, kind = next((pair for pair in spellings if _fits(*pair)), (spellings[0][0], "string"))
    emptied = with_ids(known.written, found.freed, StringColumn.repeat("", len(found.freed)))
    return IdList(
        known.column, found.ids, with_ids(emptied, found.places[found.is_new], written), kind
    )


def _spelled_like(known: IdList, written: StringColumn, keys: StringColumn) -> StringColumn:
    """In text too, whole numbers end in ".0" if most of the list's do, and otherwise do not."""

    def numbers_in(texts: StringColumn) -> tuple[np.ndarray, ...]:
        patterns = r"^-?\d+(\.0)?$", r"^-?\d+\.0$"
        found = (compute.match_substring_regex(texts.to_arrow(), one) for one in patterns)
        return tuple(one.to_numpy(zero_copy_only=False) for one in found)

    whole, with_point = (one.sum() for one in numbers_in(known.written))
    rows = np.flatnonzero(numbers_in(written)[0] & numbers_in(keys)[0] & (whole > 0))
    ending = ".0" * int(2 * with_point > whole)
    return written.replaced(rows, StringColumn.of([key + ending for key in keys[rows].to_list()]))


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
