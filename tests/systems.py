"""Marks for tests that need what only some systems have."""

import os
import signal
import sys

import pytest

# So that tests which name them can be collected, and then skipped, on Windows.
SIGKILL, SIGSTOP = (getattr(signal, name, 0) for name in ("SIGKILL", "SIGSTOP"))


def needs_linux(what):
    return pytest.mark.skipif(sys.platform != "linux", reason=f"it needs Linux's {what}")


def needs_unix(what):
    return pytest.mark.skipif(os.name != "posix", reason=f"it needs Unix's {what}")
