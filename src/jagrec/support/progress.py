"""A line on standard error that says how far a long task has come."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text

SECONDS_BETWEEN_LINES = 30  # Where there is no terminal to redraw a line on.


@contextlib.contextmanager
def showing_progress(
    first: str, is_silent: bool = False, unit: str = "rows"
) -> Iterator[Callable[[str, int], None]]:
    """Show `first`, and yield a function that replaces it by a stage's name and a count."""
    # In a notebook, rich's own display would ask for ipywidgets.
    console = Console(stderr=True, quiet=is_silent, highlight=False, force_jupyter=False)
    last_line = time.monotonic()

    def report(stage: str, count: int) -> None:
        nonlocal last_line
        text = Text(f"{stage}: {count:,} {unit}" if count else stage)  # A name is no markup.
        if console.is_terminal:
            status.update(text)
        elif time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            console.print(text)
            last_line = time.monotonic()

    with console.status(Text(first)) as status:
        yield report
