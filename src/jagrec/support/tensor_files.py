"""Read a safetensors file, or write one piece by piece, which the library cannot."""

import contextlib
import json
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors.torch import load_file
from torch import Tensor

from jagrec.support.files.switching import LOCKS_OPEN_FILES

_FLOATS = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_FLOAT8S = {torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"}
_SIGNED = {torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"}
_UNSIGNED = {torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8"}
_DTYPES = _FLOATS | _FLOAT8S | _SIGNED | _UNSIGNED | {torch.bool: "BOOL", torch.complex64: "C64"}


def read(path: Path) -> dict[str, Tensor]:
    """Map a file's tensors. Where a mapped file could not be replaced, copy them into memory."""
    mapped = load_file(path)
    return {name: t.clone() for name, t in mapped.items()} if LOCKS_OPEN_FILES else mapped


def widest_first(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Sort tensors by element size, so that each is aligned and can be mapped into memory."""
    return dict(sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0])))


@contextlib.contextmanager
def writing(path: Path, tensors: Mapping[str, Tensor]) -> Iterator[BinaryIO]:
    """Writes the header. The caller has to `write` the values, in the order of `tensors`."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        if tensor.dtype not in _DTYPES or tensor.layout is not torch.strided:
            raise TypeError(f"'{name}' cannot be saved: it is {tensor.dtype}, {tensor.layout}.")
        offsets, end = [end, end + tensor.nbytes], end + tensor.nbytes
        header[name] = {
            "dtype": _DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        yield file
        assert file.tell() == 8 + len(text) + end
        file.flush()
        os.fsync(file.fileno())


def write(file: BinaryIO, values: Tensor) -> int:
    """Append a tensor's values, or a part of them, and return their CRC-32."""
    flat = values.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    data = flat.view(torch.uint8).numpy().data if len(flat) else b""
    file.write(data)
    return zlib.crc32(data)
