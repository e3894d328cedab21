"""Numbers: typed, or as text with a decimal point or comma and perhaps thousands separators."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jagrec.data.values.cells import StringColumn
from jagrec.data.values.tokens import matches
from jagrec.support.jit import array_kernel, inlined, word_at

MISSING, WHOLE, FRACTION, TEXT, AMBIGUOUS = range(5)  # TEXT is anything that is not a number.
_GROUPED = 5  # Only digits and separators, but no plain number.

_POINT, _COMMA, _ZERO, _NINE, _MINUS, _PLUS, _E = b".,09-+e"
_GAPS = r"' \x{a0}\x{202f}"
_SPELLINGS = {
    mark: rf"^[+-]?([1-9]\d{{0,2}}([{other}{_GAPS}]\d{{3}})+|\d+)([{mark}]\d+)?$"
    for mark, other in (".,", ",.")
}
_POWERS = 10.0 ** np.arange(309)
_U, _EACH = np.uint64, np.uint64(0x0101010101010101)  # A 1 in each byte.
_NAN_UNLESS = np.array([np.nan, 0])
_LARGEST = 1e38  # Within float32.


class Numbers(NamedTuple):
    values: np.ndarray  # float64; NaN unless the kind is WHOLE or FRACTION
    kinds: np.ndarray  # uint8

    def has(self, kind: int) -> bool:
        return kind in self.kinds.tobytes()  # For a few values, NumPy takes ten times as long.


def typed_numbers(values: np.ndarray, were_float32: bool = False) -> Numbers:
    """Classify float64 values, which it changes to those that their text would give."""
    kinds = np.empty(len(values), np.uint8)
    _classify(values, were_float32, _POWERS, kinds)
    return Numbers(values, kinds)


def parse_numbers(cells: StringColumn, decimal_mark: str | None) -> Numbers:
    """Parse cleaned text. Under the mark "?", 1.234 and 1,234 are AMBIGUOUS; 1.5 and 1,5 are not.

    With no mark, 1.234 has a point. So that two cells never disagree, 1,5 is then AMBIGUOUS.
    """
    values, kinds, has_grouped = _scanned(cells, decimal_mark)
    if has_grouped:
        rows = np.flatnonzero(kinds == _GROUPED)
        texts = cells[rows].to_arrow()
        found = _spelled(texts, ".")
        is_ambiguous = np.zeros(len(rows), bool)
        if decimal_mark != ".":
            with_comma = _spelled(texts, ",")
            if decimal_mark == "?":
                is_ambiguous = np.abs(found - with_comma) > 0
            elif decimal_mark is None:
                is_ambiguous = (found != with_comma) & ~np.isnan(with_comma)
            found = np.where(np.isnan(with_comma), found, with_comma)
        values[rows] = np.where(is_ambiguous, np.nan, found)
        conditions = [is_ambiguous, np.isnan(found), found % 1 == 0]
        kinds[rows] = np.select(conditions, [AMBIGUOUS, TEXT, WHOLE], FRACTION)
    return Numbers(values, kinds)


def decimal_marks_in(texts: pa.Array) -> set[str]:
    """Return the marks that some cell proves, by being a number with only one of them."""
    point, comma = (matches(texts, _SPELLINGS[mark]) for mark in ".,")
    return {mark for mark, only in {".": point > comma, ",": comma > point}.items() if only.any()}


def _spelled(texts: pa.Array, mark: str) -> np.ndarray:
    plain = compute.replace_substring_regex(texts, rf"[^\d{mark}+-]", "")
    values = _scanned(StringColumn.from_arrow(plain), mark)[0]
    return np.where(matches(texts, _SPELLINGS[mark]), values, np.nan)


def _scanned(cells: StringColumn, decimal_mark: str | None) -> tuple[np.ndarray, np.ndarray, bool]:
    values, kinds = np.empty(len(cells)), np.empty(len(cells), np.uint8)
    mark, doubts_thousands = _COMMA if decimal_mark == "," else _POINT, decimal_mark == "?"
    spans = cells.data, cells.starts, cells.ends
    return values, kinds, _scan(*spans, mark, doubts_thousands, _POWERS, values, kinds)


@inlined
def _with_fewest_decimals(value: float, powers: np.ndarray) -> float:
    """Return a float32 as it prints: 0.7, as a CSV or a threshold has it, not 0.699999988."""
    for decimals in range(1, len(powers)):
        rounded = np.rint(value * powers[decimals]) / powers[decimals]
        if np.float32(rounded) == np.float32(value):
            return rounded
    return value


@inlined
def _short_whole(data: np.ndarray, at: int, end: int) -> int:
    """Return the number that up to 8 digits make, or -1. It takes no branch, and all at once."""
    half = _U(4 * (8 - (end - at)))  # A shift by 64 is undefined.
    digits = (word_at(data, at) ^ _EACH * _U(_ZERO)) << half << half
    is_other = (digits | digits + _EACH * _U(6)) & _EACH * _U(0xF0)
    pairs = (digits * _U(10) + (digits >> _U(8))) & _U(0x00FF00FF00FF00FF)
    fours = (pairs * _U(100) + (pairs >> _U(16))) & _U(0x0000FFFF0000FFFF)
    whole = np.int64((fours * _U(10_000) + (fours >> _U(32))) & _U(0xFFFFFFFF))
    return -1 if is_other else whole  # type: ignore[return-value]


@array_kernel("float64[]! boolean float64[] uint8[]!")
def _classify(
    values: np.ndarray, were_float32: bool, powers: np.ndarray, kinds: np.ndarray
) -> None:
    for i in range(len(values)):
        value = values[i] + 0.0  # Without the sign of -0.
        if not abs(value) < _LARGEST:
            value, kinds[i] = np.nan, MISSING if np.isnan(value) else TEXT
        elif value == np.floor(value):
            kinds[i] = WHOLE
        else:
            value = _with_fewest_decimals(value, powers) if were_float32 else value
            kinds[i] = FRACTION
        values[i] = value


@array_kernel("uint8[] int64[] int64[] int64 boolean float64[] float64[]! uint8[]!")
def _scan(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    mark: int,
    doubts_thousands: bool,
    powers: np.ndarray,
    values: np.ndarray,
    kinds: np.ndarray,
) -> bool:
    has_grouped = False
    for i in range(len(starts)):
        at, end = starts[i], ends[i]
        if end - at <= 8 and at + 8 <= len(data):
            whole = _short_whole(data, at, end)
            if whole >= 0:
                values[i], kinds[i] = whole + _NAN_UNLESS[int(at < end)], WHOLE * (at < end)
                continue
        values[i], kinds[i] = np.nan, MISSING if at == end else TEXT
        if at == end:
            continue
        sign = -1.0 if data[at] == _MINUS else 1.0
        at += data[at] == _MINUS or data[at] == _PLUS
        mantissa = exponent = digits = 0
        decimals = -1
        while at < end:
            byte = data[np.uint64(at)]
            if _ZERO <= byte <= _NINE:
                is_kept = mantissa < 10**17
                mantissa = mantissa * 10 + (byte - _ZERO) if is_kept else mantissa
                exponent += (decimals < 0) - is_kept
                decimals += decimals >= 0
                digits += 1
            elif byte == mark and decimals < 0:
                decimals = 0
            else:
                break
            at += 1
        if not digits:
            continue
        if at + 1 < end and data[at] | 32 == _E:
            power, is_negative = 0, data[at + 1] == _MINUS
            first = at = at + 1 + (is_negative or data[at + 1] == _PLUS)
            while at < end and _ZERO <= data[at] <= _NINE and power < 1000:
                power = power * 10 + (data[at] - _ZERO)
                at += 1
            if at < end or at == first:
                continue
            exponent += -power if is_negative else power
        if at < end or (doubts_thousands and decimals == 3):
            while at < end and (data[at] <= _NINE or data[at] >= 0x80):
                at += 1
            if at == end:
                kinds[i], has_grouped = _GROUPED, True
            continue
        scale = powers[min(abs(exponent), len(powers) - 1)]
        value = mantissa / scale if exponent < 0 else mantissa * scale
        if value < _LARGEST:
            values[i], kinds[i] = sign * value, WHOLE if value == np.floor(value) else FRACTION
    return has_grouped
