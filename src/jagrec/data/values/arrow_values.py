"""Columns of Arrow data, from Parquet and data frames."""

import contextlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyarrow import compute, types

from jagrec.data.values.base import AS_WRITTEN, Items, Style, Values
from jagrec.data.values.cells import StringColumn
from jagrec.data.values.numbers import MISSING, TEXT, Numbers, typed_numbers
from jagrec.data.values.python_values import UUID_BYTES, PythonValues
from jagrec.data.values.tokens import LARGEST_EXACT_FLOAT

_STRING = pa.large_string()
_BYTES = pa.binary(), pa.large_binary()


class ArrowValues(Values):
    def __init__(self, array: pa.Array) -> None:
        self.original, self.array = array, _simplified(array)
        self.type = self.array.type

    @staticmethod
    def concatenated(parts: Sequence["ArrowValues"]) -> "ArrowValues":
        """Return short columns of one type, end to end."""
        arrays = [part.array for part in parts]
        if types.is_dictionary(parts[0].type):  # Merged, they may be huge or overflow the indices.
            arrays = [array.dictionary_decode() for array in arrays]
        return ArrowValues(pa.concat_arrays(arrays))

    def __len__(self) -> int:
        return len(self.array)

    def take(self, rows: np.ndarray) -> Values:
        try:
            return ArrowValues(self.array.take(rows))
        except pa.ArrowNotImplementedError:  # As for lists of string views.
            return PythonValues([self.array[row].as_py() for row in rows.tolist()])

    def texts(self, style: Style = AS_WRITTEN) -> StringColumn:
        if types.is_dictionary(self.type):
            values, indices = self.distinct()
            assert indices is not None
            return values.texts(style)[indices]
        with contextlib.suppress(pa.ArrowNotImplementedError, pa.ArrowInvalid):
            if (texts := _strings(self.array, style)) is not None:
                cells = StringColumn.from_arrow(texts)
                cells.is_plain = types.is_integer(self.type)
                return cells
        is_float = types.is_floating(self.type)  # Python has no float32.
        objects = list(self._numpy()) if is_float else self.array.to_pylist()
        return PythonValues(objects).texts(style)

    def numbers(self, decimal_mark: str | None) -> Numbers:
        if self._is_number:
            is_float32 = types.is_floating(self.type) and self.type.bit_width < 64
            return typed_numbers(self._numpy().astype(np.float64), is_float32)
        if types.is_boolean(self.type):
            kinds = np.where(_are_valid(self.array), TEXT, MISSING).astype(np.uint8)
            return Numbers(np.full(len(self), np.nan), kinds)
        # Arrow's own cast of a decimal may miss the nearest float, and so a threshold.
        return super().numbers("." if types.is_decimal(self.type) else decimal_mark)

    def seconds(self) -> np.ndarray | None:
        if not (types.is_timestamp(self.type) or types.is_date(self.type)):
            return None
        elapsed = self._numpy().astype("datetime64[us]") - np.datetime64(0, "us")
        return elapsed / np.timedelta64(1, "s")

    def flattened(self) -> Items | None:
        if not _is_list(self.type):
            is_other_list = self.type.num_fields and not types.is_struct(self.type)  # As maps are.
            return PythonValues(self.array.to_pylist()).flattened() if is_other_list else None
        items, rows = self.array, np.arange(len(self))
        while _is_list(items.type):
            rows = rows.repeat(compute.list_value_length(items).fill_null(0).to_numpy())
            items = items.flatten()
        return Items(ArrowValues(items), rows, _are_valid(self.array))

    def distinct(self) -> tuple[Values, np.ndarray | None]:
        is_dictionary = types.is_dictionary(self.type)
        is_hashed = self._is_number or types.is_boolean(self.type) or types.is_temporal(self.type)
        if not is_dictionary and not is_hashed:
            return self, None
        encoded = (self.array.indices if is_dictionary else self.array).dictionary_encode("encode")
        used = encoded.dictionary
        values = self.array.dictionary.take(used) if is_dictionary else used
        return ArrowValues(values), encoded.indices.to_numpy()

    def integer_keys(self) -> np.ndarray | None:
        if types.is_integer(self.type):
            return self.array.drop_null().to_numpy().astype(np.int64)
        values = self._numpy().astype(np.float64) if self._is_number else self.seconds()
        if values is None:
            return None
        values = values[~np.isnan(values)]
        is_whole = _are_whole(values)
        return np.where(is_whole, np.where(is_whole, values, 0).astype(int), values.view(np.int64))

    def are_unspelled(self) -> np.ndarray:
        is_uuid = _is_uuid(self.type) or self.type == pa.binary(UUID_BYTES)
        return np.full(len(self), self._is_number or types.is_decimal(self.type) or is_uuid)

    @property
    def _is_number(self) -> bool:
        return types.is_integer(self.type) or types.is_floating(self.type)

    def _numpy(self) -> np.ndarray:
        """Return the values, with NaN or NaT for a null."""
        return self.array.to_numpy(zero_copy_only=False)


def _simplified(array: pa.Array) -> pa.Array:
    """Return the array in a type that Arrow's functions take. Only strings keep a dictionary."""
    kind = array.type
    if isinstance(array, pa.ExtensionArray) and not _is_uuid(kind):
        return _simplified(array.storage)
    if types.is_dictionary(kind):
        values = _simplified(array.dictionary)
        if values.type not in (pa.string(), _STRING, *_BYTES):
            return values.take(array.indices)
        return pa.DictionaryArray.from_arrays(array.indices, values, safe=False)
    if types.is_float16(kind):
        return array.cast(pa.float32())
    if types.is_string_view(kind) or types.is_binary_view(kind):
        plain = _STRING if types.is_string_view(kind) else pa.large_binary()
        try:
            return array.cast(plain)
        except pa.ArrowNotImplementedError:  # Before pyarrow 18.
            return pa.array(array.to_pylist(), plain)
    return array


def _strings(array: pa.Array, style: Style) -> pa.Array | None:
    """Return the values as strings, or None if only Python writes them in this style."""
    kind = array.type
    if types.is_floating(kind):  # Arrow would write the id 10000000000.0 as 1e+10.
        values = array.to_numpy(zero_copy_only=False).astype(np.float64)
        is_whole, is_missing = _are_whole(values), np.isnan(values)
        whole = pa.array(np.where(is_whole, values, 0).astype(np.int64), mask=is_missing)
        if (is_whole | is_missing).all():
            return whole.cast(_STRING)
        if style.is_exact:
            return None
        return compute.if_else(is_whole | is_missing, whole.cast(_STRING), array.cast(_STRING))
    if types.is_timestamp(kind) or types.is_time(kind):
        is_zoned = types.is_timestamp(kind) and kind.tz
        times = (array.cast(pa.timestamp(kind.unit)) if is_zoned else array).cast(_STRING)
        has_fraction = style.is_exact and kind.unit != "s"
        return compute.ascii_rtrim(compute.ascii_rtrim(times, "0"), ".") if has_fraction else times
    if types.is_decimal(kind) and style.is_exact:
        return array.cast(pa.int64()).cast(_STRING)
    if _is_uuid(kind):
        return _uuid_strings(array.storage) if style.uuids_as_text else None
    if kind == pa.binary(UUID_BYTES) and style.bytes_as_uuids:
        octets = _octets(array)
        is_text = ((octets >= 0x20) & (octets < 0x7F)).all(axis=1)
        return None if is_text.any() else _uuid_strings(array)
    if kind in _BYTES and style.bytes_as_uuids:
        has_uuids = compute.any(compute.equal(compute.binary_length(array), UUID_BYTES)).as_py()
        return None if has_uuids else array.cast(_STRING)
    return None if kind.num_fields else array.cast(_STRING)


def _uuid_strings(array: pa.Array) -> pa.Array:
    digits = np.frombuffer(_octets(array).tobytes().hex().encode(), np.uint8).reshape(-1, 32)
    texts = np.ascontiguousarray(np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1))
    return pa.array(texts.view("S36").ravel(), mask=~_are_valid(array))


def _octets(array: pa.Array) -> np.ndarray:
    """Return the bytes of UUIDs, [n, 16]."""
    data = np.frombuffer(array.buffers()[1] or b"", np.uint8)
    first = array.offset * UUID_BYTES
    return data[first : first + len(array) * UUID_BYTES].reshape(-1, UUID_BYTES)


def _are_whole(values: np.ndarray) -> np.ndarray:
    return (np.abs(values) <= LARGEST_EXACT_FLOAT) & (values == np.floor(values))


def _are_valid(array: pa.Array) -> np.ndarray:
    return array.is_valid().to_numpy(zero_copy_only=False)


def _is_list(kind: pa.DataType) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _is_uuid(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.BaseExtensionType) and kind.extension_name == "arrow.uuid"
