"""The files that rows are read from, and from a file to its blocks."""

import contextlib
import glob
import hashlib
import itertools
import re
import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jagrec.data.config import ReadOptions
from jagrec.data.reading import (
    delimited,
    joins,
    layouts,
    libsvm,
    markers,
    partitions,
    records,
    streams,
    typed,
)
from jagrec.data.reading.block import Block, key_of
from jagrec.data.reading.delta import DeltaFile
from jagrec.data.reading.forms import Expected
from jagrec.data.reading.listing import Listing, list_files
from jagrec.data.reading.listing import natural_order as natural_order
from jagrec.data.reading.partitions import Partition
from jagrec.data.values.tokens import matches
from jagrec.support.errors import InputError
from jagrec.support.files import is_stream

_NPY_NAME = re.compile(r"(.*)_(labels|dense|sparse)(_contig_freq|\.npy_contig_freq)?\.npy")
_END_BYTES, _TRIED_CELLS = 1 << 16, 1000


@dataclass(frozen=True)
class Source:
    origin: str  # What messages call it.
    paths: Sequence[Path]  # One, or the three .npy files of a day.
    partition: Partition = field(default_factory=Partition)
    side_files: Sequence[Path] = ()
    may_be_empty: bool = False  # As some of the parts that Spark writes are.
    in_table: DeltaFile | None = None

    def stamps(self) -> list[Any]:
        """They differ once a file was changed, even if its date was then put back."""
        version = [self.in_table.version] if self.in_table else []
        return [[*_stamp(path), *version] for path in (*self.paths, *self.side_files)]

    def blocks(self, options: ReadOptions, expected: Expected, skip: int = 0) -> Iterator[Block]:
        """From block number `skip` on."""
        lookups = joins.read_lookups(self.side_files)
        for block in itertools.islice(self._blocks(options, expected, skip), skip, None):
            assert block is not None
            block = replace(block, decimal_mark=options.decimal or block.decimal_mark)
            block = self.partition.added_to(block, expected)
            yield _with_recbole_lists(joins.joined(block, lookups), expected)

    def _blocks(
        self, options: ReadOptions, expected: Expected, skip: int
    ) -> Iterator[Block | None]:
        path = self.paths[0]
        if len(self.paths) > 1:
            yield from typed.read_npy(self.paths)
        elif self.in_table:
            yield from self.in_table.blocks(path, self.origin, expected)
        elif streams.is_parquet(path):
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
            is_delimited = options.delimiter or options.header or expected.without_header
            if re.match(rb'(\s*(//|```).*\n)?\s*\{\s*["}]', first.text):
                yield from records.read_json(itertools.chain([first], chunks), self.origin, skip)
            elif not is_delimited and libsvm.is_libsvm(first.text):
                yield from libsvm.read(itertools.chain([first], chunks), self.origin, expected)
            else:
                yield from delimited.read(first, chunks, self.origin, options, expected)


def find_sources(names: Iterable[str | Path], warn: bool = True) -> list[Source]:
    """Files, folders and patterns. The files of one come in the order of their names."""
    sources = _sources_in(list_files(list(names), warn))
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
                copy.touch(0o600)  # It holds raw ids.
                with source.paths[0].open("rb") as pipe, copy.open("wb") as file:
                    shutil.copyfileobj(pipe, file)
                source = replace(source, paths=[copy])
            found.append(source)
        yield found


def _sources_in(listings: Sequence[Listing]) -> list[Source]:
    """Only a name's largest file has to have rows, and of a job's parts the largest of all."""
    files = [(listing.base, file.path) for listing in listings for file in listing.files]
    found, sources = iter(partitions.partitions_of(files)), []
    sizes = {path: path.stat().st_size for _, path in files}
    largest_of_all = max(sizes, key=sizes.__getitem__, default=None)
    for listing in listings:
        largest = max((file.path for file in listing.files), key=sizes.__getitem__)
        for path, in_table in listing.files:
            may_be_empty = path != (largest_of_all if markers.is_part(path.name) else largest)
            source = replace(_source(path), partition=next(found), in_table=in_table)
            sources.append(replace(source, may_be_empty=may_be_empty))
    return sources


def _with_recbole_lists(block: Block, expected: Expected) -> Block:
    """Spaces part the items of a token_seq, unless it has more bars, or a model knows better."""
    separators = {}
    for key in block.layout.kinds:
        if key.endswith(":token_seq") and key not in map(key_of, expected.settled or ()):
            texts = block.cells(key)[:_TRIED_CELLS].to_arrow()
            has_bars = matches(texts, r"\S\|\S").sum() > matches(texts, " ").sum()
            separators[key] = "|" if has_bars else " "
    return replace(block, list_separators=separators) if separators else block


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


def _stamp(path: Path) -> list[Any]:
    status = path.stat()
    with path.open("rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(status.st_size - _END_BYTES, 0))
        ends = hashlib.blake2b(start + file.read(_END_BYTES), digest_size=8).hexdigest()
    return [str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, ends]
