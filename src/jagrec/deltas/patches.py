"""The difference between two versions of a tensor, by rows."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagrec.kernels.growable import with_rows
from jagrec.tables.sharded import row_blocks

_BYTES_A_RUN = 8


class Patch(NamedTuple):
    """Makes a tensor of `length` rows from an earlier one, whose rows stay unless `moves` says."""

    length: int
    rows: np.ndarray  # Ascending: those that get `values`.
    values: Tensor
    moves: np.ndarray | None = None  # [runs, 3]: where rows were, where they are, and how many.
    is_cumulative: bool = False  # Whether it is for the steps between the values of a vector.

    @property
    def keeps_rows(self) -> bool:
        return self.moves is None and not self.is_cumulative


Change = Patch | Tensor  # A tensor replaces the earlier one.


def bytes_of(tensor: Tensor) -> np.ndarray:
    """Return [rows, bytes]. Compared so, a NaN equals itself, and -0 is not 0."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    rows, width = [*tensor.shape, 1][0], math.prod(tensor.shape[1:]) * tensor.element_size()
    return (flat.view(torch.uint8).numpy() if len(flat) else np.empty(0, np.uint8)).reshape(
        rows, width
    )


def difference(old: Tensor | None, new: Tensor, moves: np.ndarray | None = None) -> Change | None:
    """Return what makes `new` of `old`, or None if they are equal."""
    if old is None or (old.dtype, old.dim(), old.shape[1:]) != (
        new.dtype,
        new.dim(),
        new.shape[1:],
    ):
        return new
    if not new.dim():
        return None if np.array_equal(bytes_of(old), bytes_of(new)) else new
    if moves is not None and (moves[:, 0] == moves[:, 1]).all():
        moves = None
    start = old if moves is None else _moved(old, moves, len(new))
    shared, found = min(len(start), len(new)), []
    for (first, *_), (count, *_) in row_blocks(new[:shared]):
        before, after = (bytes_of(one[first : first + count]) for one in (start, new))
        found.append(first + np.flatnonzero(_as_words(before) != _as_words(after)))
    rows = np.concatenate([*found, np.arange(shared, len(new))])
    if not len(rows) and len(old) == len(new) and moves is None:
        return None
    patch = Patch(len(new), rows, read_rows(new, rows), moves)
    return patch if size_of(patch) < new.nbytes else new


def difference_of_bounds(old: Tensor, new: Tensor) -> Change | None:
    """One longer run shifts all later bounds, and changes only one of their steps."""
    plain, steps = difference(old, new), difference(_steps(old), _steps(new))
    if plain is not None and isinstance(steps, Patch) and 2 * size_of(steps) < size_of(plain):
        return steps._replace(is_cumulative=True)
    return plain


def moves_of_runs(old_bounds: np.ndarray, new_bounds: np.ndarray) -> np.ndarray:
    """Return the moves by which each run between these bounds keeps its first rows."""
    count = min(len(old_bounds), len(new_bounds))
    old, new = old_bounds[:count], new_bounds[:count]
    return joined_moves(old[:-1], new[:-1], np.minimum(np.diff(old), np.diff(new)))


def joined_moves(sources: np.ndarray, targets: np.ndarray, counts: np.ndarray) -> np.ndarray:
    sources, targets, counts = (one[counts > 0] for one in (sources, targets, counts))
    is_first = np.ones(len(counts), bool)
    is_first[1:] = (np.diff(sources) != counts[:-1]) | (np.diff(targets) != counts[:-1])
    totals = np.add.reduceat(counts, np.flatnonzero(is_first)) if len(counts) else counts
    return np.column_stack([sources[is_first], targets[is_first], totals])


def size_of(change: Change) -> int:
    """Return about the bytes that it is stored in."""
    if isinstance(change, Tensor):
        return change.nbytes
    runs = np.count_nonzero(np.diff(change.rows) > 1) + 1
    moves = 0 if change.moves is None else change.moves.nbytes
    return change.values.nbytes + _BYTES_A_RUN * int(runs) + moves


def patched(old: Tensor | None, change: Change) -> Tensor:
    """Return the new version, and leave the old one as it is."""
    if isinstance(change, Tensor):
        return change.clone()
    assert old is not None
    if change.is_cumulative:
        return patched(_steps(old), change._replace(is_cumulative=False)).cumsum(0, dtype=old.dtype)
    kept = np.array([[0, 0, min(len(old), change.length)]])
    new = _moved(old, kept if change.moves is None else change.moves, change.length)
    write_rows(new, change.rows, change.values)
    return new


def extended(old: Tensor, patch: Patch) -> tuple[Tensor, Patch]:
    """Return `old` with the patch's further rows, if it can in place; and the patch's rest."""
    inside = int(patch.rows.searchsorted(len(old)))
    new = old if patch.length == len(old) else with_rows(old, patch.length)
    write_rows(new, patch.rows[inside:], patch.values[inside:])
    return new, Patch(patch.length, patch.rows[:inside], patch.values[:inside])


def read_rows(tensor: Tensor, rows: np.ndarray) -> Tensor:
    values = tensor.new_empty(len(rows), *tensor.shape[1:])
    bytes_of(tensor).take(rows, axis=0, out=bytes_of(values), mode="clip")
    return values


def write_rows(tensor: Tensor, rows: np.ndarray, values: Tensor) -> None:
    """It goes by NumPy, since starting PyTorch's threads can take longer than this."""
    if len(rows) and tensor.numel():
        _as_words(bytes_of(tensor))[rows] = _as_words(bytes_of(values))


def _as_words(rows: np.ndarray) -> np.ndarray:
    """[rows, bytes] -> [rows], over the same memory."""
    width = rows.shape[1]
    return rows.view(f"u{width}" if width in (1, 2, 4, 8) else f"V{width}")[:, 0] if width else rows


def _moved(old: Tensor, moves: np.ndarray, length: int) -> Tensor:
    new = old.new_zeros(length, *old.shape[1:])
    sources, targets = bytes_of(old), bytes_of(new)
    for source, target, count in moves.tolist():
        targets[target : target + count] = sources[source : source + count]
    return new


def _steps(bounds: Tensor) -> Tensor:
    return bounds.diff(prepend=bounds.new_zeros(1))
