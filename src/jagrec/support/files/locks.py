"""Locks between processes, also on file systems without flock, as some Lustre and NFS mounts."""

import contextlib
import gc
import os
import sys
import tempfile
from pathlib import Path

import filelock

from jagrec.support.files.publication import discard
from jagrec.support.files.switching import LOCKS_OPEN_FILES

_LEASE_SECONDS = 30.0


def lock_at(path: Path) -> filelock.BaseFileLock:
    """A lock in an existing folder. `acquire()` raises `Timeout` if a live process holds it.

    Without flock it is a lease that its holder renews, so one must wait to see that it has died.
    """
    if _has_flock(path.parent):
        return filelock.FileLock(path, timeout=0)
    return filelock.SoftFileLease(path, lease_duration=_LEASE_SECONDS, timeout=1.2 * _LEASE_SECONDS)


def discard_unless_locked(lock: Path) -> None:
    """Delete the folder that has this lock, unless another process holds that."""
    with contextlib.suppress(OSError), lock_at(lock) as held:
        if LOCKS_OPEN_FILES:  # There the folder stays as long as any process has the lock open.
            held.release()
            gc.collect()  # Garbage may still map its files.
        discard(lock.parent)


def job_folder() -> tempfile.TemporaryDirectory[str]:
    """A temporary folder for the ranks of this host to meet in. PyTorch's FileStore needs flock."""
    places = map(Path, (tempfile.gettempdir(), "/tmp", "/dev/shm"))
    usable = (place for place in places if os.access(place, os.W_OK) and _has_flock(place))
    place = next(usable, None)
    return tempfile.TemporaryDirectory(prefix="jagrec-", dir=place, ignore_cleanup_errors=True)


def _has_flock(folder: Path) -> bool:
    if sys.platform == "win32":  # Its own locks work everywhere.
        return True
    import fcntl

    with tempfile.TemporaryFile(prefix=".probe-", dir=folder) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
