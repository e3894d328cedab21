"""The prepared data for some settings: from the user's folder, from the cache, or made now."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import warnings
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock

from jagrec.data.columns.survey import Report
from jagrec.data.config import DataConfig
from jagrec.data.preparing.prepare import prepare, stamps_of
from jagrec.data.preparing.prepared import FORMAT, Prepared, contradiction, is_prepared, serves
from jagrec.data.reading.sources import find_sources
from jagrec.errors import InputError, PerformanceWarning
from jagrec.files import is_stream
from jagrec.settings import flag

_VARIANTS_KEPT = 3  # Of the same files, under other settings.


def load_prepared(config: DataConfig, report: Report) -> tuple[Prepared, str]:
    """And a sentence that says where it is from."""
    if len(config.data) == 1 and is_prepared(Path(config.data[0])):
        return _open_as_given(Path(config.data[0]), config), ""
    find_sources([*config.data, *config.valid], warn=False)  # A typo leaves nothing in the cache.
    root = cache_folder()
    if any(is_stream(Path(name)) for name in config.data + config.valid) or not _is_writable(root):
        return prepare_for_one_use(config, report), ""
    family = root / _digest([config.data, config.valid])
    served = [folder for folder in _finished(family) if _serves(config, folder)]
    folder = served[0] if served else family / _digest(asdict(config))
    prepared, how = prepare(config, folder, report, overwrite=True)
    os.utime(FORMAT.document(folder))
    if how != "reused":
        _evict(root, family)
    return (
        prepared,
        f"{'Reusing the data' if how == 'reused' else 'The data is'} prepared in {folder}.",
    )


def prepare_for_one_use(config: DataConfig, report: Report) -> Prepared:
    with tempfile.TemporaryDirectory(prefix="jagrec-", ignore_cleanup_errors=True) as scratch:
        return prepare(config, Path(scratch), report, overwrite=True)[0]


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jagrec")
    return Path(os.environ.get("JAGREC_CACHE_DIR") or default, "prepared").absolute()


def _open_as_given(folder: Path, config: DataConfig) -> Prepared:
    prepared = Prepared.open(folder)
    if name := contradiction(config, prepared.facts):
        raise InputError(
            f"{folder} was prepared with {name} {prepared.facts['settings'][name]}, so "
            f"{flag(name)} cannot change that. Leave it out, or prepare the data again."
        )
    settings = prepared.settings
    with contextlib.suppress(InputError, OSError):  # It does not need its sources.
        sources = find_sources([*settings.data, *settings.valid], warn=False)
        is_a_pipe = any(is_stream(source.paths[0]) for source in sources)
        if not is_a_pipe and stamps_of(sources) != prepared.facts["sources"]:
            warnings.warn(
                f"{', '.join(settings.data)} has changed since {folder} was prepared from it. To "
                "use the new rows, run 'jagrec data prepare' again.",
                stacklevel=1,
            )
    return prepared


def _is_writable(root: Path) -> bool:
    with contextlib.suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    if not (is_writable := root.is_dir() and os.access(root, os.W_OK)):
        warnings.warn(
            f"{root} cannot be written, so the data is prepared at every start. Set "
            "JAGREC_CACHE_DIR to a folder that can.",
            PerformanceWarning,
            stacklevel=1,
        )
    return is_writable


def _finished(family: Path) -> list[Path]:
    return [document.parent for document in sorted(family.glob("*/data.json"))]


def _serves(config: DataConfig, folder: Path) -> bool:
    with contextlib.suppress(InputError, OSError, KeyError):
        return serves(config, FORMAT.load_facts(folder))
    return False


def _evict(root: Path, family: Path) -> None:
    """The variants that were given up or used longest ago, and data whose files are gone."""
    with contextlib.suppress(OSError):
        kept = sorted(_finished(family), key=_last_use)[-_VARIANTS_KEPT:]
        for folder in set(filter(is_prepared, family.iterdir())) - set(kept):
            _delete(folder)
    for document in root.glob("*/*/data.json"):
        with contextlib.suppress(InputError, OSError, KeyError):
            stamps = FORMAT.load_facts(document.parent)["sources"]
            if not any(os.path.exists(path) for path, *_ in stamps):
                _delete(document.parent)


def _last_use(folder: Path) -> float:
    return FORMAT.document(folder).stat().st_mtime


def _delete(folder: Path) -> None:
    """A run that has the files mapped keeps them. One that is preparing holds the lock."""
    with contextlib.suppress(OSError), FileLock(folder / ".lock", blocking=False):
        shutil.rmtree(folder)
        folder.parent.rmdir()


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()
