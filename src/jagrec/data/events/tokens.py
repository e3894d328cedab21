"""What the tokens of item features stand for, so that an update gives a value the same one."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jagrec.data.arrays import Arrays
from jagrec.data.columns.parser import Parsed
from jagrec.data.columns.schema import VECTOR, Schema
from jagrec.data.values.hashing import hashes_of, mixed
from jagrec.support.sets import distinct

_BINS, _UNBINNED = 16, ("sin", "cos", "element")
_COMPONENTS, _COMPONENT_BINS, _CLUSTER_ROUNDS = 16, 3, 8
_PREFIX = "tokens/"


@dataclass
class Tokens:
    """It learns from the first values that it gets, and later only gains tokens."""

    files: list[dict[str, Any]] = field(default_factory=list)  # Each one's "schema" and "title".
    # "keys" has a hash of each token's column and value, and "files" its file. The others are the
    # edges of ranges, and the axes and clusters of vectors.
    arrays: Arrays = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.arrays.setdefault("keys", np.empty(0, np.int64))
        self.arrays.setdefault("files", np.empty(0, np.int32))

    def __len__(self) -> int:
        return len(self.arrays["keys"])

    def to_stored(self) -> tuple[dict[str, Any], Arrays]:
        return {"joined_files": self.files}, {_PREFIX + k: v for k, v in self.arrays.items()}

    @staticmethod
    def from_stored(metadata: Mapping[str, Any], arrays: Arrays) -> "Tokens":
        own = {k.removeprefix(_PREFIX): v for k, v in arrays.items() if k.startswith(_PREFIX)}
        return Tokens(list(metadata["joined_files"]), own)

    def pairs(
        self, file: int, schema: Schema, parts: list[Parsed], items: np.ndarray, may_add: bool
    ) -> Iterator[np.ndarray]:
        """Yield [2, n] items and tokens. `items` has each row's, or -1."""
        for column, (rows, values) in enumerate(self._columns(file, schema, parts)):
            values, codes = np.unique(values[items[rows] >= 0], return_inverse=True)
            pairs = distinct(codes.astype(np.int64) << 32 | items[rows][items[rows] >= 0])
            codes, owners = pairs >> 32, pairs & 0xFFFFFFFF
            salt = mixed(np.array([file << 32 | column], np.uint64))
            keys = mixed(values.astype(np.uint64) ^ salt).view(np.int64)
            # A value that only one item has says nothing that its id does not.
            tokens = self._numbers(keys, (np.bincount(codes) > 1) & may_add, file)[codes]
            yield np.stack([owners, tokens])[:, tokens >= 0]

    def _numbers(self, keys: np.ndarray, is_wanted: np.ndarray, file: int) -> np.ndarray:
        found = np.full(len(keys), -1)
        _, asked, known = np.intersect1d(keys, self.arrays["keys"], return_indices=True)
        found[asked] = known
        new = np.flatnonzero(is_wanted & (found < 0))
        found[new] = len(self) + np.arange(len(new))
        self.arrays["keys"] = np.r_[self.arrays["keys"], keys[new]]
        self.arrays["files"] = np.r_[self.arrays["files"], np.full(len(new), file, np.int32)]
        return found

    def _columns(
        self, file: int, schema: Schema, parts: list[Parsed]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the rows that have a value in each column, and a number that stands for it."""
        numbers, inputs = np.concatenate([p.arrays["numbers"] for p in parts]), schema.number_inputs
        for i, (_, form) in enumerate(inputs):
            if not form.endswith(_UNBINNED):
                rows = np.flatnonzero(np.isfinite(numbers[:, i]))
                yield rows, self._ranges(f"{file}-{i}", numbers[rows, i], _BINS)
        for column in zip(*(part.ids for part in parts), strict=True):
            is_empty = np.concatenate([ids.for_cells(ids.texts.are_empty()) for ids in column])
            hashes = np.concatenate([ids.for_cells(hashes_of(ids.texts)) for ids in column])
            yield np.flatnonzero(~is_empty), hashes[~is_empty]
        for bags in zip(*(part.bags for part in parts), strict=True):
            rows = np.arange(len(numbers)).repeat(np.concatenate([bag.lengths for bag in bags]))
            yield rows, np.concatenate([ids.for_cells(hashes_of(ids.texts)) for _, ids in bags])
        for i, vector in enumerate(schema.of_kind(VECTOR)):
            vectors = numbers[:, [one == (vector.name, "element") for one in inputs]]
            rows = np.flatnonzero(np.isfinite(vectors[:, 0]))
            yield from ((rows, codes) for codes in self._codes(f"{file}-v{i}", vectors[rows]))

    def _fitted(self, name: str, values: np.ndarray, fit: Callable[[np.ndarray], Any]) -> Any:
        if name not in self.arrays:
            self.arrays[name] = np.ascontiguousarray(fit(values))
        return self.arrays[name]

    def _ranges(self, name: str, values: np.ndarray, count: int) -> np.ndarray:
        if not len(values):
            return np.empty(0, np.int64)
        edges = self._fitted(name, values, lambda v: np.quantile(v, np.arange(1, count) / count))
        return edges.searchsorted(values)

    def _codes(self, name: str, vectors: np.ndarray) -> Iterator[np.ndarray]:
        """Yield codes that near vectors share: ranges along the principal axes, and clusters."""
        components, powers = min(vectors.shape[1], _COMPONENTS), (1 / 3, 1 / 2, 1 / 2)
        if not len(vectors):
            yield from [np.empty(0, np.int64)] * (components + len(powers))
            return
        vectors = vectors - self._fitted(f"{name}-mean", vectors, lambda v: v.mean(axis=0))
        points = vectors @ self._fitted(f"{name}-axes", vectors, _principal_axes)
        for i in range(components):
            yield self._ranges(f"{name}-{i}", points[:, i], _COMPONENT_BINS)
        random = np.random.default_rng(0)
        for i, power in enumerate(powers):
            first = random.permutation(points)[: min(round(len(points) ** power) + 1, 256)]
            fit = functools.partial(_centres, first)
            yield _nearest(points, self._fitted(f"{name}-centres-{i}", points, fit))


def _principal_axes(vectors: np.ndarray) -> np.ndarray:
    return np.linalg.eigh(vectors.T @ vectors)[1][:, : -4 * _COMPONENTS - 1 : -1]


def _nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return (points @ centres.T - (centres**2).sum(axis=1) / 2).argmax(axis=1)


def _centres(centres: np.ndarray, points: np.ndarray) -> np.ndarray:
    """k-means, from these centres."""
    for _ in range(_CLUSTER_ROUNDS - 1):
        nearest = _nearest(points, centres)
        sums = np.stack([np.bincount(nearest, along, len(centres)) for along in points.T], 1)
        centres = sums / np.bincount(nearest, minlength=len(centres)).clip(1)[:, None]
    return centres
