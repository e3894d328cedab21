"""A model's dense inputs. They are made for each batch, which keeps prepared data small."""

import functools
from dataclasses import dataclass

import numpy as np

from jagrec.support.jit import array_kernel


@dataclass(frozen=True)
class DenseInputs:
    scaling: np.ndarray  # [4, numbers] float32: least, most, mean and standard deviation
    flagged: np.ndarray  # int64: the numbers that training has seen missing
    popular: np.ndarray  # [2, n] int64: a categorical column, and where its popularity starts
    popularity: np.ndarray  # float32, for each row of those columns' tables, and perhaps more

    @functools.cached_property
    def width(self) -> int:
        return max(self.scaling.shape[1] + len(self.flagged) + self.popular.shape[1], 1)

    def popularity_by_column(self) -> dict[int, np.ndarray]:
        columns, starts = self.popular.tolist()
        return dict(zip(columns, np.split(self.popularity, starts[1:]), strict=False))

    def of(self, numbers: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Return standardised numbers, flags for missing ones, and the ids' popularity.

        Numbers are held to the range of the training rows, since nothing was learned beyond it.
        With no input at all there is one constant, since a DLRM needs one.
        """
        dense = np.empty((len(ids), self.width), np.float32)
        if ids.dtype != np.int32:  # Raw ids have no popularity.
            ids = np.empty((len(ids), 0), np.int32)
        _fill(numbers, ids, self.scaling, self.flagged, self.popular, self.popularity, dense)
        return dense


@array_kernel("float32[,] int32[,] float32[,] int64[] int64[,] float32[] float32[,]!")
def _fill(
    numbers: np.ndarray,
    ids: np.ndarray,
    scaling: np.ndarray,
    flagged: np.ndarray,
    popular: np.ndarray,
    popularity: np.ndarray,
    dense: np.ndarray,
) -> None:
    count = numbers.shape[1]
    for i in range(len(dense)):
        dense[i, 0] = 1
        for j in range(count):
            held = min(max(numbers[i, j], scaling[0, j]), scaling[1, j])
            dense[i, j] = 0 if np.isnan(numbers[i, j]) else (held - scaling[2, j]) / scaling[3, j]
        for j in range(len(flagged)):
            dense[i, count + j] = np.isnan(numbers[i, flagged[j]])
        for j in range(popular.shape[1]):
            dense[i, count + len(flagged) + j] = popularity[popular[1, j] + ids[i, popular[0, j]]]
