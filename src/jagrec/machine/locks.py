"""The lock that lets several threads use an id map, or a model that deltas update."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from jagrec.machine.processes import at_fork

_locks: "weakref.WeakSet[ReadWriteLock]" = weakref.WeakSet()
_forking = threading.local()


class ReadWriteLock:
    """Held by any number of readers, or by one writer. A thread may take it again.

    A writer that waits keeps new readers out, so it cannot starve.
    """

    def __init__(self) -> None:
        self._entry = threading.RLock()  # A writer keeps it, and a reader only passes through.
        self._reader_left = threading.Condition(threading.Lock())
        self._readers: set[int] = set()
        _locks.add(self)

    def __reduce__(self) -> Any:
        return ReadWriteLock, ()  # No thread holds a copy.

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        thread = threading.get_ident()
        if thread in self._readers:
            yield
            return
        try:
            with self._entry:
                self._readers.add(thread)
            yield
        finally:
            with self._reader_left:
                self._readers.discard(thread)
                self._reader_left.notify()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        thread = {threading.get_ident()}
        with self._entry:
            with self._reader_left:
                self._reader_left.wait_for(lambda: self._readers <= thread)
            yield

    def held(self, writes: bool) -> contextlib.AbstractContextManager[None]:
        return self.writing() if writes else self.reading()


def _before_fork() -> None:
    """Wait for writers, so that a child, such as a DataLoader's worker, gets whole maps."""
    _forking.held = []
    for lock in sorted(_locks, key=id):  # In the order in which a call takes them.
        lock._entry.acquire()
        _forking.held.append(lock)


def _after_fork() -> None:
    while _forking.held:
        _forking.held.pop()._entry.release()


def _in_child() -> None:
    """Forget the other threads' read locks, since those threads do not exist in the child."""
    for lock in _forking.held:
        lock._reader_left = threading.Condition(threading.Lock())
        lock._readers &= {threading.get_ident()}
    _after_fork()


at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
