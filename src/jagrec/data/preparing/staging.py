"""The one pass that parses the text. Each value gets a code, since its row needs all the counts.

The files only grow, and a note says how far they are whole. So it resumes after any interruption.
"""

import contextlib
import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from jagrec.data.columns.parser import Parsed, Parser
from jagrec.data.columns.schema import CATEGORICAL, LABEL, MULTI_VALUED, TIME, WEIGHT, Schema
from jagrec.data.columns.speller import Speller, with_twins_noted
from jagrec.data.columns.survey import Report, Survey
from jagrec.data.config import LEARNED_MAPS, DataConfig
from jagrec.data.preparing.arrays import ArrayFiles
from jagrec.data.reading.block import key_of
from jagrec.data.reading.scanning import BadRows, ahead, checked, without_blank_rows
from jagrec.data.reading.sources import Source
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.dictionary import Dictionary
from jagrec.data.vocabulary import Vocabulary
from jagrec.support.errors import InputError, suggest

BLOCKS_BETWEEN_NOTES = 16


class Staged:
    """The parsed rows of the training files, followed by those of the validation files."""

    def __init__(self, folder: Path, config: DataConfig, state: dict[str, Any]) -> None:
        self.config, self._state = config, state
        self.schema = Schema.from_json(state["schema"])
        self.notices: list[str] = state["notices"]
        self.files = ArrayFiles(folder, state["arrays"])
        self.bad_rows = BadRows(**state["bad_rows"])
        count = len(self.schema.of_kind(CATEGORICAL, MULTI_VALUED))
        self.dictionaries = [self._stored_dictionary(i) for i in range(count)]
        # With no vocabulary nothing is counted, so the codes are already rows, or raw ids.
        self.hasher, keeps_ids = None, config.id_map in LEARNED_MAPS
        if config.id_map != "vocabulary":
            self.hasher = Vocabulary(StringColumn.empty(0), config.table_rows or 0, keeps_ids)
        self._code_type = np.int64 if keeps_ids else np.int32

    @staticmethod
    def resumed(folder: Path, config: DataConfig, identity: Any) -> "Staged | None":
        with contextlib.suppress(OSError, ValueError, KeyError):
            state = json.loads((folder / "state.json").read_bytes())
            if state["identity"] == identity:
                files = ArrayFiles(folder, state["arrays"])
                files.cut_back()
                files.verify()
                return Staged(folder, config, state)
        return None

    @staticmethod
    def begun(
        folder: Path, config: DataConfig, identity: Any, sources: Sequence[Source], report: Report
    ) -> "Staged":
        survey = Survey(config, BadRows(config.skip_bad_rows))
        survey.run(sources, report)
        schema, notices = survey.schema()
        _check_usable(schema, config, notices)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        state = {"identity": identity, "schema": asdict(schema), "notices": notices, "arrays": {}}
        state |= {"bad_rows": asdict(BadRows(config.skip_bad_rows)), "date_orders": {}}
        state |= {"training_sources": len(sources)}
        staged = Staged(folder, config, state | {"rows_before": [0], "block": 0})
        staged._note()
        return staged

    @property
    def rows(self) -> int:
        return self.files.rows("labels") if self.files.index else 0

    def rows_in(self, first_sources: int) -> int:
        return self._state["rows_before"][first_sources]

    def finish(self, sources: Sequence[Source], report: Report) -> None:
        state = self._state
        for source in sources[len(state["rows_before"]) - 1 :]:
            for parsed, schema, parser_state in ahead(self._parsed(source, state["block"])):
                self._append(parsed)
                self.schema = schema
                state.update(parser_state, block=state["block"] + 1)
                if state["block"] % BLOCKS_BETWEEN_NOTES == 0:
                    self._note()
                report("Reading", self.rows)
            state["rows_before"].append(self.rows)
            state["block"] = 0
            if len(state["rows_before"]) - 1 == state["training_sources"]:
                self.schema, notices = with_twins_noted(self.schema, self._known_ids())
                self.notices += notices
            self._note()

    def _known_ids(self) -> list[StringColumn]:
        return [] if self.hasher else [dictionary.values() for dictionary in self.dictionaries]

    def _parsed(self, source: Source, skip: int) -> Iterator[tuple[Parsed, Schema, dict[str, Any]]]:
        """Each block, with a copy of what the parser knows after it."""
        schema, orders = self.schema, dict(self._state["date_orders"])
        order_by = _order_by(schema, self.config)
        parser = Parser(
            schema, self.bad_rows, (LABEL, WEIGHT), self.config.date_order, order_by, orders
        )
        # Training files show how ids are spelled, and validation files are read to match.
        if len(self._state["rows_before"]) <= self._state["training_sources"]:
            columns = schema.of_kind(CATEGORICAL, MULTI_VALUED)
            parser.spellings = {column.name: column.spelling for column in columns}
            parser.notes_shapes = self.hasher is not None
        else:
            parser.speller = Speller(schema, self._known_ids())
        blocks = source.blocks(self.config, schema.expected, skip)
        if not skip:
            blocks = checked(
                blocks, source.origin, list(schema.expected.names), source.may_be_empty
            )
        for block in blocks:
            parsed = parser.parse(without_blank_rows(block))
            state = {"bad_rows": asdict(self.bad_rows), "date_orders": dict(orders)}
            yield parsed, schema.with_spellings(parser.spellings or {}), state

    def _append(self, parsed: Parsed) -> None:
        codes = np.empty((len(parsed.ids), len(parsed.numbers)), self._code_type)
        for i, ids in enumerate(parsed.ids):
            codes[i] = self._codes(i, ids)
        self.files.append("codes", codes.T)
        for name in "labels", "weights", "numbers", "times":
            if (values := getattr(parsed, name)) is not None:
                self.files.append(name, values)
        for i, (lengths, items) in enumerate(parsed.bags):
            self.files.append(f"lengths-{i}", lengths)
            self.files.append(f"items-{i}", self._codes(len(codes) + i, items))

    def _codes(self, column: int, ids: StringColumn) -> np.ndarray:
        return self.dictionaries[column].add(ids) if self.hasher is None else self.hasher.rows(ids)

    def _note(self) -> None:
        for i, dictionary in enumerate(self.dictionaries):
            stored = self.files.rows(f"sizes-{i}") if f"sizes-{i}" in self.files.index else 0
            if len(new := dictionary.values()[stored:]):
                self.files.append(f"text-{i}", new.data[new.starts[0] : new.ends[-1]])
                self.files.append(f"sizes-{i}", (new.ends - new.starts).astype(np.int32))
        self._state["schema"] = asdict(self.schema)
        # Nothing is flushed: after a power cut, the checksums say what is lost.
        scratch = self.files.folder / "state.next"
        scratch.write_text(json.dumps(self._state))
        scratch.replace(scratch.with_suffix(".json"))

    def _stored_dictionary(self, column: int) -> Dictionary:
        if f"sizes-{column}" not in self.files.index:
            return Dictionary()
        bounds = np.concatenate(
            [[0], np.cumsum(self.files.read(f"sizes-{column}"), dtype=np.int64)]
        )
        return Dictionary(StringColumn.between(self.files.read(f"text-{column}"), bounds))


def _check_usable(schema: Schema, config: DataConfig, notices: Sequence[str]) -> None:
    origin = ", ".join(config.data)
    if not schema.of_kind(LABEL):
        names = suggest("", [column.name for column in schema.columns])
        raise InputError(f"{origin}: pass --label with the column to predict. {names}")
    if not schema.features:
        raise InputError(" ".join([f"{origin}: no column is left to learn from.", *notices[:5]]))
    _order_by(schema, config)


def named_time(schema: Schema, config: DataConfig) -> str | None:
    """The first column of --time, as the schema spells it."""
    keys = [key_of(name) for name in config.time[:1]]
    return next((name for name in schema.names(TIME) if key_of(name) in keys), None)


def _order_by(schema: Schema, config: DataConfig) -> str | None:
    if config.split != "time":
        return None
    names = schema.names(TIME)
    if config.time:
        return named_time(schema, config)
    if len(names) != 1:
        found = f"there are {len(names)}: {', '.join(names)}" if names else "none was found"
        raise InputError(f"--split time needs one time column, and {found}. Name it with --time.")
    return names[0]
