"""Read the state of TorchRec's quantized collections."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jagrec.kernels.packed import TAIL_BYTES
from jagrec.tables.configs import BITS, TableConfig

_ALIGNMENT = 16
_TYPES = ("FP32", "FP16", "INT8", "INT4", "INT2", "BF16")  # By FBGEMM's numbers.


def pop_kernel_buffers(state: dict[str, Any], prefix: str, configs: Sequence[TableConfig]) -> bool:
    """Remove FBGEMM's own buffers, check the tables by them, and return whether it had any."""
    buffers = {key: state.pop(key) for key in list(state) if key.startswith(f"{prefix}tbes.")}
    kernels = [key.removesuffix("D_offsets") for key in buffers if key.endswith(".D_offsets")]
    found = [
        f"{dim} {dict(enumerate(_TYPES)).get(number)}"
        for kernel in kernels
        for dim, number in zip(
            buffers[f"{kernel}D_offsets"].diff().tolist(),
            buffers[f"{kernel}weights_tys"].tolist(),
            strict=True,
        )
    ]
    wanted = [f"{c.embedding_dim} {c.data_type.value}" for c in configs for _ in c.feature_names]
    if kernels and (found != wanted if len(kernels) == 1 else sorted(found) != sorted(wanted)):
        raise ValueError(
            f"the state's features have rows of {', '.join(found)}, and the collection's have "
            f"{', '.join(wanted)}. Declare the tables as they were saved."
        )
    return bool(kernels)


def in_our_layout(found: Tensor, config: TableConfig, like: Tensor, is_torchrecs: bool) -> Tensor:
    """Return a saved table in jagrec's layout, if it is in TorchRec's.

    That has padded rows of bytes, with scale and bias first; and below 8 bits, a wrapper tensor.
    """
    if found.dtype is not torch.uint8 or found.dim() != 2:
        return found
    rows, width = getattr(found, "elem", found), like.size(1) * like.element_size()
    padded = -(-width // _ALIGNMENT) * _ALIGNMENT
    if not (is_torchrecs or rows is not found or rows.size(1) == padded != width):
        return found
    bits = 8 * rows.size(1) // found.size(1)
    if rows.size(1) != padded or bits != BITS.get(config.data_type, 8):
        raise ValueError(
            f"table '{config.name}' has rows of {config.embedding_dim} {config.data_type.value}, "
            "and the state has others. Declare the table as it was saved."
        )
    rows = rows[:, :width]
    if config.data_type in BITS:
        return rows.roll(-TAIL_BYTES, 1)
    return rows.contiguous().view(like.dtype)
