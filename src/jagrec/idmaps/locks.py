"""The lock that lets several threads use an id map."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any


class ReadWriteLock:
    """Held by any number of readers, or by one writer. A thread may take it again.

    A writer that waits keeps new readers out, so it cannot starve.
    """

    def __init__(self) -> None:
        self._entry = threading.RLock()  # A writer keeps it, and a reader only passes through.
        self._reader_left = threading.Condition(threading.Lock())
        self._readers: set[int] = set()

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
