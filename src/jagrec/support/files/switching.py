"""Replace several files of a folder in one step, and touch none of its other files.

A file system replaces only one name at a time. So for a moment each name becomes a symbolic link
through `.switching/current`, which leads to the old files. One rename turns that to the new files,
and these then take the links' places. Any program sees all old files or all new ones, at any time.

All is laid out beforehand, so each step is a rename that uses up its source, and a switch that was
killed is finished by doing the steps that are left.

On Windows, which cannot replace a link to a folder, and on file systems without links, the files
are moved in one by one, the JSON documents last.
"""

import contextlib
import errno
import gc
import os
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

SWITCH = ".switching"
LOCKS_OPEN_FILES = os.name == "nt"  # Windows neither replaces nor deletes one, nor its folder.


def switch(source: Path, folder: Path, old: Collection[Path]) -> None:
    """Move the files of `source` into `folder`, in place of `old`, which are relative to it."""
    work, new = folder / SWITCH, files_in(source)
    work.mkdir()
    try:
        for name in set(old) - set(new):
            _with_parents(work / "stale" / name).touch()
        try:
            if LOCKS_OPEN_FILES:
                gc.collect()  # Garbage may still map the old files.
            else:
                _lay_out_links(work, old, new)
        except OSError as error:
            are_links_possible = (work / "current").is_symlink()
            if are_links_possible or error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
        flush_tree(work)
        source.rename(incoming(folder))
    except BaseException:
        if not incoming(folder).exists():
            shutil.rmtree(work, ignore_errors=True)
        raise
    finish_switch(folder)


def incoming(folder: Path) -> Path:
    """Where a switch that has begun holds the new files that are not yet in place."""
    return folder / SWITCH / "new"


def finish_switch(folder: Path) -> None:
    """Do what is left of a switch in `folder`, if there is one."""
    work = folder / SWITCH
    if not work.is_dir():
        return
    if incoming(folder).exists():
        flush(work)
        _move_all(work / "links", folder)
        if (work / "next").is_symlink():
            (work / "next").replace(work / "current")
            flush(work)
        _move_all(incoming(folder), folder)
        remove(folder, files_in(work / "stale"))
    shutil.rmtree(work)


def files_in(folder: Path) -> list[Path]:
    """The files and links at any depth, relative to `folder`."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder) for path in paths)


def remove(folder: Path, names: Iterable[Path]) -> None:
    """Delete these files, and the folders below `folder` that this leaves empty."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for parent in name.parents[:-1]:
                (folder / parent).rmdir()


def flush_tree(path: Path) -> None:
    for written in [*path.rglob("*"), path]:
        if not written.is_symlink():
            flush(written)


def flush(path: Path) -> None:
    if LOCKS_OPEN_FILES and path.is_dir():  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDWR if LOCKS_OPEN_FILES else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # As for a folder on an SMB share.
            raise
    finally:
        os.close(descriptor)


def _lay_out_links(work: Path, old: Collection[Path], new: Collection[Path]) -> None:
    for name in old:
        _with_parents(work / "old" / name).hardlink_to((work.parent / name).resolve())
    (work / "current").symlink_to("old", target_is_directory=True)
    (work / "next").symlink_to("new", target_is_directory=True)
    for name in {*old, *new}:
        up = [".."] * (len(name.parts) - 1)
        _with_parents(work / "links" / name).symlink_to(Path(*up, SWITCH, "current", name))


def _move_all(source: Path, folder: Path) -> None:
    names = files_in(source)
    for is_document in False, True:
        moved = [name for name in names if (name.suffix == ".json") == is_document]
        for name in moved:
            (source / name).replace(_with_parents(folder / name))
        for parent in {name.parent for name in moved}:
            flush(folder / parent)


def _with_parents(path: Path) -> Path:
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True)
    return path
