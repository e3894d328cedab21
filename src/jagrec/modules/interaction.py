"""DLRM's dot interaction: one kernel each way where that can run, and else plain operators."""

from typing import Any

import torch
from torch import Tensor

from jagrec.jagged.graphs import is_recorded
from jagrec.kernels import dense as kernels
from jagrec.modules.kernel_use import kernels_can_take


def dot_interaction(dense: Tensor, sparse: Tensor) -> Tensor:
    """[batch, dim] and [batch, F, dim] -> [batch, dim + F (F + 1) / 2]."""
    if not torch.jit.is_scripting():  # noqa: SIM102, since TorchScript skips only this form.
        if kernels_can_take(dense, sparse) and _shapes_fit(dense, sparse):
            if torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling():
                return _Interaction.apply(dense, sparse)
            return kernels.interact(dense, sparse)
    vectors, count = stacked(dense, sparse), sparse.size(1) + 1
    products = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1)
    above_diagonal = _above_diagonal(count, vectors).expand(vectors.size(0), -1)
    return torch.cat([dense, products.gather(1, above_diagonal)], dim=1)


def stacked(dense: Tensor, sparse: Tensor) -> Tensor:
    """[batch, dim] and [batch, F, dim] -> [batch, 1 + F, dim]."""
    if not is_recorded() and dense.size(0) != sparse.size(0):  # A recording's cat checks it.
        raise ValueError(
            f"the dense features have {dense.size(0)} samples, and the sparse features "
            f"{sparse.size(0)}."
        )
    return torch.cat([dense.unsqueeze(1), sparse], dim=1)


def _above_diagonal(count: int, like: Tensor) -> Tensor:
    """Places in a flattened square. Not a buffer, which to_empty() would leave holding garbage."""
    pairs = torch.triu_indices(count, count, 1, device=like.device)
    return pairs[0] * count + pairs[1]


def _shapes_fit(dense: Tensor, sparse: Tensor) -> bool:
    return sparse.dim() == 3 and dense.shape == sparse.shape[::2] and sparse.size(2) > 0


_forward_operator = torch.library.custom_op("jagrec::interact", kernels.interact, mutates_args=())
_backward_operator = torch.library.custom_op(
    "jagrec::interact_backward", kernels.interaction_gradients, mutates_args=()
)
_forward_operator.register_fake(
    lambda d, s: d.new_empty(d.size(0), d.size(1) + s.size(1) * (s.size(1) + 1) // 2)
)
_backward_operator.register_fake(lambda _, d, s: (d.new_empty(d.shape), s.new_empty(s.shape)))


class _Interaction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, sparse: Tensor) -> Tensor:
        ctx.save_for_backward(dense, sparse)
        run = _forward_operator if torch.compiler.is_dynamo_compiling() else kernels.interact
        return run(dense, sparse)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        dense, sparse = ctx.saved_tensors
        if torch.compiler.is_dynamo_compiling():
            return _backward_operator(gradient, dense, sparse)
        if not torch.is_grad_enabled() and kernels_can_take(gradient):
            return kernels.interaction_gradients(gradient, dense, sparse)
        gradient = gradient.to_dense() if gradient.is_sparse else gradient
        (samples, count, dim) = (vectors := stacked(dense, sparse)).shape
        upper = gradient.new_zeros(samples, count * count)
        upper = upper.index_add(1, _above_diagonal(count, dense), gradient[:, dim:])
        upper = upper.view(samples, count, count)
        spread = torch.bmm(upper + upper.transpose(1, 2), vectors)
        return gradient[:, :dim] + spread[:, 0], spread[:, 1:]
