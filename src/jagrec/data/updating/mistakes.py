"""Signs that a day's data is not what it should be."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jagrec.data.values.cells import StringColumn
from jagrec.data.vocabulary import are_vacant
from jagrec.support.errors import InputError, quoted

FEWEST_TO_JUDGE = 50
_ALL_NEW, _USUALLY_KNOWN, _SAMPLED = 0.95, 0.5, 200


class SeenIds(NamedTuple):
    name: str  # Of the column.
    known: StringColumn
    seen: StringColumn
    counts: np.ndarray  # Of those seen.
    unknown_share: float


def refuse(mistakes: list[str], force: bool) -> list[str]:
    """Raise the first of these. If the update is forced, return them as notices."""
    if mistakes and not force:
        raise InputError(f"{mistakes[0]} Nothing was changed. To learn it anyway, pass --force.")
    return mistakes


def changed_ids(origin: str, ids: SeenIds, usual_share: float, is_sure: bool) -> Iterator[str]:
    """Nearly all ids are new. That is right for sessions, and for a month that has just begun.

    Args:
        is_sure: Whether the usual share of unknown ids is that of a later period. If it is not,
            the ids also have to look different.
    """
    if not _are_newly_unknown(int(ids.counts.sum()), ids.unknown_share, usual_share):
        return
    old, new = _sample(ids.known[~are_vacant(ids.known)]), _sample(ids.seen[ids.counts > 0])
    if not old or (len(new) == 1 and new[0]):
        return
    if not is_sure and 2 * np.isin(_forms(new), _forms(old)).sum() > len(new):
        return
    yield (
        f"{origin}: column {quoted(ids.name)} seems to have changed its kind. The model knows "
        f"values such as {quoted(old[0])}, and {ids.unknown_share:.0%} of the new ones are "
        f"others, such as {quoted(new[0])}."
    )


def changed_mapped_ids(
    origin: str, name: str, count: int, share: float, usual_share: float
) -> Iterator[str]:
    """The same for an id map, which holds only hashes. `usual_share` is the last update's."""
    if _are_newly_unknown(count, share, usual_share):
        yield (
            f"{origin}: column {quoted(name)} seems to have changed its kind. {share:.0%} of its "
            f"ids are new to the id map, and in the last update {usual_share:.0%} were."
        )


def _are_newly_unknown(count: int, share: float, usual_share: float) -> bool:
    return count >= FEWEST_TO_JUDGE and share >= _ALL_NEW and usual_share <= _USUALLY_KNOWN


def _sample(texts: StringColumn) -> list[str]:
    return texts[np.arange(0, len(texts), len(texts) // _SAMPLED + 1)].to_list()


def _forms(texts: list[str]) -> list[str]:
    return [re.sub(r"\d+", "9", re.sub(r"\w*[^\W\d]\w*", "a", text)) for text in texts]
