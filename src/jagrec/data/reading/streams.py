"""A text file as runs of whole lines in UTF-8, whatever its compression and encoding."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jagrec.support.errors import InputError
from jagrec.support.text import decode

LONGEST_LINE = 1 << 20
CHUNK_BYTES = 1 << 21


class Chunk(NamedTuple):
    first_line: int
    text: bytes  # Every line ends in \n.


def _arrow_reader(codec: str) -> Callable[[Any], Any]:
    return lambda raw: io.BufferedReader(pa.CompressedInputStream(raw, codec))


def _only_file_in(raw: Any) -> Any:
    archive = zipfile.ZipFile(raw)
    names = [n for n in archive.namelist() if not n.endswith("/") and not n.startswith("__MACOSX")]
    if {"[Content_Types].xml", "content.xml"} & set(names):
        raise InputError(f"{raw.name} is a spreadsheet. Save it as CSV.")
    if len(names) != 1:
        raise InputError(f"{raw.name} is a zip archive of {len(names)} files. Unpack it.")
    if archive.getinfo(names[0]).flag_bits & 1:
        raise InputError(f"{raw.name} has a password. Unpack it.")
    return archive.open(names[0])


_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    **dict.fromkeys((b"BZh%d1AY" % level for level in range(1, 10)), bz2.open),
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _arrow_reader("zstd"),
    b"\x04\x22\x4d\x18": _arrow_reader("lz4"),
    b"PK\x03\x04": _only_file_in,
}
_NOT_TEXT = {
    b"PAR1": "Parquet, which has to be a plain file, and not a pipe or compressed again",
    b"\x93NUMPY": "a NumPy array, but not one of TorchRec's day_N_dense.npy and its siblings",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    b"ARROW1": "an Arrow file. Save it as Parquet",
}


def read_chunks(
    path: Path, origin: str, encoding: str | None, expects_latin: bool = False
) -> Iterator[Chunk]:
    """Yield the file's lines. It does not seek, so pipes work."""
    line, has_warned = 1, expects_latin
    try:
        with _opened(path) as stream:
            for text in _whole_lines(_in_utf8(stream, origin, encoding)):
                _check_lengths(text, origin, line)
                text = text.removeprefix(codecs.BOM_UTF8) if line == 1 else text
                # After a line end, no bytes can pass for a byte-order mark.
                if not text.isascii() and (decoded := decode(b"\n" + text)).encoding != "utf_8":
                    if not has_warned:
                        _warn_of_latin(origin, line)
                    text, has_warned = decoded.text[1:].encode(), True
                yield Chunk(line, text)
                line += int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
    except UnicodeError as error:
        raise InputError(
            f"{origin}, at or after line {line}: the text cannot be decoded ({error}). Pass "
            "--encoding with the right one."
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if cause := getattr(error, "strerror", None):
            raise InputError(f"{origin} cannot be read: {cause}.") from None
        raise InputError(
            f"{origin}, at or after line {line}: the compressed data is damaged or cut short "
            f"({error})."
        ) from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with path.open("rb") as raw:
        start = raw.peek(8)
        readers = [reader for magic, reader in _COMPRESSIONS.items() if start.startswith(magic)]
        with readers[0](raw) if readers else raw as stream:
            yield stream


def _in_utf8(stream: Any, origin: str, encoding: str | None) -> Iterator[bytes]:
    """Return the stream's bytes in pieces, converted if they are in `encoding` or UTF-16."""
    data = stream.read(CHUNK_BYTES)
    for magic, description in _NOT_TEXT.items():
        if data.startswith(magic) and not data[:512].replace(b"\0", b"\x80").isascii():
            raise InputError(f"{origin} is {description}.")
    if data[257:262] == b"ustar":
        raise InputError(f"{origin} is a tar archive. Unpack it.")
    is_named = encoding is not None
    if not is_named and decode(data[:2]).encoding == "utf_16":  # Its lines cannot be cut as bytes.
        encoding = "utf_16"
    pieces: Iterator[bytes] = itertools.chain([data], iter(lambda: stream.read(CHUNK_BYTES), b""))
    if encoding:
        pieces = map(str.encode, codecs.iterdecode(pieces, encoding))
    first = next(pieces, b"")
    if not is_named and sum(byte < 9 for byte in first[:4096]) > 1 + len(first[:4096]) / 64:
        raise InputError(
            f"{origin} is not CSV, JSON Lines or Parquet. If it is UTF-32, or UTF-16 with no "
            "byte-order mark, pass --encoding utf-32 or utf-16-le."
        )
    return itertools.chain([first], pieces)


def _whole_lines(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Cut at line ends. A line that is too long comes out in part, to be refused unread."""
    rest = b""
    for piece in pieces:
        text = rest + piece
        if b"\r" in text:  # A last \r waits to see whether \n follows.
            text = text[:-1].replace(b"\r\n", b"\n").replace(b"\r", b"\n") + text[-1:]
            text = text[:-1] if (rest + piece).endswith(b"\r\n") else text
        cut = text.rfind(b"\n") + 1
        cut = len(text) if len(text) - cut > LONGEST_LINE + 1 else cut
        rest = text[cut:]
        if cut:
            yield text[:cut]
    if rest:
        yield rest.removesuffix(b"\r") + b"\n"


def _check_lengths(text: bytes, origin: str, first_line: int) -> None:
    start = 0
    while start + LONGEST_LINE < len(text):
        end = text.rfind(b"\n", start, start + LONGEST_LINE + 1)
        if end < 0:
            line = first_line + text.count(b"\n", 0, start)
            raise InputError(
                f"{origin}, line {line}: the line is over {LONGEST_LINE:,} bytes long, which is "
                "the limit."
            )
        start = end + 1


def _warn_of_latin(origin: str, line: int) -> None:
    warnings.warn(
        f"{origin}, at or after line {line}: this is not UTF-8, so it is read as Latin-1 "
        "(Windows-1252). If that is wrong, pass --encoding.",
        stacklevel=1,
    )
