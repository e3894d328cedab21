"""Map memory and sparse files, with what each system offers for it."""

import contextlib
import ctypes
import mmap
import os
import struct
import sys
import tempfile
from io import FileIO

HUGE_PAGE = 2 << 20
LOCKS_MAPPED_FILES = sys.platform == "win32"  # They can be neither overwritten nor deleted.
_SET_FLAGS, _NO_COPY_ON_WRITE = 0x40086602, 0x00800000  # Linux's.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # Python names it from 3.13 on.
_SET_SPARSE = 0x900C4  # Windows's.


def map_memory(size: int, on_huge_pages: bool) -> mmap.mmap:
    """Map zeroed memory that is this process's own, also after a fork."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if on_huge_pages:
        _ask_for_huge_pages(mapping)
    return mapping


def reserve_addresses(size: int, wanted: int) -> mmap.mmap:
    """Map `wanted` zeroed bytes that take no memory until written, or else at least `size`."""
    if sys.platform != "win32":  # Windows counts all of a mapping against its page file.
        with contextlib.suppress(OSError):
            mapping = mmap.mmap(-1, wanted, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
            _ask_for_huge_pages(mapping)
            return mapping
    return map_memory(2 * size, on_huge_pages=True)


def _ask_for_huge_pages(mapping: mmap.mmap) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # The kernel may be built without them.
            mapping.madvise(mmap.MADV_HUGEPAGE)


def folder_on_disk() -> str:
    """A folder for large scratch files. It is not /tmp, which is often memory."""
    usual = "/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()
    return os.environ.get("TMPDIR") or usual


def map_sparse_file(file: FileIO, size: int) -> mmap.mmap:
    """Extend a file to this size without taking the space, and map it."""
    if sys.platform == "win32":
        import msvcrt

        handle, count = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.c_ulong()
        control = ctypes.windll.kernel32.DeviceIoControl
        control(handle, _SET_SPARSE, None, 0, None, 0, ctypes.byref(count), None)
        return mmap.mmap(file.fileno(), size)  # It grows the file. `truncate` would write zeros.
    if sys.platform == "linux":
        import fcntl

        # With copy-on-write, btrfs needs blocks that cannot be reserved. Others lack the flag.
        with contextlib.suppress(OSError):
            fcntl.ioctl(file, _SET_FLAGS, struct.pack("l", _NO_COPY_ON_WRITE))
    file.truncate(size)
    return mmap.mmap(file.fileno(), size)


def reserve(file: FileIO, start: int, size: int) -> None:
    """Take the disk space for a part of a sparse file that has not been written."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), start, size)
        return
    file.seek(start)
    while size:
        size -= file.write(bytes(min(size, HUGE_PAGE)))


def unmap_pages(mapping: mmap.mmap) -> None:
    """Take a file's pages out of the resident set. They stay in the page cache."""
    if hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)
