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

from jagrec.data.reading.block import Block, key_of
from jagrec.data.reading.data_file import Expected
from jagrec.data.values.base import TextValues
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
        """Return the block with those of these columns that it lacks."""
        asked = set(map(key_of, expected.names)) if self.on_request else set()
        texts = {name: text for name, text in self.on_request.items() if key_of(name) in asked}
        follows_hive = expected.rules.follows_hive
        texts |= {**self.enclosing, **self.columns} if follows_hive else self.columns
        for name, text in texts.items():
            is_null = follows_hive and text in (NULL_MARKER, "NULL")  # DuckDB writes the second.
            cells = StringColumn.repeat("" if is_null else text, len(block))
            block = block.with_columns({name: TextValues(cells, is_typed=follows_hive)})
        return block


def partitions_of(files: Sequence[tuple[Path, Path]]) -> list[Partition]:
    """Return the partitions of files that are read together, each after its search's first folder.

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
    """Return the key=value pairs of folder names. Of two with one key, the later wins."""
    pairs = (name.split("=", 1) for name in folders if "=" in name[1:])
    return {urllib.parse.unquote(key): urllib.parse.unquote(text) for key, text in pairs}


def _enclosing(folder: Path) -> dict[str, str]:
    """Return the values of `folder` and of those above it, up to the first plain name."""
    for path in Path(os.path.abspath(folder)), folder.resolve():  # It may be a link to one.
        if names := list(itertools.takewhile(_PARTITION.fullmatch, reversed(path.parts))):
            return values_in(reversed(names))
    return {}
