"""A file that the user names for a command's result, and what may be replaced for it.

jagrec knows its own output by a stamp: the kind of result, its size and its CRC-32. The stamp is an
extended attribute, so the content is untouched; or, without those, in a hidden file beside it.
"""

import contextlib
import gzip
import io
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jagrec.support.errors import InputError
from jagrec.support.files.bundles import file_checksum, is_part_of_a_result
from jagrec.support.files.publication import is_stream, publishing, write_text

_ATTRIBUTE = "user.jagrec"


@dataclass(frozen=True)
class OutputFile:
    """A file that replaces an unedited result of its `kind`, or with `overwrite` any other file.

    It never replaces one of `inputs`, or a part of a run, a model or prepared data.
    """

    path: Path
    kind: str  # As messages call it: "a plan", "a plot".
    overwrite: bool = False
    inputs: Sequence[Path | None] = ()

    def check(self) -> None:
        """Raise an `InputError` if the path is taken by something that must stay."""
        path = self.path
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give the name of a file.")
        if is_stream(path) or not path.exists():
            return
        if any(source and source.exists() and path.samefile(source) for source in self.inputs):
            raise InputError(f"{path} is an input. Write to another file.")
        if is_part_of_a_result(path.resolve()):
            raise InputError(f"{path} is part of a run or a model. Write to another file.")
        if self.overwrite or not path.stat().st_size:
            return
        stamps = _stamps_of(path.resolve())
        if not stamps or self._stamp(path) not in stamps:
            raise InputError(
                f"{path} already exists, and is not {self.kind} that jagrec wrote, or was edited "
                "since. Choose another name, or pass --overwrite."
            )

    @contextlib.contextmanager
    def publishing(self) -> Iterator[Path]:
        """Yield the path to write to, which has the same ending."""
        self.check()
        before = _identity(self.path)
        with publishing(self.path) as scratch:
            yield scratch
            if not is_stream(self.path):
                if _identity(self.path) != before:
                    self.check()
                _put_stamp(scratch, self.path.resolve(), self._stamp(scratch))

    def _stamp(self, file: Path) -> str:
        return f"{self.kind}, {file.stat().st_size} bytes, crc32 {file_checksum(file):08x}"


@contextlib.contextmanager
def gzipped_by_name(path: Path) -> Iterator[Any]:
    """A binary file to append to, compressed if its name ends in .gz."""
    with path.open("ab") as file:
        if path.suffix.lower() != ".gz":
            yield file
            return
        with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as zipped:
            yield zipped


def write_utf8_to_pipes() -> None:
    """Make redirected output what a file would hold. Windows would use a code page, and CRLF."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors=stream.errors, newline="\n")


def _identity(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


def _stamps_of(file: Path) -> list[str]:
    if hasattr(os, "getxattr"):
        with contextlib.suppress(OSError):
            return [os.getxattr(file, _ATTRIBUTE).decode(errors="replace")]
    with contextlib.suppress(OSError):
        return _stamp_file(file).read_text("utf-8", errors="replace").splitlines()
    return []


def _put_stamp(scratch: Path, target: Path, stamp: str) -> None:
    if hasattr(os, "setxattr"):
        with contextlib.suppress(OSError):
            os.setxattr(scratch, _ATTRIBUTE, stamp.encode())
            return
    # The old file is there until the rename, so the stamps before this one stay valid.
    write_text(_stamp_file(target), "\n".join([*_stamps_of(target)[-3:], stamp]))


def _stamp_file(file: Path) -> Path:
    return file.with_name(f".{file.name}.jagrec")
