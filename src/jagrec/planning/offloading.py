"""Choose the tables that leave a rank's memory, and the size of their caches."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace

from jagrec.planning.costs import TableRequirements, Tables
from jagrec.planning.topology import KERNELS
from jagrec.tables.offload.config import DEFAULT_LOAD_FACTOR

_SMALLER_CACHES = (DEFAULT_LOAD_FACTOR, 0.1, 0.05, 0.02, 0.01, 0.001, 0)
_LARGER_CACHES = (0.8, 0.6, 0.4)
_INDEX_BYTES_A_ROW = 12  # At most. A table with rows of no more gains nothing.


def as_constrained(demand: TableRequirements) -> TableRequirements:
    """Where it lives if memory is no object."""
    if demand.storage.location == "device" and "device" not in _allowed(demand):
        return _offloaded(demand, DEFAULT_LOAD_FACTOR)
    return demand


def offload_to_fit(
    demands: Sequence[TableRequirements],
    device: str,
    fits: Callable[[Sequence[TableRequirements]], bool],
) -> list[TableRequirements] | None:
    """As few tables as will do, those with the most bytes for an id first. None if none do."""
    sizes = [Tables(*demand.numbers(device)) for demand in demands]
    movable = [
        t
        for t, (demand, size) in enumerate(zip(demands, sizes, strict=True))
        if demand.storage.location == "device" or demand.is_placed_by_planner
        if _allowed(demand) != ["device"] and size.bytes_a_row() > _INDEX_BYTES_A_ROW
    ]
    movable.sort(key=lambda t: sizes[t].ids_a_sample / (sizes[t].rows * sizes[t].bytes_a_row()))

    def with_first(count: int, share: float) -> list[TableRequirements]:
        chosen = set(movable[:count])
        return [_offloaded(d, share) if t in chosen else d for t, d in enumerate(demands)]

    # The largest tables alone may fit where all do not, since a cache holds at least a batch.
    counts = sorted({min(2**power, len(movable)) for power in range(len(movable).bit_length() + 1)})
    for share in _SMALLER_CACHES if movable else ():
        if most := next((count for count in counts if fits(with_first(count, share))), 0):
            tried = range(most // 2 + 1, most)
            least = tried.start + bisect.bisect(
                tried, False, key=lambda n: fits(with_first(n, share))
            )
            larger = _LARGER_CACHES if share == DEFAULT_LOAD_FACTOR else ()
            return next(filter(fits, (with_first(least, more) for more in (*larger, share))))
    return None


def _allowed(demand: TableRequirements) -> list[str]:
    return sorted(
        {KERNELS[k] for k in demand.constraints.compute_kernels or KERNELS if k in KERNELS}
    )


def _offloaded(demand: TableRequirements, share: float) -> TableRequirements:
    """A size that the user gave its cache stays."""
    allowed, cache, storage = _allowed(demand), demand.constraints.cache_params, demand.storage
    if "managed_caching" not in allowed or (not share and not cache and "managed" in allowed):
        storage = storage._replace(location="managed")
    else:
        storage = storage._replace(
            location="managed_caching",
            load_factor=(cache and cache.load_factor) or share or _SMALLER_CACHES[-2],
            algorithm=cache.algorithm.name.lower() if cache and cache.algorithm else "lru",
        )
    return replace(demand, storage=storage, is_placed_by_planner=True)
