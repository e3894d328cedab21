"""The plain data that passes between a multi-probe id map and a back end."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from torch import Tensor

OUTCOMES = ("hits", "inserts", "evictions", "collisions", "not_admitted")
HIT, INSERTED, TOOK_OVER, COLLIDED, NOT_ADMITTED = range(len(OUTCOMES))

EMPTY = -1  # Both the owner and the stamp of an empty slot. Only the stamp proves it.
DROPPED = -1  # The row of an id that has none.
CERTAIN = 1 << 24  # A chance of 1.


class Probing(NamedTuple):
    """How one call treats a map. docs/id-maps.md has the rules."""

    buckets: int
    bucket_size: int
    reserved: int = 0
    probes: int = 0  # at most a bucket's slots that are not reserved
    falls_back: int = 1
    writes: int = 0
    evicts: int = 0
    takes_oldest: int = 0
    now: int = 0
    chance: int = CERTAIN  # of admitting a new id
    key: int = 0  # seeds that
    is_crowded: int = 0  # a hint that searches are long
    first_row: int = 0  # of the buckets that are held here


class Slots(NamedTuple):
    """Contiguous int64 tensors, on the ids' device."""

    probing: Probing
    owners: Tensor
    stamps: Tensor
    pinned: Tensor  # The rows that must keep their owners, ascending.


class Run(NamedTuple):
    """ids[start:end] are for one of the maps. Each use stamps its slot with at least `stamp`."""

    map: int
    start: int
    end: int
    stamp: int


class Probed(NamedTuple):
    counts: np.ndarray  # of each of OUTCOMES; zeros unless the call writes
    taken: np.ndarray  # the rows that were taken over


# Given the maps, their runs and the int64 ids, it fills the runs' part of the rows.
Probe: TypeAlias = Callable[[Sequence[Slots], Sequence[Run], Tensor, Tensor], list[Probed]]
