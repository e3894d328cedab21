"""Side tables, which are joined by id; and those that MovieLens keeps beside its ratings."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jagrec.data.config import ReadOptions
from jagrec.data.reading.block import Block
from jagrec.data.reading.data_file import DataFile, Expected
from jagrec.data.reading.layouts import RATINGS_FILES
from jagrec.data.reading.readers import csv
from jagrec.data.values.arrow_values import ArrowValues
from jagrec.data.values.base import FOR_IDS, TextValues, Values
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.dictionary import Dictionary
from jagrec.data.values.python_values import PythonValues
from jagrec.data.values.tokens import canonical_ids, clean
from jagrec.support.errors import InputError

_GENRES_OF_100K = (
    *("unknown", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime"),
    *("Documentary", "Drama", "Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance"),
    *("Sci-Fi", "Thriller", "War", "Western"),
)
SIDE_FILES = {
    "movies.csv": ReadOptions(),
    "movies.dat": ReadOptions(delimiter="::", header=["movieId", "title", "genres"]),
    "users.dat": ReadOptions(
        delimiter="::", header=["userId", "gender", "age", "occupation", "zip"]
    ),
    "u.item": ReadOptions(
        delimiter="|", header=["movieId", "title", "date", "video", "url", *_GENRES_OF_100K]
    ),
    "u.user": ReadOptions(delimiter="|", header=["userId", "age", "gender", "occupation", "zip"]),
}
_FIELDS = {"movieId": ["genres"], "userId": ["age", "gender", "occupation", "zip"]}
_RATINGS = {
    r"ratings\.csv(\.\w+)?": ["movies.csv"],
    r"ratings\.dat(\.\w+)?": ["movies.dat", "users.dat"],
    r"u\.data|u[1-5ab]\.(base|test)": ["u.item", "u.user"],
}


def _ids(block: Block, name: str) -> StringColumn:
    return canonical_ids(clean(block.values(name).texts(FOR_IDS), block.decimal_mark))[0]


@dataclass(frozen=True)
class Lookup:
    """The columns of a side file, by the ids of the column `key`."""

    key: str
    ids: Dictionary
    # A cell for each id, and an empty one for unknown ids. Numbers, times and vectors are arrays,
    # so that they do not depend on the decimal mark or the date order of the rows' file.
    columns: Mapping[str, StringColumn | np.ndarray]
    read_keys: Callable[[Block, str], StringColumn] = _ids
    # A column that was computed from another, and so is void where rows bring that one themselves.
    made_of: Mapping[str, str] = field(default_factory=dict)

    def rows(self, block: Block) -> np.ndarray:
        """Return the side table's row for each of the block's, or -1."""
        return self.ids.find(self.read_keys(block, self.key))


def ratings_in(folder: Path) -> Path | None:
    """Return the one file to read of a MovieLens folder."""
    found = [folder / name for name in RATINGS_FILES]
    return next((path for path in found if path.is_file() and side_files_of(path)), None)


def side_files_of(path: Path) -> list[Path]:
    names = [n for pattern, ns in _RATINGS.items() if re.fullmatch(pattern, path.name) for n in ns]
    return [path.with_name(name) for name in names if path.with_name(name).is_file()]


def read_lookups(paths: Iterable[Path]) -> list[Lookup]:
    return [lookup for path in paths if (lookup := _read_lookup(path))]


def joined(block: Block, lookups: Sequence[Lookup]) -> Block:
    """Return the block with the lookups' columns. A row's own value stays, if it has one."""
    for lookup in lookups:
        if not block.name_for(lookup.key):
            continue
        rows, columns = lookup.rows(block), {}
        for name, cells in lookup.columns.items():
            if name in lookup.made_of and block.name_for(lookup.made_of[name]):
                continue
            values = _as_values(cells[rows])
            own = block.name_for(name)
            columns[own or name] = _filled(block.values(own), values) if own else values
        block = replace(block, columns={**block.columns, **columns})
    return block


def as_arrow(cells: StringColumn | np.ndarray) -> pa.Array:
    if isinstance(cells, StringColumn):
        return cells.to_arrow()
    if cells.ndim == 1:
        return pa.array(cells, mask=np.isnan(cells))
    return pa.FixedSizeListArray.from_arrays(pa.array(cells.ravel()), cells.shape[1])


def _as_values(cells: StringColumn | np.ndarray) -> Values:
    return TextValues(cells) if isinstance(cells, StringColumn) else ArrowValues(as_arrow(cells))


def _filled(own: Values, side: Values) -> Values:
    texts = StringColumn.from_arrow(own.shown())
    if not len(rows := np.flatnonzero(clean(texts).cells.are_empty())):
        return own
    if isinstance(side, TextValues) and not isinstance(own, PythonValues):
        return TextValues(texts.replaced(rows, side.cells[rows]), own.is_typed)
    objects: list[Any] = list(own.objects) if isinstance(own, PythonValues) else texts.to_list()
    side = side.take(rows)
    found = side.array if isinstance(side, ArrowValues) else clean(side.texts()).cells.to_arrow()
    for row, value in zip(rows.tolist(), found.to_pylist(), strict=True):
        objects[row] = value
    return PythonValues(objects)


def _read_lookup(path: Path) -> Lookup | None:
    options, expected = SIDE_FILES[path.name], Expected(["movieId", "genres"])
    # MovieLens 100K and 1M are in Latin-1.
    blocks = list(csv.read(DataFile(str(path), [path], options, expected, expects_latin=True)))
    if path.name == "u.item":
        blocks = [block.with_columns({"genres": _genres_from_flags(block)}) for block in blocks]
    key = "userId" if "user" in path.name else "movieId"
    if not any(blocks) or not all(map(blocks[0].name_for, [key, *_FIELDS[key]])):
        warnings.warn(f"{path} is not in MovieLens's layout, so it is not joined.", stacklevel=1)
        return None
    for block in blocks:
        if block.faults:
            raise InputError(block.describe(block.faults[0]))
    ids = Dictionary()
    codes = np.concatenate([ids.add(_ids(block, key)) for block in blocks])
    firsts = np.unique(codes, return_index=True)[1]
    columns: dict[str, StringColumn | np.ndarray] = {}
    for name in _FIELDS[key]:
        texts = [text for block in blocks for text in block.shown(name).to_pylist()]
        columns[name] = StringColumn.of([*(texts[row] for row in firsts), ""])
    return Lookup(key, ids, columns)


def _genres_from_flags(block: Block) -> TextValues:
    flags = np.array([block.shown(name).to_pylist() for name in _GENRES_OF_100K]) == "1"
    return TextValues(
        StringColumn.of(["|".join(np.array(_GENRES_OF_100K)[row]) for row in flags.T])
    )
