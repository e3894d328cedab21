"""Prepare an event log: read it once, group it by user, and choose the events to hold out."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from jagrec.data.arrays import Arrays
from jagrec.data.columns.schema import TIME, Column
from jagrec.data.columns.survey import Report
from jagrec.data.config import DataConfig
from jagrec.data.events.catalogue import Catalogue, Order
from jagrec.data.events.histories import are_firsts
from jagrec.data.events.id_lists import IdCollector
from jagrec.data.events.item_features import JoinedTokens
from jagrec.data.events.overlap import notices_of
from jagrec.data.events.reading import EventReader
from jagrec.data.learnt import learnt_from
from jagrec.data.preparing.array_files import ArrayFiles
from jagrec.data.preparing.grouping import GroupedLog, group
from jagrec.data.preparing.staging import Inputs
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.values.cells import StringColumn
from jagrec.support.errors import InputError, quoted

_VALID_FRACTION = 0.1
_FEWEST_RETURNING = 10  # Users with events on both sides of a split in time.


def prepare_events(
    config: DataConfig,
    train: Inputs,
    valid: Inputs,
    staged: ArrayFiles,
    ready: ArrayFiles,
    report: Report,
) -> tuple[dict[str, Any], Arrays]:
    """Write the events to `ready`. Returns the metadata and the tensors of the prepared data."""
    assert config.user is not None
    assert config.item is not None
    time = Column(config.time[0], TIME, "--time") if config.time else None
    ids = IdCollector(config.user), IdCollector(config.item)
    reader = EventReader(*ids, time, config, BadRows(config.skip_bad_rows), config.sequences)
    if time:
        reader.find_time_unit(train.sources)
    runs = _stage(reader, train, staged, report)
    learnt = learnt_from(
        train.sources,
        reader.marks(staged.mapped("users"), staged.mapped("items"), staged.mapped("times")),
        staged.mapped("times") if time else None,
    )
    training, is_by_user = reader.events, runs <= 1.05 * len(reader.users)
    notices = [*reader.users.settle_spelling(), *reader.items.settle_spelling()]
    if valid.sources:
        _stage(reader, valid, staged, report)
    notices += reader.notices()
    if reader.bad_rows.count > reader.events:
        raise InputError(f"most rows are bad, so skipping them will not do. {notices[-1]}")
    if reader.unused_time:
        name = quoted(reader.unused_time)
        notices.append(f"events are taken in the order of the rows. To go by {name}, pass --time.")
    joined = JoinedTokens(config, reader.items)
    # By their hashes, popular items spread evenly over shards, and a basket's order has no bias.
    (users, user_places), (items, item_places) = ids[0].in_order(), ids[1].in_order(by_hash=True)
    places = user_places, item_places
    bounds, known, early = group(staged, places, training, time is not None, ready, report)

    log = GroupedLog(ready, bounds, known)
    order: Order = "times"
    if reader.time is None:
        order = "positions" if is_by_user or reader.is_sequences else "rows"
    elif reader.time.time_unit == "count" and config.split != "time" and log.has_positions():
        order = "positions"
        notices.append(
            f"{quoted(reader.time.name)} is taken for positions within each user's history. If it "
            "is one clock for all users, pass --split time."
        )
    notices += notices_of(reader.events - int(bounds[-1]), early if order == "times" else 0)
    split = None
    if not valid.sources:
        known, split = _held_out(log, bounds, config, order, notices)
    later, repeats = GroupedLog(ready, bounds, known).repeats()
    if not later or not _returning(bounds, known):
        lacking = "to validate on" if later else "to learn from"
        raise InputError(
            f"{train.origin}: there is nothing {lacking}, since too few users have events at "
            f"several times. It has {reader.events:,} events of {len(users):,} users. Check --user"
            f"{' and --time' if time else ''}."
        )
    ready.append("events-bounds", bounds)
    ready.append("events-known", known)

    bags = joined.bags(item_places, len(items))
    titles = joined.titles(item_places, StringColumn.repeat("", len(items)))
    about = (
        reader.time,
        order,
        reader.is_sequences,
        config.header,
        joined.columns,
        len(joined.tokens),
    )
    catalogue = Catalogue(users, items, *about, *bags, titles)
    if featureless := int((~catalogue.is_joined[item_places[joined.logged :]]).sum()):
        notices.append(
            f"{featureless:,} joined items have no events and share no value with another item, so "
            "they cannot be recommended."
        )
    (stored, tensors), (files, of_tokens) = catalogue.to_stored(), joined.tokens.to_stored()
    train_events = int((known - bounds[:-1]).sum())
    return {
        "settings": asdict(replace(config, split=split)),
        "split": split,
        "catalogue": stored,
        "learnt": learnt,
        **files,
        "notices": [*notices, *joined.notices],
        "skipped_rows": reader.bad_rows.count,
        "events": {
            "users": len(users),
            "items": len(items),
            "train_events": train_events,
            "valid_events": int(bounds[-1]) - train_events,
            "rows_without_user": reader.without_user,
            "rows_without_item": reader.without_item,
            "repeat_share": repeats / later,
        },
    }, tensors | of_tokens


def _stage(reader: EventReader, inputs: Inputs, staged: ArrayFiles, report: Report) -> int:
    """Append the events to the files. Returns how many runs of one user's rows there are."""
    before, runs, last = reader.events, 0, -1
    for events in reader.read(inputs.sources):
        for name, values in events._asdict().items():
            staged.append(name, values)
        users = np.r_[last, events.users]
        runs, last = runs + int(are_firsts(users).sum()) - 1, users[-1]
        report("Reading", reader.events)
    if reader.events == before:
        raise InputError(" ".join([f"{inputs.origin} has no events.", *reader.notices()]))
    return runs


def _held_out(
    log: GroupedLog, bounds: np.ndarray, config: DataConfig, order: Order, notices: list[str]
) -> tuple[np.ndarray, Any]:
    """Return where each user's training events end, and the name of that split."""
    if order == "positions" and (config.split == "time" or config.valid_fraction):
        raise InputError(
            "the log orders only each user's own events, so it has no latest share. Each user's "
            "last event is held out. Leave out --split and --valid-fraction, or pass --time."
        )
    if order != "positions" and config.split != "last":
        share = config.valid_fraction or _VALID_FRACTION
        rank = min(math.floor(round(bounds[-1] * (1 - share), 6)), bounds[-1] - 1)
        known = log.ends_before(log.time_at(rank))
        returning = _returning(bounds, known)
        if config.split or config.valid_fraction or returning >= _FEWEST_RETURNING:
            return known, "time"
        last = log.ends_before(None)
        if _returning(bounds, last) <= returning:
            return known, "time"
        notices.append(
            f"only {returning} users have events both in the latest tenth and before it, so each "
            "user's last event is held out."
        )
        return last, "last"
    return log.ends_before(None), "last"


def _returning(bounds: np.ndarray, known: np.ndarray) -> int:
    return int(((bounds[:-1] < known) & (known < bounds[1:])).sum())
