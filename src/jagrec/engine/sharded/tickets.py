"""A route that was made ahead travels with its features, so `forward` takes it in their place."""

import copy
from typing import Any

from torch import Tensor

from jagrec.jagged import KeyedJaggedTensor
from jagrec.jagged.ops import present


class Tickets:
    """`routes` has what was routed for each engine, and `readers` the engines that were called."""

    def __init__(self, features: KeyedJaggedTensor | None = None) -> None:
        self.routes: dict[Any, Any] = {}
        self.readers: list[Any] = []
        self._marks = [] if features is None else _marks(features)

    def __reduce__(self) -> Any:
        return Tickets, ()  # A copy of the features is routed afresh.

    def redeem(self, engine: Any, features: KeyedJaggedTensor) -> Any:
        """Nothing if the model has edited the features in place since they were routed."""
        if not self._marks or _marks(features) != self._marks:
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


def _marks(features: KeyedJaggedTensor) -> list[Any]:
    inverse = features.inverse_indices_or_none()
    tensors: list[Tensor | None] = [features.values(), features.lengths()]
    tensors += [features.weights_or_none(), inverse and inverse[1]]
    versions = [(id(t), t.is_inference() or t._version, t.requires_grad) for t in present(tensors)]
    return [tuple(features.keys()), *versions]
