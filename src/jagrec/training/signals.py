"""Stop a run between two steps on Ctrl-C or SIGTERM."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from jagrec.comm.communicator import Communicator


class Interrupted(KeyboardInterrupt):
    """A signal has stopped a run, which has saved a checkpoint and can be resumed."""

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(signal_number, step)
        self.signal_number, self.step = signal_number, step

    def __str__(self) -> str:
        return f"Stopped and saved after step {self.step:,}."


@contextlib.contextmanager
def deferring_signals(comm: Communicator) -> Iterator[Callable[[], int]]:
    """Yield a collective function that returns a signal which any rank has had, or else 0.

    A second Ctrl-C stops at once.
    """
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield lambda: int(comm.sync("the end of a step", received[:1] or [0]).max())
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
