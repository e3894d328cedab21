"""Models and prepared data of format 1, whose ids followed other rules.

In them, "NA" is missing in any format, and 16 bytes are no UUID. Their accents went through Arrow's
utf8_normalize, which gave NFD up to pyarrow 25 and gives NFC since. They do not say which.
"""

import functools
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jagrec.data.columns.schema import Column, Schema
from jagrec.data.values import tokens
from jagrec.data.values.base import Style
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.hashing import raw_ids_of
from jagrec.data.values.spelling import Spelling
from jagrec.support.errors import quoted


def completed(schema: Schema, known: Sequence[StringColumn]) -> Schema:
    """Return the schema with the Unicode form that its vocabularies show."""
    # A typed number has to keep the row that it had.
    spellings = dict.fromkeys(schema.features, Spelling(has_unspelled=True))
    texts = (text for ids in known for text in _beyond_ascii(ids))
    is_composed = all(unicodedata.is_normalized("NFC", text) for text in texts)
    return replace(schema.with_spellings(spellings), accents="NFC" if is_composed else "NFD")


def style(column: Column, has_vocabulary: bool) -> Style:
    if not has_vocabulary:
        return Style(bytes_as_uuids=False)
    # Whether a Parquet file's UUIDs were read as bytes depended on pyarrow too.
    has_uuids = bool(column.spelling.uuid_forms)
    return Style(uuids_as_text=has_uuids, bytes_as_uuids=has_uuids)


class AccentGuess:
    """Normalizes texts for a model with no vocabulary.

    A text gets the form that the model's id maps hold. If they hold neither, or the model hashes
    its ids, it gets the form that the installed pyarrow would have given.
    """

    def __init__(self, mapped_ids: Callable[[], np.ndarray] | None) -> None:
        self._mapped_ids, self._has_warned = mapped_ids, False

    def __call__(self, texts: list[str]) -> list[str]:
        form = installed_form()
        likely = tokens.normalized(texts, form)
        others = tokens.normalized(texts, "NFD" if form == "NFC" else "NFC")
        if likely == others:
            return likely
        if self._mapped_ids is None:
            self._warn(next(a for a, b in zip(likely, others, strict=True) if a != b), form)
            return likely
        is_other = self._are_mapped(others) & ~self._are_mapped(likely)
        return [pair[i] for *pair, i in zip(likely, others, is_other.tolist(), strict=True)]

    def _are_mapped(self, texts: list[str]) -> np.ndarray:
        ids = raw_ids_of(StringColumn.of(texts))
        return self._sorted_ids.searchsorted(ids) < self._sorted_ids.searchsorted(ids, "right")

    @functools.cached_property
    def _sorted_ids(self) -> np.ndarray:
        assert self._mapped_ids is not None
        return np.sort(self._mapped_ids())

    def _warn(self, example: str, form: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            versions = "26 or later" if form == "NFC" else "25 or earlier"
            warnings.warn(
                f"this model's ids were hashed by jagrec 0.1, where the row of {quoted(example)} "
                f"depended on pyarrow. They are read as by the installed one. If that of training "
                f"was not {versions} too, install such a one, or train again from the files.",
                stacklevel=1,
            )


@functools.cache
def installed_form() -> tokens.NormalForm:
    composed = "\N{LATIN SMALL LETTER E WITH ACUTE}"
    is_kept = compute.utf8_normalize(pa.array([composed]), "NFC")[0].as_py() == composed
    return "NFC" if is_kept else "NFD"


def _beyond_ascii(ids: StringColumn) -> list[str]:
    if ids.data.max(initial=0) < 0x80:
        return []
    texts = ids.to_arrow()
    return texts.filter(compute.invert(compute.string_is_ascii(texts))).to_pylist()
