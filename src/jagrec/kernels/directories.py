"""What the directory of an offloaded shard shares with the kernels that keep it."""

from typing import NamedTuple

HOME, STAMP, USES, IS_DIRTY, ENTRY = range(
    5
)  # The fields of a cache slot's entry, and their number.

_SETTINGS = "places_at", "row_of_at", "entries_at", "height", "capacity", "by_frequency"
_STATE = "homes", "filled", "evictions", "tick", "hand"
_LAST_CALL = "missed", "held", "written", "loaded", "initialised"
DIRECTORY_FIELDS = (*_SETTINGS, *_STATE, *_LAST_CALL)  # Those that end in _at are addresses.


class Visit(NamedTuple):
    """One directory's part of a batch."""

    directory: int  # an address
    first_run: int
    end_run: int
    ids: int  # how many the runs have
    start: int  # of its part of each list, which has room for one more
