"""Columns that stand in the names of folders, such as day=3/, as Hive and Spark write them."""

import functools
import itertools
import os
import re
import urllib.parse
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from jagrec.data.reading.block import Block, key_of
from jagrec.data.reading.forms import Expected
from jagrec.data.values.cells import StringColumn

NULL_MARKER = "__HIVE_DEFAULT_PARTITION__"
_PARTITION = re.compile(r"[^=]+=[^=]*")  # Writers escape any other =.


@dataclass(frozen=True)
class Partition:
    """The values that a file's folders give to all its rows."""

    columns: Mapping[str, str] = field(default_factory=dict)
    enclosing: Mapping[str, str] = field(default_factory=dict)  # From the named partition itself.
    # From folders that may only happen to have = in their names. Used where asked for by name.
    on_request: Mapping[str, str] = field(default_factory=dict)

    def added_to(self, block: Block, expected: Expected) -> Block:
        """Columns that the block has already stay as they are."""
        asked = set(map(key_of, expected.names)) if self.on_request else set()
        requested = {name: text for name, text in self.on_request.items() if key_of(name) in asked}
        enclosing = {} if expected.is_format_1 else self.enclosing
        for name, text in {**requested, **enclosing, **self.columns}.items():
            if block.name_for(name) is None:
                block = block.with_column(name, _cell(text, expected)[np.zeros(len(block), int)])
        return block


def partitions_of(files: Sequence[tuple[Path, Path]]) -> list[Partition]:
    """For files that are read together, each after the folder in which the search for it began.

    Every folder below that one counts. So does the partition that it is itself, in the keys that
    all the files have: if only some lie in a folder such as lr=0.1/, that is no partition.
    """
    enclosing = functools.cache(_enclosing)
    inner = [values_in(path.parts[len(base.parts) : -1]) for base, path in files]
    whole = [enclosing(base) | values for (base, _), values in zip(files, inner, strict=True)]
    counts = Counter(key for values in whole for key in values)
    return [
        Partition(
            own,
            {key: text for key, text in values.items() if counts[key] == len(files)},
            values_in(Path(os.path.abspath(base)).parts) | values,
        )
        for (base, _), own, values in zip(files, inner, whole, strict=True)
    ]


def values_in(folders: Iterable[str]) -> dict[str, str]:
    """Of two folders with one key, the later wins."""
    pairs = (name.split("=", 1) for name in folders if "=" in name[1:])
    return {urllib.parse.unquote(key): urllib.parse.unquote(text) for key, text in pairs}


def _enclosing(folder: Path) -> dict[str, str]:
    """The values of the partition that `folder` is: its own, and on up to the first plain name."""
    for path in Path(os.path.abspath(folder)), folder.resolve():  # It may be a link to one.
        if names := list(itertools.takewhile(_PARTITION.fullmatch, reversed(path.parts))):
            return values_in(reversed(names))
    return {}


def _cell(text: str, expected: Expected) -> StringColumn:
    if expected.is_format_1:
        return StringColumn.of([text])
    is_null = text in (NULL_MARKER, "NULL")  # DuckDB writes the second.
    return StringColumn.of(["" if is_null else text], is_typed=True)  # So NA is Namibia.
