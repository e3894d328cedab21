"""Copy offloaded rows under a lock, so that no error or Ctrl-C leaves a change half done."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jagrec.kernels.initial import fill_rows
from jagrec.kernels.interface import Fill, Move
from jagrec.kernels.moves import move_rows
from jagrec.tables.offload.scratch import ScratchFile

LOCK = threading.RLock()  # A pipeline prefetches on another thread.


@dataclass
class PendingCopies:
    """Copies that the directories have already recorded. Each kind takes one launch in all."""

    write_backs: list[Move] = field(default_factory=list)
    loads: list[Move] = field(default_factory=list)
    fills: list[Fill] = field(default_factory=list)


@contextlib.contextmanager
def copying() -> Iterator[PendingCopies]:
    """Collect copies, and make them on leaving, even on an error."""
    copies = PendingCopies()
    with LOCK, _ctrl_c_held_back():
        try:
            yield copies
        finally:
            move_rows(copies.write_backs)
            move_rows(copies.loads)
            fill_rows(copies.fills)
        ScratchFile.limit_mapped_memory()


@contextlib.contextmanager
def _ctrl_c_held_back() -> Iterator[None]:
    """Put off Ctrl-C until the block ends, since in a notebook training goes on after it."""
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
