"""The one pass that parses the data. Each id gets a code, since its row needs all the counts.

The files only grow, and a saved state says how far they are whole. So it resumes after a kill.
"""

import contextlib
import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jagrec.data.arrays import bounds_of
from jagrec.data.columns.ids import IdReader, Ids
from jagrec.data.columns.parser import Parsed, Parser, by_row
from jagrec.data.columns.quantities import TimeReader
from jagrec.data.columns.schema import CATEGORICAL, LABEL, MULTI_VALUED, TIME, WEIGHT, Schema
from jagrec.data.columns.speller import Speller, with_known_ids
from jagrec.data.columns.survey import Report, Survey
from jagrec.data.config import LEARNED_MAPS, DataConfig
from jagrec.data.learnt import marks_of
from jagrec.data.preparing.array_files import ArrayFiles
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.reading.block import key_of
from jagrec.data.reading.sources import Source, prefetched
from jagrec.data.side_tables import SideTables
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.dictionary import Dictionary
from jagrec.data.values.hashing import hashes_of
from jagrec.data.vocabulary import Vocabulary, VocabularyIndex
from jagrec.support.errors import InputError, suggest

BLOCKS_BETWEEN_SAVES = 16
_MARKED_FORMS = "number", "signed_log", "seconds", "day_sin"


class Inputs(NamedTuple):
    """The sources for training, or those for validation."""

    origin: str  # What messages call them.
    sources: Sequence[Source]


class Staged:
    """The parsed rows of the training files, followed by those of the validation files."""

    def __init__(
        self,
        folder: Path,
        config: DataConfig,
        inputs: tuple[Inputs, Inputs],
        sides: SideTables,
        state: dict[str, Any],
        speller: Speller | None = None,
    ) -> None:
        """With a trained model's `speller`, the files do not show how ids are spelled."""
        self._speller = speller
        self.config, (self.train, self.valid), self._state = config, inputs, state
        self.sides = sides
        self.schema = Schema.from_json(state["schema"])
        self.notices: list[str] = state["notices"]
        self.missing_times: list[int] = state["missing_times"]  # For each time column.
        self.files = ArrayFiles(folder, state["arrays"])
        self.bad_rows = BadRows(**state["bad_rows"])
        count = len(self.schema.of_kind(CATEGORICAL, MULTI_VALUED))
        self.dictionaries = [self._stored_dictionary(i) for i in range(count)]
        # With no vocabulary nothing is counted, so the codes are already rows, or raw ids.
        self.hasher, keeps_ids = None, config.id_map in LEARNED_MAPS
        if config.id_map != "vocabulary":
            self.hasher = Vocabulary(StringColumn.of([]), config.table_rows or 0, keeps_ids)
        self._code_type = np.int64 if keeps_ids else np.int32

    @property
    def rows(self) -> int:
        return self.files.rows("labels") if self.files.index else 0

    @property
    def unmatched(self) -> list[int]:
        """For each side table, the rows that have none of its keys."""
        return self._state["unmatched"]

    @property
    def training_rows(self) -> int:
        return self._state["rows_before"][len(self.train.sources)]

    @property
    def source_bounds(self) -> list[int]:
        """Between the rows of the training sources."""
        return self._state["rows_before"][: len(self.train.sources) + 1]

    def marks(self) -> list[np.ndarray]:
        """Return the training sources' marks, from the columns that they have themselves."""
        schema, files = self.schema, self.files
        own = {column.name for column in schema.columns if not column.is_joined}
        numbers = [i for i, (name, form) in enumerate(schema.number_inputs) if name in own]
        numbers = [i for i in numbers if schema.number_inputs[i][1] in _MARKED_FORMS]
        singles = [i for i, name in enumerate(schema.names(CATEGORICAL)) if name in own]

        def words(first: int, end: int) -> np.ndarray:
            labels, ids = files.read("labels", first, end), files.read("ids", first, end)
            values = np.column_stack([labels, files.read("numbers", first, end)[:, numbers]])
            rounded = np.nan_to_num(values, nan=-1e30).view(np.uint32) >> 8  # As text may be.
            columns = [
                ids[:, i] if self.hasher else hashes_of(self.dictionaries[i].values()[ids[:, i]])
                for i in singles
            ]
            return np.column_stack([one.astype(np.uint64) for one in (rounded, *columns)])

        return marks_of(self.source_bounds, words)

    def finish(self, report: Report) -> None:
        """Parse the rows that are not staged yet."""
        state, sources = self._state, [*self.train.sources, *self.valid.sources]
        for number in range(len(state["rows_before"]) - 1, len(sources)):
            blocks = self._parsed(sources[number], number < len(self.train.sources), state["block"])
            for parsed, schema, parser_state in prefetched(blocks):
                self._append(parsed)
                self.schema = schema
                state.update(parser_state, block=state["block"] + 1)
                if state["block"] % BLOCKS_BETWEEN_SAVES == 0:
                    self.save()
                report("Reading", self.rows)
            state["rows_before"].append(self.rows)
            state["block"] = 0
            if number + 1 == len(self.train.sources) and not self._speller:
                self.schema, notices = with_known_ids(self.schema, self._known_ids())
                self.notices += notices
            self.save()

    def save(self) -> None:
        for i, dictionary in enumerate(self.dictionaries):
            stored = self.files.rows(f"sizes-{i}") if f"sizes-{i}" in self.files.index else 0
            if len(new := dictionary.values()[stored:]):
                self.files.append(f"text-{i}", new.data[new.starts[0] : new.ends[-1]])
                self.files.append(f"sizes-{i}", (new.ends - new.starts).astype(np.int32))
        self._state["schema"] = asdict(self.schema)
        # Nothing is flushed: after a power cut, the checksums say what is lost.
        scratch = self.files.folder / "state.next"
        scratch.write_text(json.dumps(self._state), "utf-8")
        scratch.replace(scratch.with_suffix(".json"))

    def _known_ids(self) -> list[StringColumn]:
        return [] if self.hasher else [dictionary.values() for dictionary in self.dictionaries]

    def _parsed(
        self, source: Source, is_training: bool, skip: int
    ) -> Iterator[tuple[Parsed, Schema, dict[str, Any]]]:
        """Yield each block, with a copy of what the parser knows after it."""
        schema, orders = self.schema, dict(self._state["date_orders"])
        ids = IdReader(self._speller or Speller(schema, self._known_ids()), stacks_columns=False)
        if is_training and not self._speller:  # The other files are read to match its spelling.
            ids.spellings = {c.name: c.spelling for c in schema.of_kind(CATEGORICAL, MULTI_VALUED)}
            ids.records_shapes = self.hasher is not None
        times = TimeReader(self.config.date_order, _split_column(schema, self.config), orders)
        parser = Parser(schema, ids, self.bad_rows, times)
        expected = schema.expected._replace(only_examples=True)
        lookups, unmatched = self.sides.lookups, self.unmatched
        for block in source.blocks(self.config, expected, list(expected.names), lookups, skip):
            parsed = parser.parse(block, (LABEL, WEIGHT))
            counts = zip(unmatched, lookups, strict=True)
            unmatched = [count + int((lookup.rows(block) < 0).sum()) for count, lookup in counts]
            state: dict[str, Any] = {"bad_rows": asdict(self.bad_rows), "date_orders": dict(orders)}
            state["unmatched"] = unmatched
            yield parsed, schema.with_spellings(ids.spellings or {}), state

    def _append(self, parsed: Parsed) -> None:
        arrays, rows = dict(parsed.arrays), len(parsed.arrays["numbers"])
        codes = [self._codes(i, ids) for i, ids in enumerate(parsed.ids)]
        arrays["ids"] = by_row(codes, len(codes), rows, self._code_type)
        arrays["times"] = by_row(parsed.times, len(parsed.times), rows, np.float64)
        for i, (lengths, items) in enumerate(parsed.bags):
            arrays[f"bounds-{i}"] = bounds_of(lengths)
            arrays[f"items-{i}"] = self._codes(len(codes) + i, items)
        self.files.append_rows(arrays)
        for i, seconds in enumerate(parsed.times):
            self.missing_times[i] += int(np.isnan(seconds).sum())

    def _codes(self, column: int, ids: Ids) -> np.ndarray:
        code = VocabularyIndex([self.hasher]).rows if self.hasher else self.dictionaries[column].add
        return ids.for_cells(code(ids.texts))

    def _stored_dictionary(self, column: int) -> Dictionary:
        if f"sizes-{column}" not in self.files.index:
            return Dictionary()
        bounds = bounds_of(self.files.read(f"sizes-{column}"))
        return Dictionary(StringColumn.between(self.files.read(f"text-{column}"), bounds))


def resume_or_begin(
    folder: Path, config: DataConfig, train: Inputs, valid: Inputs, identity: Any, report: Report
) -> tuple[Staged, bool]:
    """Return what `folder` holds, if it is whole and for this `identity`; and whether it was."""
    sides = SideTables.read(config, train.sources)
    train, valid = (Inputs(part.origin, sides.alone(part.sources)) for part in (train, valid))
    with contextlib.suppress(OSError, ValueError, KeyError):
        state = json.loads((folder / "state.json").read_bytes())
        if state["identity"] == identity:
            files = ArrayFiles(folder, state["arrays"])
            files.cut_back()
            files.verify()
            return Staged(folder, config, (train, valid), sides, state), True
    survey = Survey(
        sides.config, train.origin, BadRows(config.skip_bad_rows), sides.keys, sides.columns
    )
    survey.run(train.sources, report)
    schema, notices = survey.schema()
    notices += sides.notices
    _check_usable(schema, config, train.origin, notices)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    state = blank_state(schema, config, sides) | {"identity": identity, "notices": notices}
    staged = Staged(folder, config, (train, valid), sides, state)
    staged.save()
    return staged, False


def blank_state(schema: Schema, config: DataConfig, sides: SideTables) -> dict[str, Any]:
    return {
        "schema": asdict(schema),
        "notices": [],
        "arrays": {},
        "bad_rows": asdict(BadRows(config.skip_bad_rows)),
        "date_orders": {},
        "unmatched": [0] * len(sides.lookups),
        "missing_times": [0] * len(schema.of_kind(TIME)),
        "rows_before": [0],
        "block": 0,
    }


def _check_usable(schema: Schema, config: DataConfig, origin: str, notices: Sequence[str]) -> None:
    if not schema.of_kind(LABEL):
        names = suggest("", [column.name for column in schema.columns])
        raise InputError(f"{origin}: pass --label with the column to predict. {names}")
    if not schema.features:
        raise InputError(" ".join([f"{origin}: no column is left to learn from.", *notices[:5]]))
    _split_column(schema, config)


def named_time(schema: Schema, config: DataConfig) -> str | None:
    """Return the first column of --time, as the schema spells it."""
    own = {key_of(name): name for name in own_times(schema)}
    return next((own[key] for key in map(key_of, config.time) if key in own), None)


def own_times(schema: Schema) -> list[str]:
    """Return the time columns that may say when a row happened, as no side table's does."""
    return [column.name for column in schema.of_kind(TIME) if not column.is_joined]


def _split_column(schema: Schema, config: DataConfig) -> str | None:
    if config.split != "time":
        return None
    names = own_times(schema)
    if named := named_time(schema, config):
        return named
    if len(names) != 1:
        found = f"there are {len(names)}: {', '.join(names)}" if names else "none was found"
        raise InputError(f"--split time needs one time column, and {found}. Name it with --time.")
    return names[0]
