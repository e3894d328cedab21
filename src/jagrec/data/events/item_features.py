"""The columns of `--join` files, as a bag of tokens for each item."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jagrec.data.arrays import bounds_of
from jagrec.data.columns.block_reader import BlockReader
from jagrec.data.columns.ids import IdReader
from jagrec.data.columns.parser import Parsed, Parser
from jagrec.data.columns.quantities import TimeReader
from jagrec.data.columns.schema import SETTING_OF, TEXT, VECTOR, Schema, schema_of
from jagrec.data.columns.speller import Speller
from jagrec.data.config import DataConfig, join_parts
from jagrec.data.events.id_lists import IdCollector
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.reading.block import key_of
from jagrec.data.reading.layouts import untyped
from jagrec.data.side_tables import survey_side_file
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.hashing import hashes_of
from jagrec.support.errors import InputError, quoted
from jagrec.support.sets import distinct

_BINS, _UNBINNED = 16, ("sin", "cos", "element")
_TITLE_WORDS, _LONGEST_TITLE = ("title", "name", "description"), 200
_COMPONENTS, _COMPONENT_BINS, _CLUSTER_ROUNDS = 16, 3, 8


@dataclass
class JoinedTokens:
    """Gathers tokens: categories, lists' items, words, and ranges of numbers and vectors."""

    config: DataConfig
    items: IdCollector

    def __post_init__(self) -> None:
        self.columns: list[str] = []
        self.notices: list[str] = []
        self.logged, self._tokens, self._seen = len(self.items), 0, set[str]()
        self._titles: tuple[np.ndarray, StringColumn] | None = None
        self._pairs = [np.empty((2, 0), np.int64)]
        for join in self.config.join:
            path, key = join_parts(join)
            self._add_file(path, key.partition("=")[0])
        for name in (n for setting in SETTING_OF.values() for n in self._named(setting)):
            if key_of(name) not in self._seen and self.config.join:
                raise InputError(f"no --join file has the column {quoted(name)}.")

    def bags(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each item's bounds, and the tokens. `places` has the items' final numbers."""
        items, tokens = np.concatenate(self._pairs, axis=1)
        keys = distinct(places[items].astype(np.int64) << 32 | tokens)
        bounds = bounds_of(np.bincount(keys >> 32, minlength=len(places)))
        return bounds, (keys & 0xFFFFFFFF).astype(np.int32)

    def titles(self, places: np.ndarray, earlier: StringColumn) -> StringColumn | None:
        """Return `earlier` with the files' titles, if they have any. A place of -1 gets none."""
        if self._titles is None:
            return None
        numbers, texts = places[self._titles[0]], self._titles[1]
        return earlier.replaced(numbers[numbers >= 0], texts[numbers >= 0])

    def _named(self, setting: str) -> list[str]:
        return [] if setting == "time" else getattr(self.config, setting)

    def _add_file(self, path: str, key: str) -> None:
        if key_of(key) == key_of(self.config.user or ""):
            raise InputError(f"--join {path}: retrieval takes features of items, and not of users.")
        survey, sources = survey_side_file(
            self.config, path, key, lambda setting, name: None if setting == "time" else name
        )
        self._seen.update(survey.names)
        self._seen.update(map(untyped, survey.names))
        schema, notices = survey.schema()
        if not schema.features:
            raise InputError(" ".join([f"{path} has no column to learn from.", *notices[:5]]))
        ids = IdReader(Speller(schema), stacks_columns=False)
        parser = Parser(schema, ids, BadRows(None), TimeReader(self.config.date_order))
        owners, parts, name, titles = [], [], self.items.name, list[str]()
        title = None if self._titles else _title_in(schema, key)
        for block in (block for source in sources for block in survey.blocks(source)):
            parts.append(parser.parse(block))
            titles += block.shown(title).to_pylist() if title else ()
            reader = BlockReader(replace(block, columns={name: block.values(key)}), schema_of())
            keys = self.items.read(reader)
            BadRows(None).add(block, list(reader.faults.values()))
            rows = np.flatnonzero(~keys.are_empty())
            owners.append(np.full(len(block), -1))
            owners[-1][rows] = self.items.add(keys, block.values(key), rows)
        items = np.concatenate(owners)
        if title:
            texts = StringColumn.of([text.strip()[:_LONGEST_TITLE] for text in titles])
            self._titles = items[items >= 0], texts[items >= 0]
        is_logged = distinct(items[items >= 0]) < self.logged
        if not is_logged.any():
            raise InputError(f"{path}: no {quoted(key)} there is a {quoted(name)} of the log.")
        if lacking := self.logged - is_logged.sum():
            notices.append(f"{lacking:,} of the log's {self.logged:,} items have no row.")
        self.notices += [f"{Path(path).name}: {notice}" for notice in notices]
        self.columns += schema.features
        for rows, values in _columns(schema, parts):
            self._add_column(items[rows], values)

    def _add_column(self, items: np.ndarray, values: np.ndarray) -> None:
        """A value that only one item has says nothing that its id does not."""
        codes = np.unique(values[items >= 0], return_inverse=True)[1]
        pairs = distinct(codes.astype(np.int64) << 32 | items[items >= 0])
        codes, items = pairs >> 32, pairs & 0xFFFFFFFF
        is_shared = np.bincount(codes) > 1
        tokens = self._tokens + is_shared.cumsum() - 1
        self._pairs.append(np.stack([items, tokens[codes]])[:, is_shared[codes]])
        self._tokens += int(is_shared.sum())


def _title_in(schema: Schema, key: str) -> str | None:
    """Return the column that people would know an item by."""
    names = [column.name for column in schema.columns if key_of(column.name) != key_of(key)]
    named = (name for word in _TITLE_WORDS for name in names if word in key_of(name))
    return next(named, None) or next((column.name for column in schema.of_form(TEXT)), None)


def _columns(schema: Schema, parts: list[Parsed]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows that have a value in each column, and a number that stands for the value."""
    numbers = np.concatenate([part.arrays["numbers"] for part in parts])
    for (_, form), values in zip(schema.number_inputs, numbers.T, strict=True):
        if len(rows := np.flatnonzero(np.isfinite(values))) and not form.endswith(_UNBINNED):
            yield rows, _ranges(values[rows], _BINS)
    for vector in schema.of_kind(VECTOR):
        vectors = numbers[:, [one == (vector.name, "element") for one in schema.number_inputs]]
        if len(rows := np.flatnonzero(np.isfinite(vectors[:, 0]))) > 1:
            yield from ((rows, codes) for codes in _codes(vectors[rows]))
    for column in zip(*(part.ids for part in parts), strict=True):
        is_empty = np.concatenate([ids.for_cells(ids.texts.are_empty()) for ids in column])
        hashes = np.concatenate([ids.for_cells(hashes_of(ids.texts)) for ids in column])
        yield np.flatnonzero(~is_empty), hashes[~is_empty]
    for bags in zip(*(part.bags for part in parts), strict=True):
        rows = np.arange(len(numbers)).repeat(np.concatenate([bag.lengths for bag in bags]))
        yield rows, np.concatenate([ids.for_cells(hashes_of(ids.texts)) for _, ids in bags])


def _ranges(values: np.ndarray, count: int) -> np.ndarray:
    return np.quantile(values, np.arange(1, count) / count).searchsorted(values)


def _codes(vectors: np.ndarray) -> Iterator[np.ndarray]:
    """Yield codes that near vectors share: ranges along the principal axes, and clusters."""
    vectors = vectors - vectors.mean(axis=0)
    points = vectors @ np.linalg.eigh(vectors.T @ vectors)[1][:, : -4 * _COMPONENTS - 1 : -1]
    yield from (_ranges(along, _COMPONENT_BINS) for along in points.T[:_COMPONENTS])
    random = np.random.default_rng(0)
    for power in 1 / 3, 1 / 2, 1 / 2:
        centres = random.permutation(points)[: min(round(len(points) ** power) + 1, 256)]
        for _ in range(_CLUSTER_ROUNDS):
            nearest = (points @ centres.T - (centres**2).sum(axis=1) / 2).argmax(axis=1)
            sums = np.stack([np.bincount(nearest, along, len(centres)) for along in points.T], 1)
            centres = sums / np.bincount(nearest, minlength=len(centres)).clip(1)[:, None]
        yield nearest
