"""Add new events to the log that a retrieval model holds, and their ids to its catalogue."""

import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np

from jagrec.data import learnt
from jagrec.data.config import DataConfig
from jagrec.data.events.catalogue import Catalogue
from jagrec.data.events.histories import Histories
from jagrec.data.events.id_lists import IdCollector, IdList
from jagrec.data.events.item_features import JoinedTokens
from jagrec.data.events.reading import EventReader, Events
from jagrec.data.events.tokens import Tokens
from jagrec.data.preparing.prepared import Prepared
from jagrec.data.preparing.staging import Inputs
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.updating import event_log
from jagrec.data.updating.admission import Admission, Ledger, Rules, admit, with_ids
from jagrec.data.updating.mistakes import SeenIds, changed_ids, refuse
from jagrec.data.updating.spelling import grown_list
from jagrec.data.updating.update import State, Update, checksum_of
from jagrec.data.values.cells import StringColumn
from jagrec.support.errors import InputError


@dataclass(frozen=True)
class EventUpdate(Update):
    new: Histories  # The events that the training sources have added.
    # In the log: where each user's first new event is; and from where on all are new. They differ
    # if one has come late.
    firsts: np.ndarray
    later: np.ndarray
    new_items: np.ndarray  # Numbers that stand for another item than they did, or did for none.
    new_users: np.ndarray


class _Role(NamedTuple):
    """The users, or the items."""

    ids: IdList  # With the new ones.
    admission: Admission
    seen: SeenIds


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
    of_users = rules._replace(most=None, reuses_places=True)
    users = _admitted("users", catalogue.users, reader.users, day.events.users, state, of_users)
    items = _admitted("items", catalogue.items, reader.items, day.events.items, state, rules)
    mistakes = [*day.mistakes, *_changed_columns(origin, users.seen, items.seen, state)]

    freed = users.admission.freed, items.admission.freed
    before = event_log.without(log, *freed, len(users.ids), len(items.ids))
    owners = users.admission.places[day.events.users]
    numbers, times = items.admission.places[day.events.items].astype(np.int32), day.events.times
    if catalogue.order != "times":  # They follow the stored ones, wherever their count starts.
        times = times - times.min() + log.latest_time() + 1
    merged = event_log.merged(before, Events(owners, numbers, times), day.training, catalogue)
    whole, repeated = merged.whole, merged.repeated
    if not (added := int(merged.new.lengths.sum())):
        raise InputError(f"{origin} has been learnt already: the model has all of its events.")
    if repeated > added:
        mistakes.append(f"{origin} has been learnt already: the model has most of its events.")
    notices = [*refuse(mistakes, force), *reader.notices(), *joined.notices]
    if repeated:
        notices.append(f"{repeated:,} events are known already, and are left out.")
    if refused := int((numbers < 0).sum()):
        notices.append(f"{refused:,} events are left out, since --table-rows has no room for them.")

    known, split = merged.training_ends, None
    if not inputs[1].sources:
        known, split = event_log.held_out(whole, merged.later, config, catalogue)
    if not event_log.count_returning(whole, known):
        raise InputError(
            f"{origin}: no user has events at several times, so nothing can be validated. Give "
            "it together with the next day."
        )
    stored, tensors = _revised(catalogue, users, items, joined).to_stored()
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
            "items": len(items.ids.by_text()),
            "train_events": int((known - np.minimum(merged.firsts, known)).sum()),
            "valid_events": int((whole.ends - known).sum()),
            "rows_without_user": reader.without_user,
            "rows_without_item": reader.without_item,
        },
    }
    record = {
        "rows": added,
        "new_ids": {one.seen.name: int(one.admission.is_new.sum()) for one in (users, items)},
        "evictions": {one.seen.name: len(one.admission.freed) for one in (users, items)},
        "drift": {"unknown_ids": {one.seen.name: one.seen.unknown_share for one in (users, items)}},
    }
    ledgers = users.admission.ledger.to_stored("users") | items.admission.ledger.to_stored("items")
    return EventUpdate(
        Prepared(metadata, tensors | of_tokens, {"events": events}),
        state | State({"learnt": day.learnt}, ledgers),
        {catalogue.items.name: freed[1] if rules.reuses_places else freed[1][:0]},
        record,
        merged.new,
        merged.firsts,
        merged.later,
        items.admission.changed_places(),
        users.admission.changed_places(),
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


def _admitted(
    role: str, known: IdList, collector: IdCollector, codes: np.ndarray, state: State, rules: Rules
) -> _Role:
    seen = collector.collected()
    counts = np.bincount(codes, minlength=len(seen))
    ledger = Ledger.stored(state.arrays, role, len(known))
    # One more, so that an item that only a side table names has been seen too.
    found = admit(known.keys, ledger, seen.keys, counts + 1, rules)
    ids = SeenIds(seen.name, known.keys, seen.keys, counts, found.unknown_share(counts))
    return _Role(grown_list(known, seen, found), found, ids)


def _revised(catalogue: Catalogue, users: _Role, items: _Role, joined: JoinedTokens) -> Catalogue:
    """A freed number loses its features and its title, and the side tables bring new ones."""
    freed, places, titles = items.admission.freed, items.admission.places, catalogue.titles
    had = np.arange(len(catalogue.items)).repeat(np.diff(catalogue.feature_bounds))
    old = np.stack([had, catalogue.feature_tokens])[:, ~np.isin(had, freed)]
    bounds, tokens = joined.bags(places, len(items.ids), old)
    if titles is not None:
        renewed = np.r_[freed, len(titles) : len(items.ids)]
        titles = with_ids(titles, renewed, StringColumn.repeat("", len(renewed)))
        titles = joined.titles(places, titles) or titles
    return replace(
        catalogue,
        users=users.ids,
        items=items.ids,
        num_tokens=len(joined.tokens),
        feature_bounds=bounds,
        feature_tokens=tokens,
        titles=titles,
    )


def _changed_columns(origin: str, users: SeenIds, items: SeenIds, state: State) -> Iterator[str]:
    """Before the first update, items are taken to stay. Users may be sessions, which do not."""
    usual = state.days[-1]["drift"]["unknown_ids"] if state.days else {items.name: 0}
    for ids in items, users:
        yield from changed_ids(origin, ids, usual.get(ids.name, 0), ids.name in usual)
