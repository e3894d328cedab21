"""A temporary folder whose files may still be mapped when it is deleted."""

import atexit
import contextlib
import gc
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yield a private folder. What Windows or NFS keeps as long as it is mapped goes at exit."""
    folder = Path(tempfile.mkdtemp(prefix="jagrec-"))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if folder.exists():
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            atexit.register(gc.collect)  # It runs first.


def user_cache() -> Path:
    """Return jagrec's folder among the user's caches."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jagrec")
