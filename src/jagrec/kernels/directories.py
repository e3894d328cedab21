"""What the directory of an offloaded shard shares with the kernels that keep it."""

from typing import NamedTuple

HOME, STAMP, USES, IS_DIRTY, ENTRY = range(5)  # A slot's entry in the book, and its length.

# Addresses and settings; what lasts from call to call; and the outcome of the last call.
DIRECTORY_FIELDS = (
    *("places_at", "row_of_at", "book_at", "height", "capacity", "by_frequency"),
    *("homes", "filled", "evictions", "tick", "hand"),
    *("missed", "held", "written", "loaded", "born"),
)


class Visit(NamedTuple):
    """One directory's part of a batch."""

    directory: int  # an address
    first_run: int
    end_run: int
    ids: int  # how many the runs have
    start: int  # of its part of each list, which has room for one more
