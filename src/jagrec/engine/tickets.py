"""A route that was made ahead travels with its features, so `forward` takes it in their place."""

import copy
from itertools import starmap
from typing import Any

from torch import Tensor

from jagrec.jagged import KeyedJaggedTensor
from jagrec.jagged.ops import present
from jagrec.support import torch_compat


class Tickets:
    """`routes` has what was routed for each engine, and `readers` the engines that were called."""

    def __init__(self, features: KeyedJaggedTensor | None = None) -> None:
        self.routes: dict[Any, Any] = {}
        self.readers: list[Any] = []
        self.was_edited = False
        self._marks = [] if features is None else _marks(features)
        # An edit through NumPy or .data leaves no mark. On a GPU, comparing would stall the step.
        on_cpu = [] if features is None else [t for t in _tensors(features) if t.is_cpu]
        self._copies = [(tensor, tensor.detach().clone()) for tensor in on_cpu]

    def __reduce__(self) -> Any:
        return Tickets, ()  # A copy of the features is routed afresh.

    def redeem(self, engine: Any, features: KeyedJaggedTensor) -> Any:
        """Nothing if the model has edited the features in place since they were routed."""
        if _marks(features) != self._marks or not all(starmap(_is_same, self._copies)):
            self.was_edited = True
            return None
        if engine not in self.readers:
            self.readers.append(engine)
        return self.routes.get(engine)


def with_tickets(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    twin = copy.copy(features)
    twin.lengths()  # They are derived at first use, which must not look like an edit.
    vars(twin)["_tickets"] = Tickets(twin)
    return twin


def tickets_of(features: KeyedJaggedTensor) -> Tickets | None:
    return getattr(features, "_tickets", None)


def _tensors(features: KeyedJaggedTensor) -> list[Tensor]:
    inverse = features.inverse_indices_or_none()
    optional = [features.weights_or_none(), inverse[1] if inverse else None]
    return [features.values(), features.lengths(), *present(optional)]


def _marks(features: KeyedJaggedTensor) -> list[Any]:
    versions = [
        (id(t), t.is_inference() or torch_compat.edit_count(t), t.requires_grad)
        for t in _tensors(features)
    ]
    return [tuple(features.keys()), *versions]


def _is_same(tensor: Tensor, before: Tensor) -> bool:
    return tensor.equal(before) or bool(tensor.isclose(before, 0, 0, equal_nan=True).all())
