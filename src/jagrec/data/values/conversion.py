"""Values with types, from Arrow, JSON or Python, as text. So any format gives the same model."""

import datetime
import decimal
import uuid
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from jagrec.data.values.cells import ITEM_MARK, StringColumn
from jagrec.data.values.tokens import LARGEST_EXACT_FLOAT, LARGEST_UNROUNDED
from jagrec.support.errors import InputError

_TEXT = pa.large_string()
_UUID_BYTES, _MOST_DIGITS = 16, 80
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_NULL_OBJECTS = "nan", "NaN", "NaT", "<NA>"  # As NumPy's, pandas' and Decimal's print.


class JsonInteger(str):
    """A number of JSON as it was written."""

    __slots__ = ()


class JsonFraction(str):
    """Likewise, with a point or an exponent."""

    __slots__ = ()


_EXACT_TEXTS = frozenset([str, JsonInteger])
_TEXTS = _EXACT_TEXTS | {JsonFraction}


class Style(NamedTuple):
    """How values are written that have more than one usual text."""

    # Whether a number or a time has one text, whatever its type and the libraries' versions. Ids
    # need that. Quantities do not, and Arrow writes them faster.
    is_exact: bool = False
    uuids_as_text: bool = True  # Or else as their 16 bytes.
    bytes_as_uuids: bool = True  # Of 16 bytes that are no text.


FOR_QUANTITIES, FOR_IDS = Style(), Style(is_exact=True)


@dataclass(frozen=True)
class TypedColumn:
    """A column's values. If `rows` is given, the values are those of these rows alone."""

    values: pa.Array | Sequence[Any]
    count: int
    rows: Sequence[int] | None = None

    def cells(self) -> StringColumn:
        """For all rows."""
        return self.spread(self.texts(FOR_QUANTITIES))

    def texts(self, style: Style) -> StringColumn:
        """For each value."""
        convert = cells_in if isinstance(self.values, pa.Array) else cells_of
        return convert(self.values, style)

    def rows_of(self, places: np.ndarray) -> np.ndarray:
        """The rows of some of the values."""
        return places if self.rows is None else np.array(self.rows, np.int64)[places]

    def spread(self, cells: StringColumn) -> StringColumn:
        """A cell for each row, from one for each value."""
        if len(cells) == self.count:
            return cells
        starts, ends = np.zeros((2, self.count), np.int64)
        rows = np.array(self.rows, np.int64)
        starts[rows], ends[rows] = cells.starts, cells.ends
        return StringColumn(cells.data, starts, ends, is_typed=cells.is_typed)

    def are_unspelled(self) -> np.ndarray:
        """Which values are numbers or UUIDs, whose type holds no leading zeros or letter case."""
        if not isinstance(self.values, pa.Array):
            return np.array(list(map(_is_unspelled, self.values)), bool)
        return np.full(self.count, self.has_unspelled())

    def has_unspelled(self) -> bool:
        if not isinstance(self.values, pa.Array):
            return {*map(type, self.values)} != {str} and any(map(_is_unspelled, self.values))
        kind = self.values.type
        while hasattr(kind, "value_type"):
            kind = kind.value_type
        is_number = pa.types.is_integer(kind) or _is_fractional(kind)
        return is_number or _is_uuid(kind) or kind == pa.binary(_UUID_BYTES)

    def has_fractions(self) -> bool:
        if isinstance(self.values, pa.Array):
            return _is_fractional(self.values.type)
        kinds = JsonFraction | float | np.floating | decimal.Decimal
        return any(isinstance(value, kinds) and value == value for value in self.values)


def _is_fractional(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _is_unspelled(value: Any) -> bool:
    if isinstance(value, str):
        return isinstance(value, JsonInteger | JsonFraction)
    if isinstance(value, bytes):
        return _holds_a_uuid(value)
    if isinstance(value, list | tuple | Set):
        return any(map(_is_unspelled, value))
    if isinstance(value, np.ndarray):
        return _is_unspelled(value.tolist())
    return value is not None and (type(value) is not float or value == value)


def cells_in(array: pa.Array, style: Style = FOR_QUANTITIES) -> StringColumn:
    try:
        return StringColumn.of(_texts(array, style), is_typed=True)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # Maps, or bytes that are no text.
        return cells_of(array.to_pylist(), style)


def cells_of(values: Iterable[Any], style: Style = FOR_QUANTITIES) -> StringColumn:
    ready = _EXACT_TEXTS if style.is_exact else _TEXTS
    try:
        texts = [value if type(value) in ready else _text_of(value, style) for value in values]
    except RecursionError:
        raise InputError("a cell is nested too deeply, or holds itself.") from None
    return StringColumn.of(texts, is_typed=True)


def _texts(array: pa.Array, style: Style) -> pa.Array:
    kind = array.type
    if pa.types.is_dictionary(kind):
        return _texts(array.dictionary_decode(), style)
    if pa.types.is_floating(kind):
        return _float_texts(array, style)
    if pa.types.is_timestamp(kind) or pa.types.is_time(kind):
        is_zoned = pa.types.is_timestamp(kind) and kind.tz
        texts = (array.cast(pa.timestamp(kind.unit)) if is_zoned else array).cast(_TEXT)
        has_fraction = style.is_exact and kind.unit != "s"
        return compute.ascii_rtrim(compute.ascii_rtrim(texts, "0"), ".") if has_fraction else texts
    if pa.types.is_decimal(kind) and style.is_exact:
        try:
            return array.cast(pa.int64()).cast(_TEXT)
        except pa.ArrowInvalid:  # They have fractions, or too many digits.
            return _by_python(array, style)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lengths = compute.list_value_length(array).fill_null(0).to_numpy()
        items = _texts(array.flatten(), style).fill_null("")
        lists = pa.LargeListArray.from_arrays(np.r_[0, lengths.cumsum(dtype=np.int64)], items)
        mark, nothing = pa.scalar(ITEM_MARK, _TEXT), pa.scalar("", _TEXT)
        joined = compute.binary_join_element_wise(nothing, compute.binary_join(lists, mark), mark)
        return compute.if_else(array.is_valid(), joined, nothing)
    if _is_uuid(kind):
        return _uuid_texts(array.storage) if style.uuids_as_text else _by_python(array, style)
    if kind == pa.binary(_UUID_BYTES) and style.bytes_as_uuids:
        octets = _octets(array)
        is_text = ((octets >= 0x20) & (octets < 0x7F)).all(axis=1)
        return _by_python(array, style) if is_text.any() else _uuid_texts(array)
    if kind in (pa.binary(), pa.large_binary()) and style.bytes_as_uuids:
        has_uuids = compute.any(compute.equal(compute.binary_length(array), _UUID_BYTES)).as_py()
        return _by_python(array, style) if has_uuids else array.cast(_TEXT)
    return array.cast(_TEXT)


def _by_python(array: pa.Array, style: Style) -> pa.Array:
    return cells_of(array.to_pylist(), style).to_arrow()


def _float_texts(array: pa.Array, style: Style) -> pa.Array:
    """Arrow would write the id 10000000000.0 as 1e+10. NaN is missing."""
    values = array.to_numpy(zero_copy_only=False)
    wide = values.astype(np.float64)
    is_whole = (np.abs(wide) <= LARGEST_EXACT_FLOAT) & (wide == np.floor(wide))
    is_missing = np.isnan(wide)
    whole = pa.array(np.where(is_whole, wide, 0).astype(np.int64), mask=is_missing).cast(_TEXT)
    if (is_whole | is_missing).all():
        return whole
    if style.is_exact:
        distinct, places = np.unique(np.where(is_whole, 0, values), return_inverse=True)
        others = cells_of(distinct, style)[places].to_arrow()
    else:
        others = array.cast(_TEXT)
    return compute.if_else(is_whole | is_missing, whole, others)


def _is_uuid(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.BaseExtensionType) and kind.extension_name == "arrow.uuid"


def _octets(array: pa.Array) -> np.ndarray:
    """[n, 16]"""
    data = np.frombuffer(array.buffers()[1] or b"", np.uint8)
    first = array.offset * _UUID_BYTES
    return data[first : first + len(array) * _UUID_BYTES].reshape(-1, _UUID_BYTES)


def _uuid_texts(array: pa.Array) -> pa.Array:
    octets = _octets(array)
    digits = _HEX_DIGITS[np.stack([octets >> 4, octets & 15], axis=2).reshape(-1, 32)]
    texts = np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1)
    cells = StringColumn.between(
        texts.ravel(), np.arange(len(array) + 1, dtype=np.int64) * texts.shape[1]
    )
    return compute.if_else(array.is_valid(), cells.to_arrow(), pa.scalar("", _TEXT))


def _text_of(value: Any, style: Style) -> str:
    if value is None:
        return ""
    if type(value) is int:
        return str(value)
    if isinstance(value, float | np.floating):
        return _float_text(value, style)
    if isinstance(value, str):
        return _json_number_text(value) if style.is_exact and type(value) is JsonFraction else value
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, bytes):
        is_uuid = style.bytes_as_uuids and _holds_a_uuid(value)
        return str(uuid.UUID(bytes=value)) if is_uuid else value.decode(errors="backslashreplace")
    if isinstance(value, uuid.UUID) and not style.uuids_as_text:
        return value.bytes.decode(errors="backslashreplace")
    if isinstance(value, np.ndarray) and not value.ndim:
        return _text_of(value[()], style)
    if isinstance(value, np.ndarray | Sequence | Set):
        items = [_text_of(item, style).replace(ITEM_MARK, " ") for item in value]
        return ITEM_MARK + ITEM_MARK.join(sorted(items) if isinstance(value, Set) else items)
    if hasattr(value, "tolist") and not isinstance(value, np.generic):  # A tensor, or a series.
        return _text_of(value.tolist(), style)
    if " at 0x" in (text := str(value)):
        raise InputError(f"a cell is a {type(value).__name__}, and no number, text, time or list.")
    if text in _NULL_OBJECTS:
        return ""
    if style.is_exact and isinstance(value, decimal.Decimal):
        return _decimal_text(value)
    if style.is_exact and isinstance(value, datetime.datetime | datetime.time | np.datetime64):
        return _time_text(value)
    return text


def _float_text(value: float | np.floating, style: Style) -> str:
    if value != value:
        return ""
    is_exact = -LARGEST_EXACT_FLOAT <= value <= LARGEST_EXACT_FLOAT
    if is_exact and not value % 1:
        return str(int(value))
    text = str(value)
    if not style.is_exact or (is_exact and type(value) is float and "e" not in text):
        return text
    number = decimal.Decimal(np.format_float_scientific(value))  # The fewest digits that give it.
    return _decimal_text(number) if is_exact else f"{number:e}"  # The exponent says it is rounded.


def _json_number_text(text: str) -> str:
    try:
        number = decimal.Decimal(text)
    except decimal.InvalidOperation:  # Its exponent is too large.
        return text
    may_be_rounded = "e" in text.lower() and number.copy_abs() >= LARGEST_UNROUNDED
    return f"{number:e}" if may_be_rounded else _decimal_text(number)


def _decimal_text(number: decimal.Decimal) -> str:
    """With no exponent, and no zeros at the end of a fraction."""
    if not number:
        return "0"
    if abs(number.adjusted()) > _MOST_DIGITS:
        return f"{number:e}"
    text = f"{number:f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def _time_text(value: datetime.datetime | datetime.time | np.datetime64) -> str:
    """In UTC, with no zeros at the end of a fraction."""
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    text = str(value).replace("T", " ")
    return text.rstrip("0").rstrip(".") if "." in text else text


def _holds_a_uuid(value: bytes) -> bool:
    return len(value) == _UUID_BYTES and not value.decode(errors="surrogateescape").isprintable()
