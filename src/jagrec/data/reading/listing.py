"""From the names that users give, of files, folders and patterns, to the files that hold rows."""

import contextlib
import fnmatch
import functools
import glob
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jagrec.data.reading import joins, markers, partitions
from jagrec.data.reading.readers import SUFFIXES, delta, parquet
from jagrec.support.errors import InputError
from jagrec.support.files import DATA_MARKER, RUN_MARKER

_DATA_NAME = re.compile(
    rf"(?!readme|licen[cs]e)([^.]*|.*\.({'|'.join(SUFFIXES)}|c\d{{3}}))(\.(gz|bz2|xz|zst|lz4|zip))?"
)
_ICEBERG_METADATA = re.compile(r"(v\d+|\d+-[\da-f-]{36})(\.gz)?\.metadata\.json(\.gz)?")


class Listed(NamedTuple):
    path: Path
    in_table: delta.DeltaFile | None = None


class Listing(NamedTuple):
    """The files of one name."""

    base: Path  # The folder that was named, or that holds the file or the pattern's first wildcard.
    files: list[Listed]
    is_a_file: bool = False


def list_files(names: Sequence[str | Path], warn: bool) -> list[Listing]:
    """List the files of each name. A pattern gives the same if a shell has expanded it."""
    lister, listings, skipped = _Lister(warn), [], []
    parents = [os.path.dirname(os.path.abspath(name)) for name in names]
    common = os.path.commonpath(parents) if names else ""
    for name in names:
        try:
            if Path(name).exists():
                listings.append(lister.named(Path(name), common))
            else:
                listings.append(lister.matching(str(name)))
        except _NoRowsError as error:
            skipped.append(error)
    if skipped and not listings:
        raise skipped[0]
    return _without_overlap(listings)


def natural_order(name: object) -> list[Any]:
    """Return a sort key by which day_2 comes before day_10."""
    parts = re.split(r"([0-9]{1,30})", str(name))
    return [(int(part), part) if i % 2 else part for i, part in enumerate(parts)]


class _NoRowsError(InputError):
    """A name is something that writers leave beside their data. Among others, it is skipped."""


class _Lister:
    """Reads each table's log, and each folder's markers, once."""

    def __init__(self, warn: bool) -> None:
        self._warn = warn
        self._uncommitted = functools.cache(markers.uncommitted_in)
        self._streamed = functools.cache(markers.streamed_into)
        self._format = functools.cache(_table_format)
        self._current = functools.cache(_current_files)

    def named(self, path: Path, common: str) -> Listing:
        """List a file or folder. `common` holds all names, so what is above it is not judged."""
        for part in Path(os.path.abspath(path)).relative_to(common).parts:
            if markers.is_marker(part):
                raise _NoRowsError(
                    f"{path} is no data: {part} is a marker, or holds output that is not "
                    "finished. Name the folder that it is in."
                )
        if path.is_dir():
            return Listing(path, self._in_folder(path))
        return Listing(path.parent, [self._file(path)], is_a_file=True)

    def matching(self, pattern: str) -> Listing:
        parts = Path(pattern).parts
        fixed = next((i for i, part in enumerate(parts) if glob.has_magic(part)), None)
        if fixed is None:
            raise InputError(f"{pattern}: there is no such file.")
        # A part such as _*.csv asks for what * skips.
        explicit = [part for part in parts[fixed:] if markers.is_hidden(part)]
        files: list[Listed] = []
        hidden, cause = [], "no file matches."
        for path in sorted(map(Path, glob.glob(pattern, recursive=True)), key=natural_order):
            unasked = [
                part
                for part in filter(markers.is_hidden, path.parts[fixed:])
                if not any(fnmatch.fnmatchcase(part, asked) for asked in explicit)
            ]
            try:
                if unasked:
                    hidden += [] if any(map(markers.is_marker, unasked)) else unasked[:1]
                elif not path.is_dir():
                    files.append(self._file(path))
                elif "**" not in pattern:
                    files += self._in_folder(path)
            except _NoRowsError as error:
                cause = str(error)
        self._warn_of(pattern, hidden)
        if not files:
            raise InputError(f"{pattern}: {cause}")
        return Listing(Path(*parts[:fixed]), files)

    def _file(self, path: Path) -> Listed:
        places = [path.parent.resolve() / path.name, path.resolve()]  # It may be a link.
        if self._is_uncommitted(places[0]):
            raise _NoRowsError(f"{path} was replaced, or the job that wrote it has not finished.")
        for place in places:
            if (root := self._table_around(place.parent)) and parquet.is_parquet(path):
                if place not in self._current(root):
                    raise _NoRowsError(
                        f"{path} is not in the current version of the Delta table {root}. Name "
                        "the table's folder."
                    )
                return Listed(path, self._current(root)[place])
        return Listed(path)

    def _is_uncommitted(self, path: Path) -> bool:
        if not markers.is_part(path.name):
            return False
        sinks = [names for names in map(self._streamed, path.parents) if names is not None]
        return path.name not in sinks[0] if sinks else path.name in self._uncommitted(path.parent)

    def _in_folder(self, folder: Path) -> list[Listed]:
        if (folder / DATA_MARKER).exists():
            raise InputError(f"{folder} is prepared data. Only 'train' takes that, and by itself.")
        if ratings := joins.ratings_in(folder):
            return [Listed(ratings)]
        others: list[str] = []
        if files := list(self._walk(folder, others, ())):
            self._warn_of(folder, others)
            return files
        if root := self._table_around(folder.resolve()):
            raise _NoRowsError(f"{folder} has no rows in the current Delta table {root}.")
        kind = _NoRowsError if partitions.values_in([folder.name]) and not others else InputError
        raise kind(f"{folder} holds no data files, such as *.csv, *.jsonl or *.parquet.")

    def _walk(self, folder: Path, others: list[str], above: Sequence[Path]) -> Iterator[Listed]:
        """Yield a folder's data files. `above` has the folders that led here, resolved.

        It adds to `others` the names that are skipped, and that a user may take for data.
        """
        place = folder.resolve()
        if folder.is_symlink() and any(
            place.is_relative_to(other) or other.is_relative_to(place) for other in above
        ):
            return  # The link leads to what is read anyway, or in a circle.
        root = self._table_around(place)
        if root and (place == root or self._format(root) == "Delta"):
            current = self._current(root).values()
            files = [file for file in current if place == root or file.path.is_relative_to(place)]
            if files or place == root:
                yield from (_listed_in(folder, place, file) for file in files)
                return
        for path in _entries(folder):
            if path.name.startswith(".") or markers.is_marker(path.name):
                continue
            if markers.is_hidden(path.name):
                others.append(path.name)
            elif path.is_dir():
                # What jagrec wrote beside the data is no data.
                if not any((path / name).exists() for name in (DATA_MARKER, RUN_MARKER)):
                    yield from self._walk(path, others, [*above, place])
            elif not _DATA_NAME.fullmatch(path.name.lower()):
                others.append(path.name)
            else:
                with contextlib.suppress(_NoRowsError):
                    yield self._file(path)

    def _table_around(self, folder: Path) -> Path | None:
        return next(filter(self._format, [folder, *folder.parents]), None)

    def _warn_of(self, origin: str | Path, names: Sequence[str]) -> None:
        if names and self._warn:
            names = list(dict.fromkeys(names))
            shown = ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
            warnings.warn(f"{origin}: by their names, these are not data: {shown}.", stacklevel=1)


def _without_overlap(listings: Sequence[Listing]) -> list[Listing]:
    """Drop the files that folders and patterns repeat, as a shell's out/** does."""
    resolved, kept = functools.cache(Path.resolve), []
    was_named: dict[Path, bool] = {}
    for listing in listings:
        files = []
        for file in listing.files:
            place = resolved(file.path.parent) / file.path.name
            if place not in was_named or (was_named[place] and listing.is_a_file):
                was_named[place] = listing.is_a_file
                files.append(file)
        if files:
            kept.append(listing._replace(files=files))
    return kept


def _entries(folder: Path) -> list[Path]:
    """Return a folder's entries, in the order that their whole paths have."""
    try:
        paths = list(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None
    return sorted(paths, key=lambda path: natural_order(f"{path}/" if path.is_dir() else path))


def _table_format(folder: Path) -> str | None:
    """Return the kind of table whose root `folder` is."""
    if os.path.isdir(folder / delta.LOG):
        return "Delta"
    if os.path.isdir(folder / ".hoodie"):
        return "Hudi"
    names = glob.iglob("*.metadata.json*", root_dir=folder / "metadata")
    return "Iceberg" if any(map(_ICEBERG_METADATA.fullmatch, names)) else None


def _current_files(root: Path) -> dict[Path, delta.DeltaFile]:
    """Return a table's files by partition, then as written, so the newest rows are last."""
    if (kind := _table_format(root)) != "Delta":
        raise InputError(
            f"{root} is an Apache {kind} table, whose files also hold rows that it has removed, "
            "and jagrec cannot tell which. Export its rows as Parquet."
        )

    def order(file: delta.DeltaFile) -> tuple[Any, ...]:
        values = [natural_order(value) for value in file.partition.values()]
        return values, file.written, natural_order(file.path)

    return {file.path: file for file in sorted(delta.current_files(root), key=order)}


def _listed_in(folder: Path, place: Path, file: delta.DeltaFile) -> Listed:
    """List a Delta table's file by its path under `folder`, which resolves to `place`."""
    path = folder / file.path.relative_to(place) if file.path.is_relative_to(place) else file.path
    if not path.is_file():
        raise InputError(f"{path} is part of a Delta table, and is missing.")
    return Listed(path, file)
