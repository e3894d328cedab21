"""From the names that users give to files, and from a file to its blocks."""

import contextlib
import glob
import hashlib
import itertools
import re
import shutil
import tempfile
import urllib.parse
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from jagrec.data.config import ReadOptions
from jagrec.data.reading import delimited, joins, layouts, records, streams, typed
from jagrec.data.reading.block import Block
from jagrec.data.reading.forms import Expected
from jagrec.data.values.cells import Cells
from jagrec.errors import InputError
from jagrec.files import DATA_MARKER, RUN_MARKER, is_stream

_DATA_NAME = re.compile(
    r"(?!readme|licen[cs]e)([^.]*|.*\.(csv|tsv|txt|dat|data|jsonl?|ndjson|parquet|pq|npy))"
    r"(\.(gz|bz2|xz|zst|lz4|zip))?"
)
_NPY_NAME = re.compile(r"(.*)_(labels|dense|sparse)(_contig_freq|\.npy_contig_freq)?\.npy")
_END_BYTES = 1 << 16


@dataclass(frozen=True)
class Source:
    origin: str  # What messages call it.
    paths: Sequence[Path]  # One, or the three .npy files of a day.
    partition: Mapping[str, str] = field(default_factory=dict)  # From folders such as day=3/.
    side_files: Sequence[Path] = ()
    may_be_empty: bool = False  # As some of the parts that Spark writes are.

    def stamps(self) -> list[Any]:
        """They differ once a file was changed, even if its date was then put back."""
        return [_stamp(path) for path in (*self.paths, *self.side_files)]

    def blocks(self, options: ReadOptions, expected: Expected, skip: int = 0) -> Iterator[Block]:
        """From block number `skip` on."""
        lookups = joins.read_lookups(self.side_files)
        for block in itertools.islice(self._blocks(options, expected, skip), skip, None):
            assert block is not None
            block = replace(block, decimal_mark=options.decimal or block.decimal_mark)
            for name, value in self.partition.items():
                if block.name_for(name) is None:
                    block = block.with_column(name, Cells.of([value])[np.zeros(len(block), int)])
            yield joins.joined(block, lookups)

    def _blocks(
        self, options: ReadOptions, expected: Expected, skip: int
    ) -> Iterator[Block | None]:
        path = self.paths[0]
        if len(self.paths) > 1:
            yield from typed.read_npy(self.paths)
        elif not is_stream(path) and _is_parquet(path):
            yield from typed.read_parquet(path, self.origin)
        else:
            chunks = streams.read_chunks(path, self.origin, options.encoding)
            first = next(chunks, streams.Chunk(1, b"\n"))
            if self.may_be_empty and not first.text.strip() and not next(chunks, None):
                return
            if re.match(rb'\s*\[\s*\{\s*"', first.text):
                raise InputError(
                    f"{self.origin} is one JSON array. Write an object a line, as jq -c '.[]' does."
                )
            if re.match(rb'(\s*(//|```).*\n)?\s*\{\s*["}]', first.text):
                yield from records.read_json(itertools.chain([first], chunks), self.origin, skip)
            else:
                yield from delimited.read(first, chunks, self.origin, options, expected)


def find_sources(names: Iterable[str | Path], warn: bool = True) -> list[Source]:
    """Files, folders and patterns. The files of one come in the order of their names."""
    sources = [source for name in names for source in _sources_named(name, warn)]
    days = {source.origin: source for source in sources if len(source.paths) > 1}
    sources = [s for s in sources if len(s.paths) == 1 or days[s.origin] is s]
    for path, count in Counter(source.paths[0].resolve() for source in sources).items():
        if count > 1 and warn:
            warnings.warn(f"{path} is named {count} times, and is read as often.", stacklevel=1)
    return sources


@contextlib.contextmanager
def rereadable(sources: Sequence[Source]) -> Iterator[list[Source]]:
    """With each pipe copied to a scratch file."""
    with contextlib.ExitStack() as stack:
        found = []
        for source in sources:
            if is_stream(source.paths[0]):
                copy = Path(
                    stack.enter_context(tempfile.TemporaryDirectory(prefix="jagrec-")), "pipe"
                )
                with source.paths[0].open("rb") as pipe, copy.open("wb") as file:
                    shutil.copyfileobj(pipe, file)
                source = replace(source, paths=[copy])
            found.append(source)
        yield found


def natural_order(name: object) -> list[Any]:
    """day_2 comes before day_10."""
    parts = re.split(r"([0-9]{1,30})", str(name))
    return [(int(part), part) if i % 2 else part for i, part in enumerate(parts)]


def _sources_named(name: str | Path, warn: bool) -> list[Source]:
    paths, fixed_parts = [Path(name)], len(Path(name).parts)
    if not paths[0].exists():
        fixed_parts = next((i for i, p in enumerate(paths[0].parts) if glob.has_magic(p)), 0)
        paths = sorted(map(Path, glob.glob(str(name), recursive=True)), key=natural_order)
        paths = [path for path in paths if "**" not in str(name) or not path.is_dir()]
    if not paths:
        cause = "no file matches" if glob.has_magic(str(name)) else "there is no such file"
        raise InputError(f"{name}: {cause}.")
    sources = [s for p in paths for s in (_sources_in(p, warn) if p.is_dir() else [_source(p)])]
    largest = max(sources, key=lambda source: source.paths[0].stat().st_size)
    return [
        replace(
            s, partition=_partition(s.paths[0].parts[fixed_parts:-1]), may_be_empty=s != largest
        )
        for s in sources
    ]


def _partition(folders: Sequence[str]) -> dict[str, str]:
    return dict(urllib.parse.unquote(name).split("=", 1) for name in folders if "=" in name)


def _sources_in(folder: Path, warn: bool) -> list[Source]:
    if (folder / DATA_MARKER).exists():
        raise InputError(f"{folder} is prepared data. Only 'train' takes that, and by itself.")
    if ratings := joins.ratings_in(folder):
        return [_source(ratings)]
    sources, others = [], []
    ours = [marker.parent for name in (DATA_MARKER, RUN_MARKER) for marker in folder.rglob(name)]
    for path in sorted(folder.rglob("*"), key=natural_order):
        parts = path.relative_to(folder).parts
        if path.is_dir() or any(part.startswith((".", "_")) for part in parts):
            continue
        if any(path.is_relative_to(other) for other in ours if other != folder):
            continue  # What jagrec wrote beside the data is no data.
        if not _DATA_NAME.fullmatch(path.name.lower()):
            others.append(path.name)
            continue
        sources.append(_source(path))
    if not sources:
        raise InputError(f"{folder} holds no data files, such as *.csv, *.jsonl or *.parquet.")
    if others and warn:
        shown = ", ".join(others[:5]) + ", ..." * (len(others) > 5)
        warnings.warn(f"{folder}: by their names, these are not data: {shown}.", stacklevel=1)
    return sources


def _source(path: Path) -> Source:
    if (day := _NPY_NAME.fullmatch(path.name)) is None:
        return Source(str(path), [path], side_files=joins.side_files_of(path))
    paths = [path.with_name(f"{day[1]}_{part}.npy") for part in layouts.NPY_COLUMNS]
    if not paths[2].exists():  # As TorchRec names ids that it has made contiguous.
        paths[2] = next(
            path.parent.glob(f"{glob.escape(day[1])}_sparse*_contig_freq.npy"), paths[2]
        )
    for needed in paths:
        if not needed.is_file():
            raise InputError(f"{path} needs {needed.name} beside it.")
    return Source(str(paths[1]), paths)


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(5) in (b"PAR1\x15", b"PAR1")


def _stamp(path: Path) -> list[Any]:
    status = path.stat()
    with path.open("rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(status.st_size - _END_BYTES, 0))
        ends = hashlib.blake2b(start + file.read(_END_BYTES), digest_size=8).hexdigest()
    return [str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, ends]
