"""The errors that the command line reports in one line, and jagrec's warning."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A file, folder or setting cannot be used. The message gives the cause and the remedy."""


class RankError(RuntimeError):
    """A rank has died, frozen or fallen out of step with the others. The job cannot go on."""


class PerformanceWarning(UserWarning):
    """The result is right, but a slower path computes it."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that points from a mistyped name to the nearest known one, or lists them."""
    names = list(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."
