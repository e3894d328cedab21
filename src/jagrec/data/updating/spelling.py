"""Add ids to a list of users or items, written as the list's own are."""

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jagrec.data.events.id_lists import IdList
from jagrec.data.updating.admission import Admission, with_ids
from jagrec.data.values.cells import StringColumn


def grown_list(known: IdList, seen: IdList, found: Admission) -> IdList:
    """New ids keep the list's type if they can: 17850.0 among integers is 17850."""
    written, keys = seen.written[found.is_new], seen.keys[found.is_new]
    spellings = [(one, known.type) for one in (_spelled_like(known, written, keys), keys)]
    written, kind = next((pair for pair in spellings if _fits(*pair)), (spellings[0][0], "string"))
    emptied = with_ids(known.written, found.freed, StringColumn.repeat("", len(found.freed)))
    return IdList(
        known.column, found.ids, with_ids(emptied, found.places[found.is_new], written), kind
    )


def _spelled_like(known: IdList, written: StringColumn, keys: StringColumn) -> StringColumn:
    """In text too, whole numbers end in ".0" if most of the list's do, and otherwise do not."""

    def numbers_in(texts: StringColumn) -> tuple[np.ndarray, ...]:
        patterns = r"^-?\d+(\.0)?$", r"^-?\d+\.0$"
        found = (compute.match_substring_regex(texts.to_arrow(), one) for one in patterns)
        return tuple(one.to_numpy(zero_copy_only=False) for one in found)

    whole, with_point = (one.sum() for one in numbers_in(known.written))
    rows = np.flatnonzero(numbers_in(written)[0] & numbers_in(keys)[0] & (whole > 0))
    ending = ".0" * int(2 * with_point > whole)
    return written.replaced(rows, StringColumn.of([key + ending for key in keys[rows].to_list()]))


def _fits(texts: StringColumn, kind: str) -> bool:
    try:
        texts.to_arrow().cast(pa.type_for_alias(kind))
    except pa.ArrowInvalid:
        return False
    return True
