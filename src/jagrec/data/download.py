"""Fetch a MovieLens set. The others have terms that must be accepted on their makers' pages."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import IO

from jagrec.data.reading.layouts import RATINGS_FILES
from jagrec.support import files
from jagrec.support.errors import InputError, suggest

MOVIELENS_URL = "https://files.grouplens.org/datasets/movielens"
MOVIELENS = ("ml-latest-small", "ml-100k", "ml-1m", "ml-10m", "ml-20m", "ml-25m", "ml-32m")
TERMS = """\
MovieLens is collected by GroupLens, at the University of Minnesota. Its terms, in short:
  - It is for research. Commercial use needs GroupLens's permission first.
  - Publications have to acknowledge it, and may not imply GroupLens's endorsement.
  - Whether it may be passed on differs from set to set.
The README in the download has the terms that bind you."""
_CRITEO = """\
jagrec does not fetch Criteo's logs, since Criteo hands them out under terms of its own. Get the \
Terabyte logs from https://ailab.criteo.com/download-criteo-1tb-click-logs-dataset/ or those of \
Kaggle's Display Advertising Challenge from https://ailab.criteo.com, and give day_0.gz or \
train.txt to 'jagrec train' as it is."""
_SILENT_SECONDS = 60
_MOST_UNPACKED_BYTES = 16 << 30


def check_downloadable(name: str, folder: Path) -> None:
    if name.lower().startswith("criteo"):
        raise InputError(_CRITEO)
    if name not in MOVIELENS:
        raise InputError(f"there is no data set '{name}'. {suggest(name, [*MOVIELENS, 'criteo'])}")
    files.finish_switch(folder)
    if folder.exists() and (not folder.is_dir() or files.contents(folder)):
        raise InputError(
            f"{folder} already exists, and is not an empty folder. Choose another --out."
        )


def download(name: str, folder: Path, base_url: str, report: Callable[[int], None]) -> list[str]:
    """Unpack the set into `folder`, which appears only once it is whole. Returns the names."""
    url = f"{base_url.rstrip('/')}/{name}.zip"
    if not url.startswith(("https://", "http://")):
        raise InputError(f"--url is {base_url}, and must start with https:// or http://.")
    with files.publishing(folder) as scratch:
        scratch.mkdir()
        with tempfile.TemporaryFile(dir=scratch) as archive:
            _fetch(url, archive, report)
            try:
                return _unpack(zipfile.ZipFile(archive), scratch, url)
            except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
                raise InputError(f"{url} is not a whole zip archive: {error}.") from None


@dataclass
class _Progress:
    """The part of tqdm's interface that pooch calls."""

    report: Callable[[], None]
    total: int = 0

    def update(self, count: int = 0) -> None:
        self.report()

    reset = close = update


def _fetch(url: str, file: IO[bytes], report: Callable[[int], None]) -> None:
    import pooch  # Not for --help.

    progress = _Progress(lambda: report(file.tell()))
    try:
        pooch.HTTPDownloader(progress, 1 << 20, timeout=_SILENT_SECONDS)(url, file, None)
    except OSError as error:
        raise InputError(
            f"{url} cannot be fetched: {error}. Try again, or unpack it yourself."
        ) from None


def _unpack(archive: zipfile.ZipFile, folder: Path, url: str) -> list[str]:
    """Extract the files by their base names, so that nothing can land outside `folder`."""
    members = {PureWindowsPath(m.filename).name: m for m in archive.infolist()}
    members = {n: m for n, m in members.items() if not m.is_dir() and n and not n.startswith(".")}
    if not any(name in members for name in RATINGS_FILES):
        raise InputError(
            f"{url} is not a MovieLens set: it has none of {', '.join(RATINGS_FILES)}."
        )
    if sum(member.file_size for member in members.values()) > _MOST_UNPACKED_BYTES:
        raise InputError(f"{url} is not a MovieLens set: it would unpack to over 16 GiB.")
    for name, member in members.items():
        with archive.open(member) as source, (folder / name).open("wb") as target:
            shutil.copyfileobj(source, target)
    return sorted(members)
