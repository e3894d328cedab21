"""Multi-layer perceptrons."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from jagrec.modules.collection import Device
from jagrec.modules.kernel_use import is_bare
from jagrec.modules.linear import Layer, through_layers
from jagrec.modules.precision import HasProducts
from jagrec.support import torch_compat
from jagrec.support.errors import suggest

Activation = nn.Module | Callable[[Tensor], Tensor]
_NAMED_ACTIVATIONS = {"relu": torch.relu, "sigmoid": torch.sigmoid}


class Perceptron(nn.Module):
    """A linear layer and its activation: [..., in_size] -> [..., out_size]."""

    def __init__(
        self,
        in_size: int,
        out_size: int,
        bias: bool = True,
        activation: Activation = torch.relu,
        device: Device = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self._in_size, self._out_size = in_size, out_size
        self._linear = nn.Linear(in_size, out_size, bias, device, dtype)
        self._activation_fn = activation

    def forward(self, input: Tensor) -> Tensor:
        return self._activation_fn(self._linear(input))


class SwishLayerNorm(nn.Module):
    """input * sigmoid(LayerNorm(input)), normalised over the last dimensions, `input_dims`."""

    def __init__(self, input_dims: int | list[int] | torch.Size, device: Device = None) -> None:
        super().__init__()
        self.norm = nn.Sequential(nn.LayerNorm(input_dims, device=device), nn.Sigmoid())

    def forward(self, input: Tensor) -> Tensor:
        return input * self.norm(input)


class MLP(HasProducts):
    """Perceptrons in a row: [..., in_size] -> [..., layer_sizes[-1]].

    Args:
        activation: A function, a module, a module class to build one for each layer from, or
            "relu", "sigmoid" or "swish_layernorm".
        activation_on_last: Whether the last layer has it too.
    """

    def __init__(
        self,
        in_size: int,
        layer_sizes: Sequence[int],
        bias: bool = True,
        activation: str | Activation | Callable[[], nn.Module] = torch.relu,
        device: Device = None,
        dtype: torch.dtype = torch.float32,
        activation_on_last: bool = True,
    ) -> None:
        super().__init__()
        sizes = [in_size, *layer_sizes]
        self._mlp = nn.Sequential()
        for i in range(len(layer_sizes)):
            activated = activation_on_last or i < len(layer_sizes) - 1
            function = _activation(activation, sizes[i + 1], device) if activated else nn.Identity()
            self._mlp.append(Perceptron(sizes[i], sizes[i + 1], bias, function, device, dtype))

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            layers = _bare_layers(torch_compat.children_of(self)["_mlp"])
            if layers is not None:
                return self._through(input, layers)
        return self._mlp(input)


class ReluStack(nn.Sequential, HasProducts):
    """An MLP of ReLUs under the keys of a Sequential, in which the layers alternate with them."""

    @staticmethod
    def of(sizes: Sequence[int]) -> "ReluStack":
        pairs = itertools.pairwise(sizes)
        return ReluStack(*(part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU())))

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            parts: list[Any] = list(self)
            kinds = [nn.Linear, nn.ReLU] * len(parts)
            if len(parts) % 2 == 0 and all(is_bare(p, kinds[i]) for i, p in enumerate(parts)):
                return self._through(input, [_layer_of(p, True) for p in parts[::2]])
        for part in self:
            input = part(input)
        return input

    def __repr__(self) -> str:
        return super().__repr__().replace(type(self).__name__, "Sequential", 1)


def through_mlp_and_layer(parts: nn.Sequential, input: Tensor) -> Tensor:
    """Call a Sequential of an MLP and a linear layer, as one node if nothing tells them apart."""
    if is_bare(parts, nn.Sequential) and len(parts) == 2:
        mlp: Any = parts[0]
        last = parts[1]
        if is_bare(mlp, MLP) and is_bare(last, nn.Linear) and mlp.is_in_float32():
            layers = _bare_layers(torch_compat.children_of(mlp)["_mlp"])
            if layers is not None:
                return through_layers(input, [*layers, _layer_of(last, False)])
    return parts(input)


def _bare_layers(stack: nn.Sequential) -> list[Layer] | None:
    """The layers, or None if calling the modules would do more than products and ReLUs.

    It reads the modules' own dicts, since for one row their attributes cost as much as the math.
    """
    if not is_bare(stack, nn.Sequential):
        return None
    layers = []
    for perceptron in stack:
        linear = torch_compat.children_of(perceptron).get("_linear")
        if not is_bare(perceptron, Perceptron) or not is_bare(linear, nn.Linear):
            return None
        activation = perceptron._activation_fn
        relu = activation is torch.relu or activation is functional.relu
        relu = relu or is_bare(activation, nn.ReLU)
        if not relu and not is_bare(activation, nn.Identity):
            return None
        layers.append(_layer_of(linear, relu))
    return layers


def _layer_of(linear: Any, relu: bool) -> Layer:
    own = torch_compat.parameters_of(linear)
    if "weight" in own and "bias" in own:
        return Layer(own["weight"], own["bias"], relu)
    return Layer(linear.weight, linear.bias, relu)  # As in the replicas of DataParallel.


def _activation(activation: Any, size: int, device: Device) -> Activation:
    if activation in (SwishLayerNorm, "swish_layernorm"):
        return SwishLayerNorm(size, device)
    if isinstance(activation, str):
        if activation not in _NAMED_ACTIVATIONS:
            hint = suggest(activation, [*_NAMED_ACTIVATIONS, "swish_layernorm"])
            raise ValueError(f"there is no activation '{activation}'. {hint}")
        return _NAMED_ACTIVATIONS[activation]
    return as_activation(activation)


def as_activation(given: Any) -> Activation:
    """Return a function or a module as it is, and otherwise the module that `given` makes."""
    return given() if _takes_no_input(given) else given


def _takes_no_input(activation: Any) -> bool:
    if isinstance(activation, type):
        return True
    try:
        inspect.signature(activation).bind()
    except (TypeError, ValueError):
        return False
    return not isinstance(activation, nn.Module) and not inspect.isbuiltin(activation)
