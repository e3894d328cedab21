"""The folder in which `train` keeps prepared data. It holds raw ids, so it is private and bounded.

It has a *family* for each list of files, and in that an *entry* for each choice of settings.
"""

import contextlib
import hashlib
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jagrec.data.preparing.prepared import FORMAT
from jagrec.support import files
from jagrec.support.errors import InputError, PerformanceWarning, quoted
from jagrec.support.settings import bytes_in

_DEFAULT_SIZE = "20GB"
_VARIANTS_KEPT = 3  # Of the same files, under other settings.
_DIGEST = "[0-9a-f]" * 16


@dataclass(frozen=True)
class Entry:
    folder: Path
    size: int  # Bytes.
    last_use: float
    sources: list[str] | None  # None until it is finished.


@dataclass(frozen=True)
class CacheFolder:
    root: Path
    limit: int  # Bytes.

    @staticmethod
    def from_environment() -> "CacheFolder":
        home = os.environ.get("JAGREC_CACHE_DIR") or files.user_cache()
        root = Path(home, "prepared").absolute()
        size = os.environ.get("JAGREC_CACHE_SIZE") or _DEFAULT_SIZE
        try:
            return CacheFolder(root, bytes_in(size, least=0))
        except ValueError as wanted:
            raise InputError(f"JAGREC_CACHE_SIZE is {quoted(size)}. Give {wanted}.") from None

    def open(self) -> bool:
        """Create it, and make it private. Returns whether it can be used, and warns if not."""
        if not self.limit:
            self.clear()
            return False
        with contextlib.suppress(OSError):
            self.root.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.root.mkdir(0o700, exist_ok=True)
            if os.access(self.root, os.W_OK):
                self.root.chmod(0o700)
                return True
        warnings.warn(
            f"{self.root} cannot be written or is another user's, so the data is prepared at "
            "every start. Set JAGREC_CACHE_DIR to a folder of your own.",
            PerformanceWarning,
            stacklevel=1,
        )
        return False

    def make_private(self) -> None:
        for family in self.root.glob(_DIGEST):
            for path in family, *_tree(family):
                with contextlib.suppress(OSError):
                    if not path.is_symlink() and (mode := path.stat().st_mode) & 0o077:
                        path.chmod(mode & 0o700)

    def entries(self) -> list[Entry]:
        """Return the entries, the least recently used first."""
        found = []
        for marker in self.root.glob(f"{_DIGEST}/{_DIGEST}/{files.DATA_MARKER}"):
            with contextlib.suppress(OSError):  # Another process may be deleting it.
                found.append(_entry(marker.parent))
        return sorted(found, key=lambda entry: entry.last_use)

    def summary(self) -> dict[str, Any]:
        self.make_private()
        entries = self.entries()[::-1]
        return {
            "folder": str(self.root),
            "bytes": sum(entry.size for entry in entries),
            "limit_bytes": self.limit,
            "entries": [{"sources": entry.sources, "bytes": entry.size} for entry in entries],
        }

    def evict(self, in_use: Path) -> None:
        """Delete what is of no more use, and then the oldest entries until the rest fits."""
        entries = self.entries()
        family = [entry for entry in entries if entry.folder.parent == in_use.parent]
        variants = [entry for entry in family if entry.sources is not None][-_VARIANTS_KEPT:]
        useless = [entry for entry in family if entry not in variants]
        useless += [e for e in entries if e.sources and not any(map(os.path.exists, e.sources))]
        total = sum(entry.size for entry in entries)
        for entry in sorted(entries, key=lambda entry: entry not in useless):
            is_due = entry in useless or total > self.limit
            if is_due and entry.folder != in_use and _delete(entry.folder):
                total -= entry.size

    def clear(self) -> None:
        """Delete every entry that no process is preparing."""
        for entry in self.entries():
            _delete(entry.folder)
        for family in self.root.glob(_DIGEST):
            _tidy(family)


def digest(value: object) -> str:
    """Return the name of a family or an entry."""
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def _entry(folder: Path) -> Entry:
    size = sum(path.lstat().st_size for path in _tree(folder) if not path.is_dir())
    sources = None
    with contextlib.suppress(InputError, KeyError):
        sources = [path for path, *_ in FORMAT.load_metadata(folder)["sources"]]
    document = FORMAT.document(folder)
    return Entry(folder, size, (document if document.exists() else folder).stat().st_mtime, sources)


def _tree(folder: Path) -> list[Path]:
    """Return all paths below `folder`. Unlike `rglob`, it tolerates folders that vanish."""
    walk = os.walk(folder)
    return [Path(parent, name) for parent, folders, names in walk for name in (*folders, *names)]


def _delete(folder: Path) -> bool:
    """Delete an entry, unless it is being prepared. A run that has mapped it keeps its data."""
    files.discard_unless_locked(folder / ".lock")
    _tidy(folder.parent)
    return not folder.exists()


def _tidy(family: Path) -> None:
    with contextlib.suppress(OSError):
        files.sweep(family)
        family.rmdir()
