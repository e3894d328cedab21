"""Read a text file in blocks of whole lines, whatever its compression and line ends."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jagrec.errors import InputError

_BLOCK_CHARACTERS = 1 << 23
LONGEST_LINE = 1 << 16
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"PAR1": "a Parquet file",
    b"BZh": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\x93NUMPY": "a NumPy array",
}


class TextBlock(NamedTuple):
    path: Path
    first_line: int  # from 1
    text: str  # whole lines that end in \n, except perhaps the file's last

    def lines(self) -> Iterator[tuple[int, str]]:
        """Those that are not empty, with their numbers."""
        numbered = enumerate(self.text.split("\n"), self.first_line)
        return ((number, line) for number, line in numbered if line)

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {cause}")


def check_readable(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path}: there is no such file.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name the files in it, as in {path / '*'}.")


def read_blocks(path: Path) -> Iterator[TextBlock]:
    check_readable(path)
    line = 1
    try:
        with _open_text(path) as file:
            while text := file.read(_BLOCK_CHARACTERS):
                rest = file.readline(LONGEST_LINE)
                block = TextBlock(path, line, _empty_blank_lines(text + rest))
                line += block.text.count("\n")
                if len(rest) == LONGEST_LINE:
                    raise block.error(line, f"the line is over {LONGEST_LINE:,} characters long.")
                yield block
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(
            f"{path}, at or after line {line}: the gzip data is damaged or cut short ({error})."
        ) from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None


def _empty_blank_lines(text: str) -> str:
    return re.sub("(?m)^ +$", "", text) if " " in text else text


@contextlib.contextmanager
def _open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    # By content and not by name, and with no seeking, so that pipes work.
    with path.open("rb") as raw:
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        start = stream.peek(512)
        for magic, description in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise InputError(f"{path} is {description}. Give a text file, plain or gzip.")
        if start[257:262] == b"ustar":
            raise InputError(f"{path} is a tar archive. Unpack it, and name the files in it.")
        is_utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # An undecodable byte becomes a character that no cell allows, so its line gets named.
        with io.TextIOWrapper(stream, "utf-16" if is_utf16 else "utf-8-sig", "replace") as file:
            yield file
