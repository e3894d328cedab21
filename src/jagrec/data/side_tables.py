"""Read the files of `--join`: the kinds of their columns, and their rows by key."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from jagrec.data.columns import text
from jagrec.data.columns.block_reader import BlockReader
from jagrec.data.columns.ids import IdReader
from jagrec.data.columns.parser import Parser
from jagrec.data.columns.quantities import TimeReader, read_numbers
from jagrec.data.columns.schema import (
    CATEGORICAL,
    IGNORED,
    LABEL,
    NUMERIC,
    SETTING_OF,
    TIME,
    VECTOR,
    Column,
    Schema,
    schema_of,
)
from jagrec.data.columns.speller import Speller, with_known_ids
from jagrec.data.columns.survey import Survey
from jagrec.data.columns.vectors import read_vectors
from jagrec.data.config import DataConfig, join_parts
from jagrec.data.reading import joins
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.reading.block import Block, key_of
from jagrec.data.reading.data_file import Expected
from jagrec.data.reading.sources import Source, find_sources
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.dictionary import Dictionary
from jagrec.support.errors import InputError, quoted, suggest


def survey_side_file(
    config: DataConfig, path: str, key: str, own_name: Callable[[str, str], str | None]
) -> tuple[Survey, list[Source]]:
    """Infer the kinds of a side file's columns, but for those that `config` names.

    Args:
        own_name: From a setting and a name in it, to what the file would call that column; or None.
    """
    sources, own = find_sources([path]), _options_for(config, path)
    first = next(sources[0].blocks(own, Expected([key]), [key]))
    kinds = {
        setting: [
            name
            for given in getattr(config, setting)
            if (name := own_name(setting, given)) and first.name_for(name)
        ]
        for setting in SETTING_OF.values()
    }
    # As the label, the key is no feature, and no other column is taken for one.
    own = own.updated({**kinds, "label": key, "task": "regression"})
    own = replace(own, text_encoder=config.text_encoder, date_order=config.date_order)
    survey = Survey(own, path, BadRows(None))
    survey.run(sources, lambda *_: None)
    return survey, sources


def side_blocks(config: DataConfig, path: str, needed: list[str]) -> Iterator[Block]:
    """Read a side file whose columns' kinds are known already."""
    options = _options_for(config, path)
    for source in find_sources([path]):
        yield from source.blocks(options, Expected(needed, only_examples=True), needed)


def _options_for(config: DataConfig, path: str) -> DataConfig:
    options = joins.SIDE_FILES.get(Path(path).name) if path.endswith(".dat") else None
    own = DataConfig(encoding=config.encoding, list_separator=config.list_separator)
    return replace(own, delimiter=options.delimiter, header=options.header) if options else own


def key_reader(name: str, keys: StringColumn) -> Callable[[Block, str], StringColumn]:
    """Return a `Lookup.read_keys` that spells as the side table does, so that 123 finds 00123."""
    schema, _ = with_known_ids(schema_of(Column(name, CATEGORICAL, "--join")), [keys])
    return _KeyReader(IdReader(Speller(schema, [keys])), schema_of())


@dataclass
class _KeyReader:
    ids: IdReader
    schema: Schema

    def __call__(self, block: Block, _: str) -> StringColumn:
        (ids,) = self.ids.categories(BlockReader(block, self.schema))
        return ids.cells()


@dataclass
class SideTables:
    """The side tables of a ranking run."""

    config: DataConfig  # For the log: it no longer names their columns.
    paths: list[Path] = field(default_factory=list)
    lookups: list[joins.Lookup] = field(default_factory=list)
    columns: list[Column] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # Those that the log itself has.
    notices: list[str] = field(default_factory=list)

    @staticmethod
    def read(config: DataConfig, log: Sequence[Source]) -> "SideTables":
        tables = SideTables(config, [Path(join_parts(join)[0]) for join in config.join])
        if config.join:
            named = Expected([*config.labels, *(_keys_of(join)[1] for join in config.join)])
            blocks = (b for source in tables.alone(log) for b in source.blocks(config, named))
            taken = list(next(blocks).columns)
            for join in config.join:
                tables._add(join, taken, log[0].origin)
        return tables

    def alone(self, log: Sequence[Source]) -> list[Source]:
        """Return the sources without those of MovieLens's own side files that are joined here."""
        paths = {path.resolve() for path in self.paths}
        return [
            replace(
                one, side_files=[path for path in one.side_files if path.resolve() not in paths]
            )
            for one in log
        ]

    def _add(self, join: str, taken: list[str], origin: str) -> None:
        path, (key, on) = join_parts(join)[0], _keys_of(join)
        used, prefix = set(map(key_of, taken)), f"{Path(path).name.partition('.')[0]}."
        if key_of(on) not in used:
            raise InputError(
                f"{origin} has no column {quoted(on)} to join {Path(path).name} on. If it has "
                f"another name there, write FILE:{key}=NAME. {suggest(on, taken)}"
            )

        def shown(name: str) -> str:
            return prefix + name if key_of(name) in used else name

        def own_name(_: str, given: str) -> str | None:
            return None if key_of(given) in used else given.removeprefix(prefix)

        survey, sources = survey_side_file(self.config, path, key, own_name)
        schema, notices = survey.schema()
        if not schema.features:
            raise InputError(" ".join([f"{path} has no column to learn from.", *notices[:5]]))
        blocks = [block for source in sources for block in survey.blocks(source)]
        parser = Parser(
            schema, IdReader(Speller(schema)), BadRows(None), TimeReader(survey.config.date_order)
        )
        for block in blocks:
            parser.parse(block)  # So that a bad cell is reported with its own file and line.
        ids, rows = _keys(blocks, key)
        cells: dict[str, StringColumn | np.ndarray] = {}
        made_of: dict[str, str] = {}
        for column in schema.columns:
            if column.kind == LABEL:
                continue
            name = text.encoded_name(shown(column.name)) if column.encoder else shown(column.name)
            made_of |= {name: shown(column.name)} if column.encoder else {}
            if column.kind != IGNORED:
                cells[name] = _cells([BlockReader(block, schema) for block in blocks], column, rows)
            if any(block.values(column.name).flattened() is not None for block in blocks):
                column = replace(column, list_separator="|")  # As `shown` writes typed lists.
            self.columns.append(replace(column, name=shown(column.name), is_joined=True))
        if not any(key_of(on) == key_of(column.name) for column in self.columns):
            self.keys.append(on)
        self.lookups.append(joins.Lookup(on, ids, cells, key_reader(on, ids.values()), made_of))
        self.notices += [f"{Path(path).name}: {notice}" for notice in notices]
        names = [shown(column.name) for column in schema.columns if column.kind != LABEL]
        taken += names
        mine = set(map(key_of, names))
        self.config = self.config.updated(
            {
                setting: [
                    name for name in getattr(self.config, setting) if key_of(name) not in mine
                ]
                for setting in SETTING_OF.values()
            }
        )


def refreshed(
    lookups: Sequence[joins.Lookup], schema: Schema, config: DataConfig, log: Sequence[Source]
) -> list[joins.Lookup]:
    """Return a model's side tables with the rows of `--join`, and of files that lie by the log."""
    found = list(lookups)
    for new in joins.read_lookups(dict.fromkeys(path for one in log for path in one.side_files)):
        for i, old in enumerate(found):
            texts = [name for name, cells in old.columns.items() if isinstance(cells, StringColumn)]
            if old.key == new.key and set(old.columns) <= set(texts) & set(new.columns):
                found[i] = _merged(old, new.ids.values(), new.columns)
    for join in config.join:
        path, (key, on) = join_parts(join)[0], _keys_of(join)
        blocks = list(side_blocks(config, path, [key]))
        fitting = [i for i, old in enumerate(found) if key_of(old.key) == key_of(on)]
        if not fitting:
            raise InputError(f"--join {path}: the model has no side table by {quoted(on)}.")
        i = min(fitting, key=lambda i: list(_names_in(blocks[0], found[i]).values()).count(None))
        (keys, rows), cells = _keys(blocks, key, found[i]), {}
        readers = [BlockReader(block, schema) for block in blocks]
        for name, own in _names_in(blocks[0], found[i]).items():
            shown = found[i].made_of.get(name, name)
            if own is None:
                raise InputError(f"{path} has no column {quoted(shown)}, which the model has.")
            columns = [c for c in schema.columns if c.name == shown and c.kind != IGNORED]
            column = next(
                c for c in columns if bool(c.encoder) == (name != shown) or not columns[1:]
            )
            cells[name] = _cells(readers, replace(column, name=own), rows)
        for reader in readers:
            BadRows(None).add(reader.block, [*reader.block.faults, *reader.faults.values()])
        found[i] = _merged(found[i], keys.values(), cells)
    return found


def _names_in(block: Block, lookup: joins.Lookup) -> dict[str, str | None]:
    """Return what the file calls each column. The model prefixes one that the log has too."""
    shown = {name: lookup.made_of.get(name, name) for name in lookup.columns}
    return {
        name: block.name_for(own) or block.name_for(own.partition(".")[2] or own)
        for name, own in shown.items()
    }


def _merged(
    old: joins.Lookup, keys: StringColumn, cells: Mapping[str, StringColumn | np.ndarray]
) -> joins.Lookup:
    """A key that is there has its row replaced, and others are added before the empty one."""
    ids, columns = Dictionary(old.ids.values()), dict(old.columns)
    places = ids.add(keys)
    order = np.minimum(np.arange(len(ids) + 1), len(old.ids))
    for name, before in old.columns.items():
        new, longer = cells[name][:-1], before[order]
        if isinstance(longer, StringColumn) and isinstance(new, StringColumn):
            longer = longer.replaced(places, new)
        elif isinstance(longer, np.ndarray):
            longer[places] = new
        columns[name] = longer
    return replace(old, ids=ids, columns=columns, read_keys=key_reader(old.key, ids.values()))


def _keys_of(join: str) -> tuple[str, str]:
    """Return the key's name in the side table, and in the log."""
    key, _, on = join_parts(join)[1].partition("=")
    return key, on or key


def _keys(
    blocks: Sequence[Block], name: str, known: joins.Lookup | None = None
) -> tuple[Dictionary, np.ndarray]:
    """Return the keys, and their rows among those of all blocks. A row without one is left out."""
    schema = schema_of(column := Column(name, CATEGORICAL, "--join"))
    reader = IdReader(Speller(schema), spellings={name: column.spelling})
    keys, rows, first = Dictionary(), [], 0
    for block in blocks:
        (ids,) = reader.categories(faults := BlockReader(block, schema))
        BadRows(None).add(block, list(faults.faults.values()))
        texts = ids.cells()
        if known is not None:  # They are spelled as its own are.
            texts = known.read_keys(
                replace(block, columns={known.key: block.values(name)}), known.key
            )
        kept, before = np.flatnonzero(~texts.are_empty()), len(keys)
        if (repeats := keys.add(texts[kept]) != before + np.arange(len(kept))).any():
            row = kept[repeats.argmax()]
            key = quoted(texts[row : row + 1].to_list()[0])
            cause = f"{quoted(name)} is {key} again. A side table has one row for each key."
            raise InputError(block.describe((block.lines[row], cause)))
        rows.append(first + kept)
        first += len(block)
    return keys, np.concatenate(rows)


def _cells(
    readers: Sequence[BlockReader], column: Column, rows: np.ndarray
) -> StringColumn | np.ndarray:
    """Return these rows of a column, and then an empty cell."""
    name, times = column.name, TimeReader()
    if column.kind == VECTOR:
        parts = [read_vectors(reader, column) for reader in readers]
    elif column.kind == TIME:
        parts = [times.read(reader, column) for reader in readers]
    elif column.kind == NUMERIC and not column.has_words:
        parts = [_numbers(reader, name) for reader in readers]
    else:
        texts = [text for reader in readers for text in reader.block.shown(name).to_pylist()]
        return StringColumn.of([*(texts[row] for row in rows), ""])
    values = np.concatenate(parts)
    values = np.concatenate([values[rows], np.full_like(values[:1], np.nan)])
    return (values * 1e6).round().astype("datetime64[us]") if column.is_date else values


def _numbers(reader: BlockReader, name: str) -> np.ndarray:
    values = reader.block.values(name)
    read_numbers(reader, (name,), values)  # For its faults. It would give the model's inputs.
    return reader.numbers((name,), values).values
