"""Dense layers and the dot interaction, for float32 on a CPU. Numba is imported at first use."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jagrec.kernels.memory import Recycler
from jagrec.machine import system
from jagrec.support import torch_compat

# Below this many multiplications, a call's overhead outweighs what anything here saves.
LARGE_PRODUCT = 1 << 22
_COST_OF_TORCHS_TRANSPOSE = 8  # In times that of the kernel's.
_NOTHING = torch.empty(0, device="cpu")
_recycler = Recycler(most_spare=48)  # Three for each layer of a deep model.


def prefers_onednn() -> bool:
    """Whether oneDNN is the faster: MKL, which torch.mm calls, leaves AVX-512 unused on AMD."""
    return bool(torch.backends.mkldnn.enabled) and _mkl_is_held_back()


def product(left: Tensor, right: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """left @ right + bias, and then perhaps ReLU. Either matrix may be a transposed view."""
    rows, columns = left.size(0), right.size(1)
    if left.is_contiguous() and _takes_onednn(left.numel() * columns):
        # Its own ReLU would turn a NaN into 0.
        out = torch_compat.onednn_linear(left, right.t(), bias)
    elif bias is None:
        out = torch.mm(left, right, out=_empty(rows, columns))
    else:
        out = torch.addmm(bias, left, right, out=_empty(rows, columns))
    return out.relu_() if relu else out


def linear_gradients(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    output: Tensor | None,
    needed: Sequence[bool],
    may_overwrite: bool = False,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of the input, weight and bias that are `needed`. `output` is a ReLU's."""
    from jagrec.kernels.cpu import linear

    gradient, (rows, width) = gradient.contiguous(), gradient.shape
    masked = gradient if output is None or may_overwrite else _empty(rows, width)
    # oneDNN takes no transposed view on the left, so one of the two has to be transposed.
    transposes = needed[1] and _takes_onednn(rows * weight.numel())
    transposes_input = transposes and input.size(1) * _COST_OF_TORCHS_TRANSPOSE < width
    transposed = _empty(width, rows) if transposes and not transposes_input else _NOTHING
    sums = _empty(-(-rows // linear.BLOCK_ROWS), width)
    passed = _NOTHING if output is None else output.contiguous()
    linear.finish_gradient(gradient, passed, masked, transposed, sums)
    to_weight = None
    if transposes_input:
        to_weight = product(input.t().contiguous(), masked).t().contiguous()
    elif needed[1]:
        to_weight = product(transposed if transposes else masked.t(), input.contiguous())
    to_bias = sums.sum(0) if needed[2] else None
    return product(masked, weight) if needed[0] else None, to_weight, to_bias


def interact(dense: Tensor, sparse: Tensor) -> Tensor:
    """[batch, dim] and [batch, count, dim] -> `dense`, then the dot product of each pair."""
    from jagrec.kernels.cpu import interaction

    samples, count, dim = sparse.shape
    out = _empty(samples, dim + count * (count + 1) // 2)
    interaction.forward(dense.contiguous(), sparse.contiguous(), out)
    return out


def interaction_gradients(gradient: Tensor, dense: Tensor, sparse: Tensor) -> tuple[Tensor, Tensor]:
    from jagrec.kernels.cpu import interaction

    found = _empty(*dense.shape), _empty(*sparse.shape)
    interaction.backward(dense.contiguous(), sparse.contiguous(), gradient.contiguous(), *found)
    return found


def _takes_onednn(multiplications: int) -> bool:
    return multiplications >= LARGE_PRODUCT and prefers_onednn()


@functools.cache
def _mkl_is_held_back() -> bool:
    has_it = torch_compat.has_onednn_linear()
    return system.is_amd() and has_it and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _empty(*shape: int) -> Tensor:
    return _recycler.empty(shape, np.float32)
