"""Sources of rows: each is a file or a data frame, and yields blocks."""

import contextlib
import hashlib
import itertools
import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from jagrec.data.config import ReadOptions
from jagrec.data.reading import joins, markers, readers
from jagrec.data.reading.block import Block, no_column
from jagrec.data.reading.data_file import DataFile, Expected
from jagrec.data.reading.listing import Listed, list_files
from jagrec.data.reading.partitions import Partition, partitions_of
from jagrec.data.reading.readers import npy
from jagrec.support.errors import InputError
from jagrec.support.files import is_stream

_END_BYTES, _MOST_HELD_BLOCKS = 1 << 16, 2
Item = TypeVar("Item")


@dataclass(frozen=True)
class Source:
    origin: str  # What messages call it.
    paths: Sequence[Path]  # One; the three .npy files of a day; or none, for a data frame.
    read: Callable[[DataFile], Iterator[Block | None]] = readers.read
    partition: Partition = field(default_factory=Partition)
    side_files: Sequence[Path] = ()
    may_be_empty: bool = False  # As some of the parts that Spark writes are.
    table_version: str | None = None  # Of the Delta table that it is in.

    def stamps(self) -> list[Any]:
        """Return values that differ once a file was changed, even if its date was put back."""
        version = [self.table_version] if self.table_version else []
        return [[*_stamp(path), *version] for path in (*self.paths, *self.side_files)]

    def blocks(
        self,
        options: ReadOptions,
        expected: Expected,
        needed: Sequence[str] = (),
        lookups: Sequence[joins.Lookup] = (),
        skip: int = 0,
    ) -> Iterator[Block]:
        """Yield the blocks from number `skip` on, with the columns of partitions and joins.

        Raises:
            InputError: If there are no rows, or a column of `needed` is absent.
        """
        lookups = [*joins.read_lookups(self.side_files), *lookups]

        def completed(block: Block | None) -> Block:
            assert block is not None
            block.decimal_mark = block.decimal_mark or options.decimal
            return joins.joined(self.partition.added_to(block, expected), lookups)

        file = DataFile(self.origin, self.paths, options, expected, skip)
        blocks = map(completed, itertools.islice(self.read(file), skip, None))
        return blocks if skip else self._checked(blocks, needed)

    def _checked(self, blocks: Iterator[Block], absent: Sequence[str]) -> Iterator[Block]:
        """Yield the blocks, and raise if there are no rows or a column is absent.

        In JSON, only the end of the file shows that. So a few blocks are held back, and a small
        file fails before it gives output.
        """
        seen, has_rows, held = {}, False, []
        for block in blocks:
            absent = [name for name in absent if block.name_for(name) is None]
            seen.update(dict.fromkeys(block.columns if absent else ()))
            if absent and not block.may_omit_columns:
                raise no_column(self.origin, absent[0], seen)
            has_rows = has_rows or len(block) > 0 or len(block.faults) > 0
            held.append(block)
            if not absent or len(held) > _MOST_HELD_BLOCKS:
                yield from held
                held.clear()
        if not has_rows and not self.may_be_empty:
            what = f"{self.origin}, line 1: the file" if self.paths else self.origin
            raise InputError(f"{what} is empty, or has no rows.")
        if absent and has_rows:
            raise no_column(self.origin, absent[0], seen)


def find_sources(names: Iterable[str | Path], warn: bool = True) -> list[Source]:
    """Return the sources in files, folders and patterns. Those of one are in order of name."""
    listings = list_files(list(names), warn)
    files = [(listing.base, file.path) for listing in listings for file in listing.files]
    partitions, sources = iter(partitions_of(files)), []
    # Only a name's largest file has to have rows, and of a job's parts the largest of all.
    sizes = {path: path.stat().st_size for _, path in files}
    largest_of_all = max(sizes, key=sizes.__getitem__, default=None)
    for listing in listings:
        largest = max((file.path for file in listing.files), key=sizes.__getitem__)
        for file in listing.files:
            needs_rows = largest_of_all if markers.is_part(file.path.name) else largest
            sources.append(_source(file, next(partitions), may_be_empty=file.path != needs_rows))
    days = {source.origin: source for source in sources if len(source.paths) > 1}
    sources = [s for s in sources if len(s.paths) == 1 or days[s.origin] is s]
    for path, count in Counter(source.paths[0].resolve() for source in sources).items():
        if count > 1 and warn:
            warnings.warn(f"{path} is named {count} times, and is read as often.", stacklevel=1)
    return sources


@contextlib.contextmanager
def rereadable(sources: Sequence[Source]) -> Iterator[list[Source]]:
    """Yield the sources, with each pipe copied to a private scratch file."""
    with contextlib.ExitStack() as stack:
        found = []
        for source in sources:
            if any(map(is_stream, source.paths)):
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="jagrec-"))
                with source.paths[0].open("rb") as pipe, Path(folder, "pipe").open("wb") as file:
                    shutil.copyfileobj(pipe, file)
                source = replace(source, paths=[Path(folder, "pipe")])
            found.append(source)
        yield found


def prefetched(items: Iterator[Item]) -> Iterator[Item]:
    """Make the next item on a second thread. Kernels and files release the GIL."""
    with ThreadPoolExecutor(1, "jagrec-data") as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


def _source(file: Listed, partition: Partition, may_be_empty: bool) -> Source:
    path, in_table = file
    if day := npy.files_of_the_day(path):
        return Source(str(day[1]), day, partition=partition, may_be_empty=may_be_empty)
    read, version = (in_table.read, in_table.version) if in_table else (readers.read, None)
    side_files = joins.side_files_of(path)
    return Source(str(path), [path], read, partition, side_files, may_be_empty, version)


def _stamp(path: Path) -> list[Any]:
    status = path.stat()
    with path.open("rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(status.st_size - _END_BYTES, 0))
        ends = hashlib.blake2b(start + file.read(_END_BYTES), digest_size=8).hexdigest()
    return [str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, ends]
