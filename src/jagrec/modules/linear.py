"""Linear layers in a row, with their ReLUs, as one autograd node."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from jagrec.jagged.graphs import is_in_a_graph
from jagrec.kernels import dense
from jagrec.modules.kernel_use import kernels_can_take
from jagrec.support import torch_compat


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    relu: bool = False


def through_layers(input: Tensor, layers: Sequence[Layer]) -> Tensor:
    """Apply the layers: as one node if the kernels can run, and else with PyTorch's operators."""
    if _is_small_inference(input, layers):
        return _with_torch_ops(input, layers)
    parameters = [tensor for layer in layers for tensor in (layer.weight, layer.bias)]
    if not (kernels_can_take(input, *parameters) and _is_worth_it(input, layers)):
        return _with_torch_ops(input, layers)
    output = input if input.dim() == 2 else input.flatten(0, -2)
    if torch.compiler.is_dynamo_compiling():
        for layer in layers:
            output = _layer_operator(output, layer.weight, layer.bias, layer.relu)
    elif torch.is_grad_enabled():
        output = _Layers.apply([layer.relu for layer in layers], output.contiguous(), *parameters)
    else:
        output = output.contiguous()
        for layer in layers:
            output = dense.linear(output, *layer)
    return output if input.dim() == 2 else output.unflatten(0, input.shape[:-1])


def _with_torch_ops(input: Tensor, layers: Sequence[Layer]) -> Tensor:
    for weight, bias, relu in layers:
        input = functional.linear(input, weight, bias)
        input = torch.relu(input) if relu else input
    return input


def _is_small_inference(input: Tensor, layers: Sequence[Layer]) -> bool:
    """A cheap first check. For a few rows, the full checks take as long as the products."""
    if torch.is_grad_enabled() or is_in_a_graph() or type(input) is not Tensor or input.dim() != 2:
        return False
    return input.size(0) < dense.FEWEST_ROWS


def _is_worth_it(input: Tensor, layers: Sequence[Layer]) -> bool:
    """Whether the kernels would be faster. Wrong shapes are left for PyTorch to report."""
    if input.dim() < 2 or not layers:
        return False
    width = input.size(-1)
    for weight, bias, _ in layers:
        shape = weight.shape
        if len(shape) != 2 or shape[1] != width or 0 in shape or not weight.is_contiguous():
            return False
        if bias is not None and (bias.shape != shape[:1] or not bias.is_contiguous()):
            return False
        width = shape[0]
    if torch.compiler.is_dynamo_compiling():  # Inductor fuses as much, but it calls MKL.
        return _beats_the_library()
    return input.numel() // input.size(-1) >= dense.FEWEST_ROWS


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, relus: list[bool], input: Tensor, *parameters: Any) -> Tensor:
        values, is_kept = [input], any(ctx.needs_input_grad)
        for weight, bias, relu in zip(parameters[::2], parameters[1::2], relus, strict=True):
            latest = values[-1] if is_kept else values.pop()
            values.append(dense.linear(latest, weight, bias, relu))
        ctx.relus = relus
        ctx.save_for_backward(*parameters, *values[:-1], values[-1] if relus[-1] else None)
        return values[-1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        relus, saved, needed = ctx.relus, ctx.saved_tensors, ctx.needs_input_grad[1:]
        parameters, values = saved[: 2 * len(relus)], saved[2 * len(relus) :]
        if torch.is_grad_enabled() or not kernels_can_take(gradient):
            return None, *_autograd_gradients(gradient, [values[0], *parameters], relus, needed)
        found: list[Tensor | None] = [None] * len(needed)
        rows, is_masked = gradient.shape[0], False
        for i in reversed(range(len(relus))):
            wanted, weight = (
                [any(needed[: 2 * i + 1]), *needed[2 * i + 1 : 2 * i + 3]],
                parameters[2 * i],
            )
            output, is_own = (
                values[i + 1] if relus[i] and not is_masked else None,
                i < len(relus) - 1,
            )
            is_masked = i > 0 and relus[i - 1] and dense.takes_kernel(rows, *weight.shape)
            gradient, found[2 * i + 1], found[2 * i + 2] = dense.linear_gradients(  # type: ignore[assignment]
                gradient, values[i], weight.contiguous(), output, wanted, is_own, is_masked
            )
            if not wanted[0]:
                break
        return None, gradient, *found[1:]


def _autograd_gradients(
    gradient: Tensor, inputs: list[Any], relus: list[bool], needed: Sequence[bool]
) -> list[Tensor | None]:
    """For second derivatives, and for gradients that the kernels cannot read."""
    is_differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that a tensor that is used twice gets each use's gradient once.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        output = _with_torch_ops(inputs[0], list(map(Layer, inputs[1::2], inputs[2::2], relus)))
    wanted = [tensor for tensor, is_needed in zip(inputs, needed, strict=True) if is_needed]
    gradient = gradient.to_dense() if gradient.is_sparse else gradient
    found = iter(torch.autograd.grad(output, wanted, gradient, create_graph=is_differentiable))
    return [next(found) if is_needed else None for is_needed in needed]


# The rest is the same for torch.compile, a layer at a time.


@torch_compat.run_when_traced
def _beats_the_library() -> bool:
    return dense.beats_the_library()


@torch.library.custom_op("jagrec::linear", mutates_args=())
def _layer_operator(input: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    return dense.linear(input.contiguous(), weight.contiguous(), bias, relu)


@torch.library.custom_op("jagrec::linear_backward", mutates_args=())
def _gradients_operator(
    gradient: Tensor, input: Tensor, weight: Tensor, output: Tensor | None, needed: list[bool]
) -> list[Tensor]:
    found = dense.linear_gradients(gradient, input, weight.contiguous(), output, needed)
    return [tensor for tensor in found if tensor is not None]


@_layer_operator.register_fake
def _(input: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return input.new_empty(input.size(0), weight.size(0))


@_gradients_operator.register_fake
def _(_: Tensor, input: Tensor, weight: Tensor, __: Any, needed: list[bool]) -> list[Tensor]:
    shapes = input.shape, weight.shape, weight.shape[:1]
    return [input.new_empty(shape) for shape, wanted in zip(shapes, needed, strict=True) if wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.needed = [tensor is not None and tensor.requires_grad for tensor in inputs[:3]]
    ctx.save_for_backward(*inputs[:2], output if inputs[3] else None)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    found = iter(_gradients_operator(gradient, *ctx.saved_tensors, ctx.needed))
    return *(next(found) if is_needed else None for is_needed in ctx.needed), None


_layer_operator.register_autograd(_differentiate, setup_context=_save)
