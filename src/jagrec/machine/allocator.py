"""Make malloc keep freed memory, on huge pages.

By default glibc maps each large tensor afresh, and every step then faults its pages in again.
"""

import ctypes
import mmap
import os
import platform
import re
from pathlib import Path

from jagrec.machine.proc import read_text
from jagrec.machine.system import available_bytes

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_HUGE_PAGE = 2 << 20
_HEAP_BYTES = 2 << 30  # Address space only: a page costs nothing until it is used.
_SYMBOLS = {"mallctl": "jemalloc", "tc_malloc": "tcmalloc", "mi_malloc": "mimalloc"}
_GLIBC_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_")


def allocator_name() -> str:
    if platform.libc_ver()[0] != "glibc":
        return "the system's"
    process = ctypes.CDLL(None)
    return next((name for symbol, name in _SYMBOLS.items() if hasattr(process, symbol)), "glibc")


def own_glibc_setting() -> str | None:
    """The name of a variable with which the user has set up glibc's malloc, if there is one."""
    if "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", ""):
        return "GLIBC_TUNABLES"
    return next((name for name in _GLIBC_SETTINGS if name in os.environ), None)


def keep_freed_memory() -> bool:
    """Tell glibc to keep freed memory. Returns whether it will."""
    if allocator_name() != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1))


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def huge_page_mode() -> str:
    """Linux's setting for transparent huge pages: "always", "madvise" or "never"."""
    chosen = re.search(r"\[(\w+)]", read_text(Path("/sys/kernel/mm/transparent_hugepage/enabled")))
    return chosen[1] if chosen else "never"


def put_heap_on_huge_pages() -> bool:
    """Grow a heap that is never trimmed, and mark the new part, which later tensors come from."""
    import resource

    is_limited = any(
        resource.getrlimit(kind)[0] != resource.RLIM_INFINITY
        for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    )
    if is_limited or read_text(Path("/proc/sys/vm/overcommit_memory")) == "2":
        return False  # Address space is what counts there.
    libc, size = ctypes.CDLL(None), int(min(_HEAP_BYTES, available_bytes() / 4))
    libc.malloc.restype = ctypes.c_void_p
    block = libc.malloc(ctypes.c_size_t(size))
    if not block:
        return False
    start, length = block + -block % _HUGE_PAGE, max(size // _HUGE_PAGE - 1, 0) * _HUGE_PAGE
    failed = libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    libc.free(ctypes.c_void_p(block))
    return not failed
