"""The columns of `--join` files, as a bag of tokens for each item."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from jagrec.data.arrays import bounds_of
from jagrec.data.columns.block_reader import BlockReader
from jagrec.data.columns.ids import IdReader
from jagrec.data.columns.parser import Parser
from jagrec.data.columns.quantities import TimeReader
from jagrec.data.columns.schema import SETTING_OF, TEXT, Schema, schema_of
from jagrec.data.columns.speller import Speller
from jagrec.data.config import DataConfig, join_parts
from jagrec.data.events.id_lists import IdCollector
from jagrec.data.events.tokens import Tokens
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.reading.block import Block, key_of
from jagrec.data.reading.layouts import untyped
from jagrec.data.side_tables import side_blocks, survey_side_file
from jagrec.data.values.cells import StringColumn
from jagrec.support.errors import InputError, quoted
from jagrec.support.sets import distinct

_TITLE_WORDS, _LONGEST_TITLE = ("title", "name", "description"), 200


@dataclass
class JoinedTokens:
    """Gathers tokens: categories, lists' items, words, and ranges of numbers and vectors."""

    config: DataConfig
    items: IdCollector
    earlier: Tokens | None = None  # For an update.

    def __post_init__(self) -> None:
        self.columns: list[str] = []
        self.notices: list[str] = []
        self.logged, self._seen = len(self.items), set[str]()
        is_first = self.earlier is None
        self.tokens = Tokens() if self.earlier is None else self.earlier
        self._may_add = is_first or len(self.tokens) > 0  # Else the model has no table for them.
        self._titles: tuple[np.ndarray, StringColumn] | None = None
        self._pairs, self._listed = [np.empty((2, 0), np.int64)], dict[int, np.ndarray]()
        for join in self.config.join:
            path, key = join_parts(join)
            if key_of(key := key.partition("=")[0]) == key_of(self.config.user or ""):
                raise InputError(
                    f"--join {path}: retrieval takes features of items, and not of users."
                )
            (self._add_new_file if is_first else self._add_known_file)(path, key)
        for name in (n for setting in SETTING_OF.values() for n in self._named(setting)):
            if is_first and key_of(name) not in self._seen and self.config.join:
                raise InputError(f"no --join file has the column {quoted(name)}.")

    def bags(
        self, places: np.ndarray, count: int, old: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the bounds of `count` items, and the tokens.

        Args:
            places: The items' final numbers, or -1.
            old: [2, n] such numbers and tokens. They stay, unless the token's file lists the item.
        """
        items, tokens = np.concatenate(self._pairs, axis=1)
        keys = [(places[items].astype(np.int64) << 32 | tokens)[places[items] >= 0]]
        if old is not None:
            files, is_kept = self.tokens.arrays["files"][old[1]], np.ones(old.shape[1], bool)
            for file, listed in self._listed.items():
                is_kept &= (files != file) | ~np.isin(old[0], places[listed])
            keys.append((old[0] << 32 | old[1])[is_kept])
        found = distinct(*keys)
        bounds = bounds_of(np.bincount(found >> 32, minlength=count))
        return bounds, (found & 0xFFFFFFFF).astype(np.int32)

    def titles(self, places: np.ndarray, earlier: StringColumn) -> StringColumn | None:
        """Return `earlier` with the files' titles, if they have any. A place of -1 gets none."""
        if self._titles is None:
            return None
        numbers, texts = places[self._titles[0]], self._titles[1]
        return earlier.replaced(numbers[numbers >= 0], texts[numbers >= 0])

    def _named(self, setting: str) -> list[str]:
        return [] if setting == "time" else getattr(self.config, setting)

    def _add_new_file(self, path: str, key: str) -> None:
        survey, sources = survey_side_file(
            self.config, path, key, lambda setting, name: None if setting == "time" else name
        )
        self._seen.update(survey.names)
        self._seen.update(map(untyped, survey.names))
        schema, notices = survey.schema()
        if not schema.features:
            raise InputError(" ".join([f"{path} has no column to learn from.", *notices[:5]]))
        title = None if self._titles else _title_in(schema, key)
        self.tokens.files.append({"schema": asdict(schema), "title": title})
        blocks = (block for source in sources for block in survey.blocks(source))
        is_logged = self._add_rows(len(self.tokens.files) - 1, blocks, key) < self.logged
        if not is_logged.any():
            name = quoted(self.items.name)
            raise InputError(f"{path}: no {quoted(key)} there is a {name} of the log.")
        if lacking := self.logged - is_logged.sum():
            notices.append(f"{lacking:,} of the log's {self.logged:,} items have no row.")
        self.notices += [f"{Path(path).name}: {notice}" for notice in notices]
        self.columns += schema.features

    def _add_known_file(self, path: str, key: str) -> None:
        """It is read as the earlier file whose columns it has, whatever its values now suggest."""
        columns = [Schema.from_json(one["schema"]).features for one in self.tokens.files]
        if not columns:
            raise InputError(f"--join {path}: the model was trained with no item features.")
        first = next(side_blocks(self.config, path, [key]))
        has = [[bool(first.name_for(name)) for name in names] for names in columns]
        # Of files with the same columns, each takes the first that is not taken yet.
        file = max(range(len(has)), key=lambda f: (all(has[f]), sum(has[f]), f not in self._listed))
        self._add_rows(file, side_blocks(self.config, path, [key, *columns[file]]), key)

    def _add_rows(self, file: int, blocks: Iterable[Block], key: str) -> np.ndarray:
        """Returns the distinct items."""
        about = self.tokens.files[file]
        schema, title = Schema.from_json(about["schema"]), about["title"]
        ids = IdReader(Speller(schema), stacks_columns=False)
        parser = Parser(schema, ids, BadRows(None), TimeReader(self.config.date_order))
        owners, parts, name, titles = [], [], self.items.name, list[str]()
        for block in blocks:
            parts.append(parser.parse(block))
            title = title and block.name_for(title)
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
        self._pairs += self.tokens.pairs(file, schema, parts, items, self._may_add)
        self._listed[file] = distinct(self._listed.get(file, items[:0]), items[items >= 0])
        return self._listed[file]


def _title_in(schema: Schema, key: str) -> str | None:
    """Return the column that people would know an item by."""
    names = [column.name for column in schema.columns if key_of(column.name) != key_of(key)]
    named = (name for word in _TITLE_WORDS for name in names if word in key_of(name))
    return next(named, None) or next((column.name for column in schema.of_form(TEXT)), None)
