"""Give the items of `--join` files the tokens that a trained model has for the same values.

A model does not store what its tokens stand for. But a file that has the model's items too shows
it: a token of the file and one of the model's are the same if the same items have them.
"""

import numpy as np

from jagrec.data.arrays import bounds_of
from jagrec.data.events.histories import are_firsts, runs_of
from jagrec.support.errors import InputError
from jagrec.support.sets import distinct

Bags = tuple[np.ndarray, np.ndarray]  # Bounds, and tokens.
_WITNESSES, _LEAST_OVERLAP = 32, 0.5


def merged_bags(old: Bags, dropped: np.ndarray, new: Bags, places: np.ndarray, count: int) -> Bags:
    """Return the bags of `count` items. Those that are in the files get their new ones.

    Args:
        dropped: The numbers whose earlier items are gone.
        places: For each bag of `new`, its item's number, or -1.
    """
    sizes = np.r_[np.diff(old[0]), np.zeros(count - len(old[0]) + 1, np.int64)]
    sizes[dropped] = 0
    starts = np.r_[old[0], np.zeros(count, np.int64)][:count]
    items, tokens = places.repeat(np.diff(new[0])), new[1].astype(np.int64)
    items, tokens = items[items >= 0], tokens[items >= 0]
    is_listed = np.bincount(items, minlength=count) > 0
    if len(items) and 2 * np.count_nonzero(sizes[is_listed]) < np.count_nonzero(sizes):
        raise InputError(
            "the --join files lack most of the model's items. Give the whole tables, with the "
            "earlier items as well as the new ones."
        )
    own, same = _matches(starts, sizes * is_listed, old[1], items, tokens)
    unmatched = np.setdiff1d(tokens, own)
    own = np.r_[own, unmatched]
    same = np.r_[same, old[1].max(initial=-1) + 1 + np.arange(len(unmatched))][own.argsort()]
    bounds = bounds_of(np.bincount(own, minlength=tokens.max(initial=-1) + 1))
    pairs, at = runs_of(bounds[tokens], np.diff(bounds)[tokens])
    others, kept = runs_of(starts, sizes * ~is_listed)
    keys = distinct(items[pairs] << 32 | same[at], others << 32 | old[1][kept])
    return bounds_of(np.bincount(keys >> 32, minlength=count)), (keys & 0xFFFFFFFF).astype(np.int32)


def _matches(
    starts: np.ndarray, sizes: np.ndarray, old: np.ndarray, items: np.ndarray, tokens: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs of a new token and an old one, by the Jaccard index among a few of its items."""
    order = np.random.default_rng(0).permutation(np.flatnonzero(sizes[items]))
    order = order[tokens[order].argsort(kind="stable")]
    items, tokens = items[order], tokens[order]
    of_new, of_old = np.bincount(tokens), np.bincount(old[runs_of(starts, sizes)[1]])
    is_witness = np.arange(len(tokens)) - bounds_of(of_new)[tokens] < _WITNESSES
    asking, at = runs_of(starts[items[is_witness]], sizes[items[is_witness]])
    pairs, votes = np.unique(tokens[is_witness][asking] << 32 | old[at], return_counts=True)
    own, same = pairs >> 32, pairs & 0xFFFFFFFF
    shared = np.minimum(votes * np.maximum(of_new[own] / _WITNESSES, 1), of_old[same])
    overlap = shared / (of_new[own] + of_old[same] - shared)
    best = np.maximum.reduceat(overlap, np.flatnonzero(are_firsts(own))) if len(own) else overlap
    is_match = (overlap == best[are_firsts(own).cumsum() - 1]) & (overlap > _LEAST_OVERLAP)
    return own[is_match], same[is_match]
