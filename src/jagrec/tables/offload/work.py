"""Changes to offloaded rows happen one at a time, and whole."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from jagrec.kernels.initial import fill_rows
from jagrec.kernels.interface import Fill, Move
from jagrec.kernels.moves import move_rows
from jagrec.tables.offload.scratch import ScratchFile

LOCK = threading.RLock()  # A pipeline prefetches on another thread.


class Work:
    """The copies that directories have promised. All shards share a launch for each kind."""

    def __init__(self) -> None:
        self.write_backs: list[Move] = []
        self.loads: list[Move] = []
        self.fills: list[Fill] = []


@contextlib.contextmanager
def working() -> Iterator[Work]:
    """The work is done on leaving, even on an error: other shards' directories count on it."""
    work = Work()
    with LOCK, _ctrl_c_held_back():
        try:
            yield work
        finally:
            move_rows(work.write_backs)
            move_rows(work.loads)
            fill_rows(work.fills)
        ScratchFile.limit_mapped_memory()


@contextlib.contextmanager
def _ctrl_c_held_back() -> Iterator[None]:
    """In a notebook, training goes on after it."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
