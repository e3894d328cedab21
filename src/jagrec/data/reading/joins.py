"""MovieLens keeps genres and user fields in files beside the ratings. They are joined by id."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jagrec.data.config import ReadOptions
from jagrec.data.reading import delimited, streams
from jagrec.data.reading.block import Block
from jagrec.data.reading.forms import Expected
from jagrec.data.reading.layouts import RATINGS_FILES
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.dictionary import Dictionary
from jagrec.data.values.tokens import ids_in, tidy
from jagrec.support.errors import InputError

_GENRES_OF_100K = (
    *("unknown", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime"),
    *("Documentary", "Drama", "Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance"),
    *("Sci-Fi", "Thriller", "War", "Western"),
)
_SIDE_FILES = {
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


@dataclass(frozen=True)
class Lookup:
    key: str
    ids: Dictionary
    columns: Mapping[str, StringColumn]  # A cell for each id, and an empty one for unknown ids.


def ratings_in(folder: Path) -> Path | None:
    """The one file to read of a MovieLens folder."""
    found = [folder / name for name in RATINGS_FILES]
    return next((path for path in found if path.is_file() and side_files_of(path)), None)


def side_files_of(path: Path) -> list[Path]:
    names = [n for pattern, ns in _RATINGS.items() if re.fullmatch(pattern, path.name) for n in ns]
    return [path.with_name(name) for name in names if path.with_name(name).is_file()]


def read_lookups(paths: Iterable[Path]) -> list[Lookup]:
    return [lookup for path in paths if (lookup := _read_lookup(path))]


def joined(block: Block, lookups: Sequence[Lookup]) -> Block:
    """Columns that the block has already stay as they are."""
    for lookup in lookups:
        absent = [name for name in lookup.columns if block.name_for(name) is None]
        if absent and block.name_for(lookup.key):
            rows = lookup.ids.find(_ids(block, lookup.key))
            for name in absent:
                block = block.with_column(name, lookup.columns[name][rows])
    return block


def _read_lookup(path: Path) -> Lookup | None:
    chunks = streams.read_chunks(path, str(path), None, expects_latin=True)  # As in 100K and 1M.
    first, expected = next(chunks, streams.Chunk(1, b"\n")), Expected(["movieId", "genres"])
    blocks = list(delimited.read(first, chunks, str(path), _SIDE_FILES[path.name], expected))
    if path.name == "u.item":
        blocks = [block.with_column("genres", _genres_from_flags(block)) for block in blocks]
    key = "userId" if "user" in path.name else "movieId"
    if not len(blocks[0]) or not all(map(blocks[0].name_for, [key, *_FIELDS[key]])):
        warnings.warn(f"{path} is not in MovieLens's layout, so it is not joined.", stacklevel=1)
        return None
    for block in blocks:
        if block.faults:
            raise InputError(block.describe(block.faults[0]))
    ids = Dictionary()
    codes = np.concatenate([ids.add(_ids(block, key)) for block in blocks])
    firsts = np.unique(codes, return_index=True)[1]
    columns = {}
    for name in _FIELDS[key]:
        texts = [text for block in blocks for text in block.cells(name).to_arrow().to_pylist()]
        columns[name] = StringColumn.of([*(texts[row] for row in firsts), ""])
    return Lookup(key, ids, columns)


def _ids(block: Block, name: str) -> StringColumn:
    return ids_in(tidy(block.cells(name), block.mark_of(name)))[0]


def _genres_from_flags(block: Block) -> StringColumn:
    flags = np.array([block.cells(name).to_arrow().to_pylist() for name in _GENRES_OF_100K]) == "1"
    return StringColumn.of(["|".join(np.array(_GENRES_OF_100K)[row]) for row in flags.T])
