"""Users or items that someone lists, in Python or in a file."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jagrec.data.columns.block_reader import BlockReader
from jagrec.data.columns.schema import schema_of
from jagrec.data.config import ReadOptions
from jagrec.data.events.id_lists import IdCollector, IdList
from jagrec.data.id_rules import LATEST
from jagrec.data.reading.bad_rows import BadRows
from jagrec.data.reading.block import Block
from jagrec.data.reading.data_file import Expected
from jagrec.data.reading.readers.frames import Frame, is_frame
from jagrec.data.reading.sources import find_sources
from jagrec.data.values.python_values import PythonValues, UnreadableValueError
from jagrec.support.sets import distinct


class Listed(NamedTuple):
    origin: str
    ids: IdList  # As they were given.
    numbers: np.ndarray  # For each entry: among `ids`,
    in_model: np.ndarray  # and among the model's, or -1.


def listed_values(values: Any, known: IdList, origin: str) -> Listed:
    """Take one id, any sequence of them, a frame that has their column, or a path."""
    if isinstance(values, os.PathLike):
        return listed_in_file(Path(values), known, ReadOptions())
    if isinstance(values, pa.Array | pa.ChunkedArray):
        values = values.to_pylist()
    elif is_frame(values) and hasattr(type(values), "columns"):
        return _listed([Frame(values, origin).block(LATEST)], known, origin, skips_empty=False)
    values = values.tolist() if hasattr(values, "tolist") else values
    is_one = isinstance(values, str | bytes) or not isinstance(values, Iterable)
    values = [values] if is_one else list(values)
    block = Block(
        origin, "ids", {known.name: PythonValues(values)}, np.arange(len(values)), "entry"
    )
    return _listed([block], known, origin, skips_empty=False)


def listed_in_file(path: Path, known: IdList, options: ReadOptions) -> Listed:
    """Read the ids' own column; or a file with one id a line. Each id counts once."""
    expected = Expected([known.name], [[known.name]], only_examples=True)
    sources = (replace(source, side_files=()) for source in find_sources([path]))
    blocks = (block for one in sources for block in one.blocks(options, expected, [known.name]))
    found = _listed(blocks, known, str(path), skips_empty=True)
    numbers = distinct(found.numbers)
    return found._replace(numbers=numbers, in_model=known.find(found.ids)[numbers])


def _listed(blocks: Iterable[Block], known: IdList, origin: str, skips_empty: bool) -> Listed:
    collector, parts = IdCollector(known.name, known), [np.empty(0, np.int32)]
    for block in blocks:
        reader = BlockReader(block, schema_of())
        try:
            keys = collector.read(reader)
        except UnreadableValueError as error:
            raise block.located(error) from None
        if not skips_empty:
            reader.refuse((known.name,), keys.are_empty(), "which is no id")
        BadRows(None).add(block, [*block.faults, *reader.faults.values()])
        parts.append(
            collector.add(keys, block.values(known.name), np.flatnonzero(~keys.are_empty()))
        )
    ids, numbers = collector.collected(), np.concatenate(parts)
    return Listed(origin, ids, numbers, known.find(ids)[numbers])
