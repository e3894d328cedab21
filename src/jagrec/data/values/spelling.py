"""How a column's training files spell its ids, so that other files can be read the same way.

One id may be 00123 or 123, and one UUID may have either letter case. Training takes ids as they are
written and notes their shapes. Later ids of another shape are respelled.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from jagrec.data.values.cells import StringColumn
from jagrec.data.values.tokens import ALL_WORDS, bits_of, words_in
from jagrec.support.jit import array_kernel, inlined

# The shape of a number with no leading zero is its width, and with one _PADDED + its width.
_OTHER, _PADDED, _FRACTION, _FRACTION_WITH_ZEROS, _UUID = 0, 64, 128, 129, 130
UUID_FORMS = "lower", "upper", "mixed", "hex-lower", "hex-upper", "hex-mixed"  # From _UUID on.
_LETTERLESS_UUID = _UUID + len(UUID_FORMS)
_GROUPED = _LETTERLESS_UUID + 1  # As 17,850, 17 850 and 1.017.850 are.
_SHAPES = 256

_DIGIT, _LOWER, _UPPER, _DASH, _POINT, _GAP, _ANY = 1, 2, 4, 8, 16, 32, 64
_CLASSES = np.full(256, _ANY, np.uint8)
for _letters, _class in (b"0123456789", _DIGIT), (b"abcdef", _LOWER), (b"ABCDEF", _UPPER):
    _CLASSES[list(_letters)] = _class
_CLASSES[list(b"-.")] = _DASH, _POINT
_CLASSES[list(b", '")] = _GAP
_ZERO, _MINUS, _FULL_STOP = b"0-."
_POINTED_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")
_NO_SEPARATORS = str.maketrans("", "", ",. '")
_NONE_ODD = np.zeros((1, _SHAPES), bool)

Alternatives = Mapping[str, list[str]]  # The known ids, by their plainest spelling.


@dataclass(frozen=True)
class Spelling:
    """What a column's training files had. The default has seen nothing, and respells nothing."""

    missing_words: list[str] = field(default_factory=list)  # Such as NA, in files with no types.
    value_words: list[str] = field(default_factory=list)  # Those that were values, as typed ones.
    padded_widths: list[int] = field(default_factory=list)  # Of numbers with leading zeros.
    least_width: int | None = None  # Of numbers without.
    has_trailing_zeros: bool = False  # As 1.50 has.
    has_fractions: bool = False
    has_grouped: bool = False  # Numbers with thousands separators.
    uuid_forms: list[str] = field(default_factory=list)
    has_unspelled: bool = False  # Typed numbers or UUIDs.
    has_twins: bool = False  # Two known ids that differ only in spelling, as 012 and 12.

    def kept_words(self, is_typed: bool) -> int:
        """Return the bits of the words such as NA that are values, as they were in training.

        One that training did not see is a value if it is typed, and missing if not.
        """
        missing, values = bits_of(self.missing_words), bits_of(self.value_words)
        return ALL_WORDS & ~(missing & ~values) if is_typed else values & ~missing

    def with_words(self, seen: int, is_typed: bool) -> "Spelling":
        if is_typed:
            return replace(self, value_words=words_in(seen | bits_of(self.value_words)))
        missing = seen & ~self.kept_words(is_typed=False)
        return replace(self, missing_words=words_in(missing | bits_of(self.missing_words)))

    def with_ids(self, ids: StringColumn) -> "Spelling":
        found = shapes_of(ids)[0]
        shapes = np.flatnonzero(np.bincount(found[found != _OTHER])).tolist()
        widths = [shape for shape in (*shapes, self.least_width) if shape and shape < _PADDED]
        padded = {shape - _PADDED for shape in shapes if _PADDED < shape < _FRACTION}
        forms = {UUID_FORMS[shape - _UUID] for shape in shapes if _UUID <= shape < _LETTERLESS_UUID}
        return replace(
            self,
            padded_widths=sorted(padded.union(self.padded_widths)),
            least_width=min(widths, default=None),
            has_trailing_zeros=self.has_trailing_zeros or _FRACTION_WITH_ZEROS in shapes,
            has_fractions=self.has_fractions or not {*shapes}.isdisjoint(range(_FRACTION, _UUID)),
            has_grouped=self.has_grouped or _GROUPED in shapes,
            uuid_forms=sorted(forms.union(self.uuid_forms)),
        )

    @functools.cached_property
    def width(self) -> int | None:
        """The one width that all whole numbers were padded to: 1 if none was padded."""
        if self.has_grouped:
            return None
        if not self.padded_widths:
            return 1 if self.least_width else None
        width, *others = self.padded_widths
        return None if others or (self.least_width or width) < width else width

    @functools.cached_property
    def uuid_form(self) -> str | None:
        """The one form that all UUIDs had."""
        is_one = len(self.uuid_forms) == 1 and "mixed" not in self.uuid_forms[0]
        return self.uuid_forms[0] if is_one else None

    @functools.cached_property
    def irregular_shapes(self) -> np.ndarray:
        """For each shape, whether only the known ids can tell how such an id was spelled."""
        shapes = np.zeros(_SHAPES, bool)
        if self.padded_widths and self.width is None:
            shapes[1 : max(self.padded_widths)] = shapes[_PADDED:_FRACTION] = True
            shapes[_GROUPED] = True
        if self.has_grouped:
            shapes[1:_FRACTION] = shapes[_GROUPED] = True
        shapes[_FRACTION:_UUID] = self.has_trailing_zeros
        shapes[_UUID : _LETTERLESS_UUID + 1] = bool(self.uuid_forms) and self.uuid_form is None
        return shapes

    @functools.cached_property
    def odd_shapes(self) -> np.ndarray:
        """For each shape, whether such an id has to go through `respelled`."""
        shapes = np.zeros(_SHAPES, bool)
        if self.width:
            shapes[1 : self.width] = shapes[_PADDED:_FRACTION] = shapes[_GROUPED] = True
            shapes[_PADDED + self.width] = False
            shapes[_FRACTION:_UUID] = not self.has_fractions
        shapes[_FRACTION_WITH_ZEROS] |= self.has_unspelled
        if self.uuid_form:
            shapes[_UUID:_LETTERLESS_UUID] = True
            shapes[_UUID + UUID_FORMS.index(self.uuid_form)] = False
            shapes[_LETTERLESS_UUID] = self.uuid_form.startswith("hex")
        return shapes | self.irregular_shapes

    def respelled(
        self, text: str, shape: int, is_unspelled: bool, known: Alternatives | None
    ) -> str | None:
        """Return an id of an odd shape as training spelled it, or None if that cannot be told.

        `known` is None where the ids of training are not kept.
        """
        is_fraction = _FRACTION <= shape < _UUID
        should_be_whole = is_fraction and self.width and not self.has_fractions
        if should_be_whole and not is_unspelled and _POINTED_THOUSANDS.fullmatch(text):
            shape, is_fraction = _GROUPED, False
        plain, is_whole = _plainest(text, shape), shape < _FRACTION or shape == _GROUPED
        if not self.irregular_shapes[shape]:
            if not is_whole and not is_fraction:
                assert self.uuid_form is not None
                plain = plain.replace("-", "") if self.uuid_form.startswith("hex") else plain
                return plain.upper() if self.uuid_form.endswith("upper") else plain
            if is_fraction:
                return plain if self.has_unspelled else text
            return plain.zfill(self.width or 1)
        is_new_type = is_unspelled and not self.has_unspelled
        if known is None:
            return None if is_new_type else text
        # As text, version 1.1 is not version 1.10.
        if not is_new_type and (self.has_twins or is_fraction):
            return text
        spelled, *others = known.get(plain) or [plain if is_whole else text]
        return None if others else spelled

    def alternatives(self, known: StringColumn) -> Alternatives:
        """Group the known ids that have an irregular shape by their plainest spelling."""
        found: dict[str, list[str]] = {}
        if self.irregular_shapes.any():
            shapes = shapes_of(known)[0]
            rows = np.flatnonzero(self.irregular_shapes[shapes])
            texts = known[rows].to_list()
            for text, shape in zip(texts, shapes[rows].tolist(), strict=True):
                found.setdefault(_plainest(text, shape), []).append(text)
        return found

    def twins_in(self, known: StringColumn) -> list[str]:
        """Return some whole numbers or UUIDs among the known ids that differ only in spelling."""
        groups = self.alternatives(known).items()
        return next((texts for plain, texts in groups if len(texts) > 1 and "." not in plain), [])


def shapes_of(ids: StringColumn, odd_shapes: np.ndarray = _NONE_ODD) -> tuple[np.ndarray, bool]:
    """Return each id's shape, and whether any is odd by its column's row of `odd_shapes`."""
    shapes = np.empty(len(ids.starts), np.uint8)
    return shapes, _fill_shapes(ids.data, ids.starts, ids.ends, _CLASSES, odd_shapes, shapes)


def _plainest(text: str, shape: int) -> str:
    if shape < _FRACTION:
        return text.lstrip("0") or "0"
    if shape < _UUID:
        return text.rstrip("0").rstrip(".")
    if shape == _GROUPED:
        return text.translate(_NO_SEPARATORS)
    digits = text.replace("-", "").lower()
    return "-".join([digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]])


@inlined
def _count(data: np.ndarray, start: int, end: int, byte: int) -> int:
    count = 0
    for k in range(start, end):
        count += data[k] == byte
    return count


@inlined
def _is_grouped(data: np.ndarray, start: int, end: int) -> bool:
    """Whether one separator comes before each three digits."""
    if end - start < 5 or (end - start) % 4 == 0 or data[start] == _ZERO:
        return False
    separator = data[end - 4]
    for k in range(start, end):
        is_digit = _ZERO <= data[k] <= _ZERO + 9
        if (is_digit or data[k] != separator) if (end - k) % 4 == 0 else not is_digit:
            return False
    return True


@inlined
def _shape_of(data: np.ndarray, start: int, end: int, classes: int) -> int:
    width = end - start
    if classes == _DIGIT:
        is_padded = data[start] == _ZERO and width > 1
        return width + _PADDED * is_padded
    may_be_grouped = classes == _DIGIT | _GAP or (classes == _DIGIT | _POINT and width > 8)
    if may_be_grouped and _is_grouped(data, start, end):
        return _GROUPED
    if classes & ~_DASH == _DIGIT | _POINT:
        first = start + (data[start] == _MINUS)
        is_number = _count(data, first, end, _FULL_STOP) + _count(data, first, end, _MINUS) == 1
        if is_number and data[first] != _FULL_STOP and data[end - 1] != _FULL_STOP:
            return _FRACTION_WITH_ZEROS if data[end - 1] == _ZERO else _FRACTION
        return _OTHER
    if (width != 32 and width != 36) or classes & (_POINT | _GAP | _ANY):
        return _OTHER
    case = (classes & (_LOWER | _UPPER)) // _LOWER - 1
    if width == 32:
        return _OTHER if classes & _DASH else _UUID + 3 + case
    for place in 8, 13, 18, 23:
        if data[start + place] != _MINUS:
            return _OTHER
    if _count(data, start, end, _MINUS) != 4:
        return _OTHER
    return _UUID + case if case >= 0 else _LETTERLESS_UUID


@array_kernel("uint8[] int64[] int64[] uint8[] boolean[,] uint8[]!")
def _fill_shapes(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    byte_classes: np.ndarray,
    odd_shapes: np.ndarray,
    shapes: np.ndarray,
) -> bool:
    run, is_any_odd = len(starts) // len(odd_shapes), False
    for column in range(len(odd_shapes)):
        for i in range(column * run, (column + 1) * run):
            start, end, classes, shape = starts[i], ends[i], 0, _OTHER
            if end - start <= 8 and start + 8 <= len(data):  # A fixed count needs no branch.
                for k in range(8):
                    classes |= byte_classes[data[np.uint64(start + k)]] * (k < end - start)
            elif end - start < _PADDED:
                for k in range(start, end):
                    classes |= byte_classes[data[np.uint64(k)]]
            if classes & (_LOWER | _UPPER | _ANY) == 0 or end - start >= 32:
                shape = _shape_of(data, start, end, classes)
            shapes[i] = shape
            is_any_odd |= odd_shapes[column, shape]
    return is_any_odd
