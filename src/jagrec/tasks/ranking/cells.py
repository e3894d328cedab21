"""The hash table of a `CrossStats` encoder's cells: lay it out, and add and remove cells.

The model has only a fingerprint of each cell. A run also keeps each slot's *members*: its group, or
-1 if it has no cell, and then its codes.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from jagrec.models.cross_stats import kernels as layout
from jagrec.support.sets import are_in, distinct
from jagrec.tasks.ranking.cross_search import Cross

MOST_CELLS = 1 << 21
_BUCKETS_A_CELL, _BUCKETS_WITH_ROOM, _KEPT_SHARE = 1.4, 2.5, 0.8
_NO_CELL = np.array([[-1, *[0] * layout.MOST_COLUMNS]], np.int32)
_OF_SLOTS = "sums", "effects"


@dataclass(frozen=True)
class Groups:
    columns: np.ndarray  # The encoder's `groups`,
    multipliers: np.ndarray  # and its `multipliers`.

    @staticmethod
    def of(groups: list[Cross]) -> "Groups":
        random, top = np.random.default_rng(0), 1 << layout.MULTIPLIER_BITS
        columns = np.zeros((layout.MOST_COLUMNS, len(groups)), np.int64)
        multipliers = np.zeros((layout.MOST_COLUMNS + 1, len(groups)), np.int64)
        for i, group in enumerate(groups):
            columns[: len(group), i] = group
            multipliers[: len(group), i] = random.integers(top // 2, top, len(group))
            multipliers[-1, i] = random.integers(1 << 40, 1 << 61)
        return Groups(columns, multipliers)

    def __len__(self) -> int:
        return self.columns.shape[1]

    def cells_in(self, codes: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the members and the uses of each group's most frequent cells in [rows, codes]."""
        members, uses = [_NO_CELL[:0]], [np.empty(0, np.int64)]
        for group, (columns, factors) in enumerate(
            zip(self.columns.T, self.multipliers.T, strict=True)
        ):
            keys = sum((codes[:, c] * f for c, f in zip(columns, factors, strict=False) if f), 0)
            order = np.argsort(keys)
            firsts = np.flatnonzero(np.diff(np.asarray(keys)[order], prepend=-(2**62)))
            counts = np.diff(firsts, append=len(order))
            kept = np.argsort(-counts, kind="stable")[:most]
            own = codes[order[firsts[kept]][:, None], columns] * (factors[:-1] > 0)
            members.append(np.column_stack([np.full(len(kept), group), own]).astype(np.int32))
            uses.append(counts[kept])
        return np.concatenate(members), np.concatenate(uses)

    def keys_of(self, members: np.ndarray) -> np.ndarray:
        factors = self.multipliers.T[members[:, 0]]
        return (members[:, 1:] * factors[:, :-1]).sum(axis=1) + factors[:, -1]


def first_table(
    groups: Groups, codes: np.ndarray, labels: int
) -> tuple[dict[str, Tensor], np.ndarray]:
    """Return the buffers, with empty sums, for the most frequent cells; and the members."""
    members, uses = groups.cells_in(codes, MOST_CELLS // max(len(groups), 1))
    values = {"sums": np.zeros((len(uses), 2 * labels)), "effects": np.zeros((len(uses), labels))}
    arrays, members = _laid_out(groups, members, uses, values, _BUCKETS_A_CELL)
    arrays |= {
        "groups": groups.columns,
        "multipliers": groups.multipliers,
        "count_scaling": np.zeros((2, len(groups)), np.float32),
        "blend": np.zeros(labels, np.float32),
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()}, members


def revised_table(
    fitted: Mapping[str, Tensor],
    members: np.ndarray,
    codes: np.ndarray,
    freed: Mapping[int, np.ndarray],
) -> tuple[dict[str, Tensor], np.ndarray]:
    """Remove the cells of the `freed` rows of each id column, and add those in `codes`.

    A bucket that gains a cell moves to the end of the slots, so a delta has few of them. Once the
    table is crowded, it is laid out anew.
    """
    groups, members = (
        Groups(fitted["groups"].numpy(), fitted["multipliers"].numpy()),
        members.copy(),
    )
    arrays = {name: fitted[name].numpy().copy() for name in ("starts", "fingerprints", *_OF_SLOTS)}

    def clear(slots: np.ndarray) -> None:
        members[slots], arrays["fingerprints"][slots] = _NO_CELL, -1
        arrays["sums"][slots], arrays["effects"][slots] = 0, 0

    live = np.flatnonzero(members[:, 0] >= 0)
    for column, rows in freed.items():
        reads = ((groups.columns == column) & (groups.multipliers[:-1] > 0)).T[members[live, 0]]
        clear(live[(reads & are_in(members[live, 1:], np.sort(rows))).any(axis=1)])
    live = np.flatnonzero(members[:, 0] >= 0)
    keys, (new, uses) = (
        groups.keys_of(members[live]),
        groups.cells_in(codes, MOST_CELLS // len(groups)),
    )
    is_new = ~are_in(groups.keys_of(new), np.sort(keys))
    new, uses, buckets = new[is_new], uses[is_new], len(arrays["starts"])
    count = len(live) + len(new)
    is_crowded = count > min(buckets, MOST_CELLS) or len(members) > 2 * count + layout.WINDOW
    if not is_crowded:
        live = live[are_in(keys % buckets, distinct(groups.keys_of(new) % buckets))]
    moving, labels = np.r_[members[live], new], arrays["effects"].shape[1]
    uses = np.r_[arrays["sums"][live, :labels].max(axis=1), uses]
    values = {name: np.pad(arrays[name][live], [(0, len(new)), (0, 0)]) for name in _OF_SLOTS}
    if is_crowded:
        kept = _most_used(moving[:, 0], uses) if count > MOST_CELLS else slice(None)
        values = {name: array[kept] for name, array in values.items()}
        arrays, members = _laid_out(groups, moving[kept], uses[kept], values, _BUCKETS_WITH_ROOM)
    else:
        clear(live)
        keys = groups.keys_of(moving)
        order = np.lexsort([-uses, keys % buckets])
        moved, firsts = np.unique(keys[order] % buckets, return_index=True)
        arrays["starts"][moved] = len(members) + firsts
        arrays["fingerprints"] = _fingerprints(arrays["fingerprints"][: len(members)], keys[order])
        arrays |= {name: np.r_[arrays[name], values[name][order]] for name in _OF_SLOTS}
        members = np.r_[members, moving[order]]
    return {name: torch.from_numpy(array) for name, array in arrays.items()}, members


def _most_used(groups: np.ndarray, uses: np.ndarray) -> np.ndarray:
    """Return the cells to keep. The groups that have the most lose their rarest."""
    order = np.lexsort([-uses, groups])
    ranks = np.arange(len(order)) - groups[order].searchsorted(groups[order])
    return order[ranks.argsort(kind="stable")[: int(_KEPT_SHARE * MOST_CELLS)]]


def _laid_out(
    groups: Groups,
    members: np.ndarray,
    uses: np.ndarray,
    values: Mapping[str, np.ndarray],
    room: float,
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    keys, factors = groups.keys_of(members), groups.multipliers[:-1]
    # A factor that a multiplier shared with this number would crowd its cells into few buckets.
    buckets = next(
        count
        for count in itertools.count(int(len(keys) * room) + 2)
        if (np.gcd(factors[factors > 0], count) == 1).all()
    )
    # The one cell in a thousand that is past its bucket's window is never found. It is the rarest.
    order = np.lexsort([-uses, keys % buckets])
    sizes = np.bincount(keys % buckets, minlength=buckets)
    arrays = {
        "starts": (sizes.cumsum() - sizes + 1).astype(np.int32),
        "fingerprints": _fingerprints(np.array([-1]), keys[order]),
        **{
            name: np.pad(array[order], [(1, 0), (0, 0)]).astype(np.float32)
            for name, array in values.items()
        },
    }
    return arrays, np.r_[_NO_CELL, members[order]]


def _fingerprints(before: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return np.r_[before, keys % layout.PRIME, [-1] * layout.WINDOW].astype(np.int32)
