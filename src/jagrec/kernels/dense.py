"""Dense layers and the dot interaction, for float32 on a CPU."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jagrec.kernels.cpu import interaction
from jagrec.kernels.cpu.linear import BLOCK_ROWS, finish_gradient
from jagrec.kernels.cpu.products import multiply
from jagrec.kernels.cpu.records import Product
from jagrec.kernels.memory import Recycler
from jagrec.machine import system

# Below this many multiplications, a library's call costs more than its better code saves.
LARGE_PRODUCT = 1 << 23
FEWEST_ROWS = 32  # The kernel packs a copy of the weights, which fewer rows do not repay.
_NOTHING = torch.empty(0, device="cpu")
_recycler = Recycler(most_spare=48)  # Three for each layer of a deep model.


@functools.cache
def beats_the_library() -> bool:
    """Whether the kernel is faster at any size: MKL, which torch.mm calls, is slow on AMD."""
    return system.is_amd() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def takes_kernel(rows: int, depth: int, columns: int) -> bool:
    """Whether a product of this size goes to jagrec's kernel, and not to torch.mm."""
    size = rows * depth * columns
    return rows >= FEWEST_ROWS and size > 0 and (size < LARGE_PRODUCT or beats_the_library())


def product(left: Tensor, right: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """left @ right + bias, and then perhaps ReLU. Either matrix may be a transposed view."""
    (rows, depth), columns = left.shape, right.shape[1]
    assert right.shape[0] == depth
    assert bias is None or (bias.shape == (columns,) and bias.is_contiguous())
    out = _empty(rows, columns)
    if not takes_kernel(rows, depth, columns):
        torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)
        return out.relu_() if relu else out
    matrices = *_strided(left), *_strided(right), out.data_ptr()
    multiply([Product(rows, depth, columns, *matrices, _address(bias), relu)])
    return out


def linear(input: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """`product` with the transposed weight, for contiguous tensors."""
    (rows, depth), columns = input.shape, weight.shape[0]
    if not takes_kernel(rows, depth, columns):
        return product(input, weight.t(), bias, relu)
    out = _empty(rows, columns)
    matrices = input.data_ptr(), depth, 1, weight.data_ptr(), 1, depth, out.data_ptr()
    multiply([Product(rows, depth, columns, *matrices, _address(bias), relu)])
    return out


def linear_gradients(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    output: Tensor | None,
    needed: Sequence[bool],
    may_overwrite: bool = False,
    masks: bool = False,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of the input, weight and bias that are `needed`. `output` is a ReLU's.

    With `masks`, which needs `takes_kernel`, the input is a ReLU's too, and masks its own gradient.
    """
    gradient, input = gradient.contiguous(), input.contiguous()
    rows, (width, depth) = gradient.shape[0], weight.shape
    is_ours, to_bias = takes_kernel(rows, depth, width), None
    if output is not None or not is_ours or (needed[2] and not needed[1]):
        gradient, sums = _masked(gradient, output, may_overwrite)
        to_bias = sums.sum(0) if needed[2] and not (is_ours and needed[1]) else None
    if not is_ours:
        to_weight = product(gradient.t(), input) if needed[1] else None
        return product(gradient, weight) if needed[0] else None, to_weight, to_bias
    products, given, inputs = [], gradient.data_ptr(), input.data_ptr()
    to_input = to_weight = None
    if needed[0]:
        to_input = _empty(rows, depth)
        matrices = given, width, 1, weight.data_ptr(), depth, 1, to_input.data_ptr()
        products.append(Product(rows, width, depth, *matrices, passed=inputs * masks))
    if needed[1]:
        to_weight, to_bias = _empty(width, depth), _empty(width) if needed[2] else None
        matrices = given, 1, width, inputs, depth, 1, to_weight.data_ptr()
        products.append(Product(width, rows, depth, *matrices, sums=_address(to_bias)))
    multiply(products)
    return to_input, to_weight, to_bias


def interact(dense: Tensor, sparse: Tensor) -> Tensor:
    """[batch, dim] and [batch, count, dim] -> `dense`, then the dot product of each pair."""
    samples, count, dim = sparse.shape
    out = _empty(samples, dim + count * (count + 1) // 2)
    interaction.forward(dense.contiguous(), sparse.contiguous(), out)
    return out


def interaction_gradients(gradient: Tensor, dense: Tensor, sparse: Tensor) -> tuple[Tensor, Tensor]:
    found = _empty(*dense.shape), _empty(*sparse.shape)
    interaction.backward(dense.contiguous(), sparse.contiguous(), gradient.contiguous(), *found)
    return found


def _masked(gradient: Tensor, output: Tensor | None, in_place: bool) -> tuple[Tensor, Tensor]:
    """The gradient before a ReLU, if there is one; and sums of its blocks of rows."""
    rows, width = gradient.shape
    masked = gradient if output is None or in_place else _empty(rows, width)
    sums = _empty(-(-rows // BLOCK_ROWS), width)
    finish_gradient(gradient, _NOTHING if output is None else output.contiguous(), masked, sums)
    return masked, sums


def _strided(matrix: Tensor) -> tuple[int, int, int]:
    return matrix.data_ptr(), matrix.stride(0), matrix.stride(1)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _empty(*shape: int) -> Tensor:
    return _recycler.empty(shape, np.float32)
