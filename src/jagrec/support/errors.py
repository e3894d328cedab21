"""The errors that the command line reports in one line, and jagrec's warning."""

import difflib
from collections.abc import Collection, Iterable
from typing import Any

_MOST_NAMES = 45


class InputError(ValueError):
    """A file, folder or setting cannot be used. The message gives the cause and the remedy."""


class RankError(RuntimeError):
    """A rank has died, frozen or fallen out of step with the others. The job cannot go on."""


class PerformanceWarning(UserWarning):
    """The result is right, but a slower path computes it."""


def is_relayed(error: BaseException) -> bool:
    """Whether `error` is this rank's copy of an error that another rank raised."""
    return hasattr(error, "relayed_from")


def check_fields(given: Iterable[object], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"there is no field '{name}'. {suggest(str(name), known)}")


def whole_number(name: str, value: Any, least: int = 1, most: int = 2**63 - 1) -> int:
    """Return `value` as an int, if it is an integer within these limits."""
    if not hasattr(value, "__index__") or isinstance(value, bool) or not least <= value <= most:
        limit = "up" if most > 2**32 else f"to {most}"
        raise InputError(f"{name} is {value!r}. Give a whole number from {least} {limit}.")
    return int(value)


def suggest(name: str, known: Iterable[str], lead: str = "Choose from") -> str:
    """A sentence that points from a mistyped name to the nearest known one, or lists them."""
    names = {known_name.casefold(): known_name for known_name in known}
    if nearest := difflib.get_close_matches(name.casefold(), names, n=1):
        return f"Did you mean {quoted(names[nearest[0]])}?"
    shown = [printable(known_name) for known_name in list(names.values())[:_MOST_NAMES]]
    return f"{lead}: {', '.join(shown) or 'none'}{', ...' if len(names) > _MOST_NAMES else '.'}"


def quoted(text: str) -> str:
    return f"'{printable(text)}'"


def printable(text: str, most: int = 60) -> str:
    """A user's text, short, and with nothing in it that a terminal would obey."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:most])
    return f"{shown}..." if len(text) > most else shown
