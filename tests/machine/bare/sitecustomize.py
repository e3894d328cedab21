"""On PYTHONPATH, it takes from every process what Linux has and macOS or Windows lacks."""

import errno
import mmap
import os
import platform
import socket
import sys
import warnings

LACKING = {
    os: "sched_getaffinity sched_setaffinity posix_fallocate mkfifo fork "
    "getxattr setxattr listxattr",
    mmap: "MADV_HUGEPAGE MADV_DONTNEED",
    socket: "SOCK_SEQPACKET",
}


def hide_system_files(event, arguments):
    if event in ("open", "os.scandir") and str(arguments[0]).startswith(("/proc", "/sys")):
        frame, passed = sys._getframe(1), {*sys.stdlib_module_names, __name__}
        while frame.f_globals["__name__"].partition(".")[0] in passed:
            frame = frame.f_back
        if frame.f_globals["__name__"].startswith("jagrec."):
            raise FileNotFoundError(errno.ENOENT, "hidden", arguments[0])


def stat(path, *, real=os.stat, **options):
    hide_system_files("open", [path])
    return real(path, **options)


if sys.platform == "linux":
    os.stat = stat
    for module, names in LACKING.items():
        for name in names.split():
            vars(module).pop(name, None)
    platform.libc_ver = lambda: ("", "")
    sys.addaudithook(hide_system_files)

    from jagrec.support.files import locks, switching

    locks.LOCKS_OPEN_FILES = switching.LOCKS_OPEN_FILES = True

warnings.filterwarnings("error", category=EncodingWarning, module="jagrec")
