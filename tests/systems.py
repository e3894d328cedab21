"""Marks for tests that need what only some systems have."""

import os
import signal
import sys

import pytest

SIGKILL, SIGSTOP = (getattr(signal, name, None) for name in ("SIGKILL", "SIGSTOP"))


def needs_linux(what):
    return pytest.mark.skipif(sys.platform != "linux", reason=f"it needs Linux's {what}")


def needs_unix(what):
    return pytest.mark.skipif(os.name != "posix", reason=f"it needs Unix's {what}")
