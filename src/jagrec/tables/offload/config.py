"""Where a table lives, as users say it and as plain data."""

import enum
import math
import os
from dataclasses import dataclass
from typing import NamedTuple

from jagrec.support.errors import InputError

DEFAULT_LOAD_FACTOR = 0.2


class EmbeddingLocation(enum.Enum):
    """Where a table's rows live. docs/large-tables.md explains each, on a CPU and on a GPU."""

    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3


class CacheAlgorithm(enum.Enum):
    """Which row leaves a full cache: the least recently, or the least frequently used."""

    LRU = 0
    LFU = 1


@dataclass
class CacheParams:
    """The cache of a MANAGED_CACHING table. By default LRU, with a fifth of the table's rows."""

    algorithm: CacheAlgorithm | None = None
    load_factor: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.algorithm, CacheAlgorithm | None):
            raise TypeError(f"algorithm is {self.algorithm!r}. Use a CacheAlgorithm from jagrec.")
        check_load_factor("load_factor", self.load_factor)


LOCATIONS = [location.name.lower() for location in EmbeddingLocation]
ALGORITHMS = [algorithm.name.lower() for algorithm in CacheAlgorithm]


class StorageConfig(NamedTuple):
    """A location, its cache and its folder, as plain data."""

    location: str = "device"
    load_factor: float = DEFAULT_LOAD_FACTOR
    algorithm: str = "lru"
    folder: str | None = None

    @staticmethod
    def of(
        location: EmbeddingLocation | None,
        cache: CacheParams | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> "StorageConfig":
        if not isinstance(location, EmbeddingLocation | None):
            raise TypeError(f"location is {location!r}. Use an EmbeddingLocation from jagrec.")
        if not isinstance(cache, CacheParams | None):
            raise TypeError(f"cache_params is {cache!r}. Use CacheParams from jagrec.")
        if cache is not None and location is not EmbeddingLocation.MANAGED_CACHING:
            raise ValueError("cache_params are for location=EmbeddingLocation.MANAGED_CACHING.")
        cache = cache or CacheParams()
        return StorageConfig(
            (location or EmbeddingLocation.DEVICE).name.lower(),
            cache.load_factor or DEFAULT_LOAD_FACTOR,
            (cache.algorithm or CacheAlgorithm.LRU).name.lower(),
            None if folder is None else os.path.abspath(folder),
        )

    def is_offloaded(self, device_type: str) -> bool:
        in_place = ("device", "host") if device_type == "cpu" else ("device",)
        return device_type != "meta" and self.location not in in_place

    def cached_share(self) -> float:
        return self.load_factor if self.location == "managed_caching" else 0

    def cached_rows(self, height: int) -> int:
        """The size of its cache, or 0. That of HOST starts at one row, and grows to a batch."""
        return 0 if self.location == "managed" else max(math.ceil(self.cached_share() * height), 1)


def check_load_factor(name: str, value: object) -> None:
    is_share = isinstance(value, int | float) and not isinstance(value, bool) and 0 < value <= 1
    if value is not None and not is_share:
        raise InputError(f"{name} is {value!r}. Give a share of the rows, above 0 and up to 1.")
