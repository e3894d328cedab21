"""The one way to publish a file or a folder: write it under a scratch name, and then put it there.

Whenever the process is killed or the disk fills, the old result or the new one is whole under its
own name. In a folder, only the files of the earlier result are replaced.
"""

import contextlib
import glob
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from jagrec.support.errors import InputError
from jagrec.support.files.switching import (
    SWITCH,
    files_in,
    finish_switch,
    flush,
    flush_tree,
    switch,
)

# Given a folder, lists the files in it that belong to the result that is being replaced.
Earlier = Callable[[Path], Iterable[Path]]

_UNFINISHED = ".unfinished-"
_LONGEST_NAME = 50  # In characters of up to 4 bytes. A scratch name must fit into 255.
_ABANDONED_SECONDS = 60


class WriteError(InputError):
    """The system refused a write. The `OSError` is its `__cause__`."""


@contextlib.contextmanager
def publishing(path: Path, earlier: Earlier = lambda _: ()) -> Iterator[Path]:
    """Yield a scratch path at which to make a file or a folder, and then `publish` that.

    A pipe or a device is yielded itself.
    """
    if is_stream(path):
        yield path
        return
    target = Path(os.path.realpath(path))
    with writing_errors(path):
        # Within an existing folder, since that may be a mount, or all that may be written.
        scratch = _scratch_in(target if target.is_dir() else target.parent, path.name)
        if not target.parent.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
        finish_switch(target)
        _delete_abandoned(target, path.name)
        try:
            if target.is_file():  # What was private stays so, also while it is written.
                scratch.touch(target.stat().st_mode & 0o777 | 0o600)
            yield scratch
            publish(scratch, target, earlier)
        finally:
            with contextlib.suppress(OSError):
                _delete(scratch)


def publish(source: Path, target: Path, earlier: Earlier) -> None:
    """Move a finished file or folder to `target`, on the same file system.

    Raises:
        InputError: If that would replace a file in the folder `target` that is not `earlier`'s.
    """
    if source.is_dir() and target.is_dir():
        finish_switch(target)
        old = {path.relative_to(target) for path in earlier(target) if path.is_file()}
        for name in files_in(source):
            _check_way_is_free(target, name, old)
            if name in old:
                shutil.copymode(target / name, source / name)
        flush_tree(source)
        switch(source, target, old)
        return
    flush_tree(source)
    if target.is_file():
        shutil.copymode(target, source)
    source.replace(target)
    flush(target.parent)


def write_text(path: Path, text: str) -> None:
    """Publish a file whose name is jagrec's own, such as a part of a run."""
    with publishing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def writing_errors(path: Path) -> Iterator[None]:
    """Report a failed write by the name that the user knows, and not by a scratch name."""
    try:
        yield
    except (OSError, WriteError) as failure:
        error = failure.__cause__ if isinstance(failure, WriteError) else failure
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
        raise WriteError(f"{path} cannot be written: {cause}.") from error


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe or a device, which must be appended to and not replaced."""
    names_a_descriptor = path.absolute().parent in (Path("/dev"), Path("/dev/fd"))
    return names_a_descriptor or (path.exists() and not path.is_file() and not path.is_dir())


def contents(folder: Path) -> list[Path]:
    """What a folder holds, apart from scratch files. Empty if it is no folder."""
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for path in paths if path.name != SWITCH and not path.name.startswith(_UNFINISHED)]


def discard(path: Path) -> None:
    """Delete a file or folder without ever leaving a part of it under its name."""
    if path.exists():
        _delete(path.rename(_scratch_in(path.parent, path.name)))


def sweep(folder: Path) -> None:
    """Delete what killed processes left unfinished in a folder that the caller has to itself."""
    for leftover in folder.glob(f"{_UNFINISHED}*"):
        _delete(leftover)


def _check_way_is_free(folder: Path, name: Path, old: set[Path]) -> None:
    for part in name, *name.parents[:-1]:
        path = folder / part
        is_usable = part in old if part == name else path.is_dir() and not path.is_symlink()
        if os.path.lexists(path) and not is_usable:
            raise InputError(f"{path} is in the way, and jagrec did not write it. Move it away.")


def _delete_abandoned(target: Path, name: str) -> None:
    """Delete what killed writers left. Recent files stay, since other ranks may be writing."""
    pattern = f"{_UNFINISHED}{'?' * 8}-{glob.escape(name[-_LONGEST_NAME:])}"
    for leftover in [*target.parent.glob(pattern), *target.glob(pattern)]:
        with contextlib.suppress(OSError):
            if leftover.is_dir() or time.time() - leftover.stat().st_mtime > _ABANDONED_SECONDS:
                _delete(leftover.rename(_scratch_in(leftover.parent, name)))


def _scratch_in(folder: Path, name: str) -> Path:
    return folder / f"{_UNFINISHED}{secrets.token_hex(4)}-{name[-_LONGEST_NAME:]}"


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
