"""From files and frames to events: a user's number, an item's, and a time."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jagrec.data.columns.block_reader import BlockReader
from jagrec.data.columns.inference import time_column
from jagrec.data.columns.profile import Profile
from jagrec.data.columns.quantities import TimeReader
from jagrec.data.columns.schema import Column, schema_of
from jagrec.data.config import DataConfig, ReadOptions
from jagrec.data.events.histories import are_firsts
from jagrec.data.events.id_lists import IdCollector
from jagrec.data.learnt import marks_of
from jagrec.data.reading import readers
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.reading.block import Block, key_of
from jagrec.data.reading.data_file import DataFile, Expected
from jagrec.data.reading.sources import Source, find_sources, prefetched
from jagrec.data.values.python_values import UnreadableValueError
from jagrec.support.errors import InputError, quoted
from jagrec.support.files import is_stream

_PROFILED_ROWS = 100_000
_LIKE_A_TIME = re.compile(r"time|date(?![a-z])|^ts$|_at$")


class Events(NamedTuple):
    users: np.ndarray  # int32
    items: np.ndarray  # int32
    times: np.ndarray  # float64. With no time column, they count the events.


@dataclass
class EventReader:
    """Rows with no user or no item are counted, and left out."""

    users: IdCollector
    items: IdCollector
    time: Column | None
    options: ReadOptions
    bad_rows: BadRows
    is_sequences: bool = False
    header: Sequence[str] = ()  # The columns of a file that has no header.
    events: int = 0
    without_user: int = 0
    without_item: int = 0
    unused_time: str | None = None  # A column that looks like a time, if none is read.
    _times: TimeReader = field(init=False)
    _counts: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self._times = TimeReader(self.options.date_order)

    def read(self, sources: Sequence[Source]) -> Iterator[Events]:
        self._counts = [0] * (len(sources) + 1)
        numbered = ((i, block) for i, one in enumerate(sources, 1) for block in self.blocks([one]))
        for number, block in prefetched(numbered):
            try:
                events = self._parse(self._exploded(block))
            except UnreadableValueError as error:
                raise block.located(error) from None
            self._counts[number] += len(events.users)
            yield events

    @property
    def source_bounds(self) -> list[int]:
        """Between the events of the sources that `read` had last."""
        return list(itertools.accumulate(self._counts))

    def marks(self, users: np.ndarray, items: np.ndarray, times: np.ndarray) -> list[np.ndarray]:
        """Return the marks of those sources, given their events."""

        def words(first: int, end: int) -> np.ndarray:
            ids = self.users.hashes(users[first:end]), self.items.hashes(items[first:end])
            return np.column_stack([*ids, (times[first:end] * bool(self.time)).view(np.uint64)])

        return marks_of(self.source_bounds, words)

    def blocks(self, sources: Sequence[Source]) -> Iterator[Block]:
        names = self._names
        expected = Expected(
            names,
            [self.header] if self.header else (),
            only_examples=True,
            sequence_columns=() if self.time else names,
            is_sequences=self.is_sequences,
        )
        for source in sources:
            yield from replace(source, side_files=()).blocks(self.options, expected, names)

    def find_time_unit(self, sources: Sequence[Source]) -> None:
        """Read times until their unit is plain, and whether the day or the month is first."""
        assert self.time is not None
        profile, rows = Profile(date_order=self.options.date_order), 0
        for block in self.blocks(sources):
            try:
                profile.add(block.values(self.time.name), block.decimal_mark)
            except UnreadableValueError as error:
                raise block.located(error) from None
            rows += len(block)
            may_be_either = any(re.match(r"\d\d?[-/ ]\d", text) for text in profile.examples)
            is_open = may_be_either and not (profile.counts["dmy"] or profile.counts["mdy"])
            if rows >= _PROFILED_ROWS and profile.filled and not is_open:
                break
        self.time = time_column(self.time.name, profile, "--time")
        if self.options.date_order:
            self.time = replace(self.time, date_order=self.options.date_order)

    def notices(self) -> list[str]:
        counts = (self.without_user, self.users), (self.without_item, self.items)
        found = [
            f"{count:,} {'rows have' if count > 1 else 'row has'} no {quoted(ids.name)}, and "
            f"{'are' if count > 1 else 'is'} left out."
            for count, ids in counts
            if count
        ]
        return [*found, self.bad_rows.notice()] if self.bad_rows.count else found

    @property
    def _names(self) -> list[str]:
        return [self.users.name, self.items.name, *([self.time.name] if self.time else [])]

    def _exploded(self, block: Block) -> Block:
        """A typed list of items gives an event for each."""
        self.is_sequences |= block.format == readers.sequences.FORMAT
        if self.time is None and not self.events:
            unread = set(block.columns) - set(map(block.name_for, self._names))
            self.unused_time = min(
                (n for n in unread if _LIKE_A_TIME.search(key_of(n))), default=None
            )
        if (lists := block.values(self.items.name).flattened()) is None:
            return block
        self.without_item += len(block) - int(are_firsts(lists.rows).sum())
        others = [name for name in self._names if name != self.items.name]
        columns = {name: block.values(name).take(lists.rows) for name in others}
        columns[self.items.name] = lists.values
        return replace(block, columns=columns, lines=block.lines[lists.rows])

    def _parse(self, block: Block) -> Events:
        reader = BlockReader(block, schema_of())
        users, items = self.users.read(reader), self.items.read(reader)
        has_user, has_item = ~users.are_empty(), ~items.are_empty()
        if self.time:
            times = self._times.read(reader, self.time)
            is_timeless = ~np.isfinite(times) & has_user & has_item
            reader.refuse((self.time.name,), is_timeless, "but every event needs a time")
        self.bad_rows.add(block, [*block.faults, *reader.faults.values()])
        is_good = np.ones(len(block), bool)
        is_good[list(reader.faults)] = False
        self.without_user += int((is_good & ~has_user).sum())
        self.without_item += int((is_good & has_user & ~has_item).sum())
        rows = np.flatnonzero(is_good & has_user & has_item)
        self.events += len(rows)
        return Events(
            self.users.add(users, block.values(self.users.name), rows),
            self.items.add(items, block.values(self.items.name), rows),
            times[rows] if self.time else np.arange(self.events - len(rows), self.events) + 0.0,
        )


def with_event_columns(config: DataConfig) -> DataConfig:
    """Return the settings with a user and an item, if the data is a file of sequences."""
    if config.user or config.item or not (config.sequences or _starts_with_sequences(config)):
        return config
    return replace(config, user="user", item="item")


def _starts_with_sequences(config: DataConfig) -> bool:
    if not config.data or config.label or config.time or is_stream(Path(config.data[0])):
        return False
    with contextlib.suppress(InputError, OSError):  # Reading it in earnest will say what is wrong.
        source = find_sources(config.data[:1], warn=False)[0]
        expected = Expected(sequence_columns=("user", "item"))
        file = DataFile(source.origin, source.paths, config, expected)
        return source.read is readers.read and readers.reader_of(file) is readers.sequences
    return False
