"""Routes that were made a batch ahead. They travel with their features, to the forward call."""

import copy
from concurrent.futures import Future
from itertools import starmap
from typing import Any

from torch import Tensor

from jagrec.jagged import KeyedJaggedTensor
from jagrec.jagged.ops import present
from jagrec.support import torch_compat


class PrefetchedRoutes:
    """The `routes` of one KeyedJaggedTensor by engine. `readers` are the engines that got it."""

    def __init__(self, features: KeyedJaggedTensor | None = None) -> None:
        self.routes: dict[Any, Future[Any]] = {}
        self.readers: list[Any] = []
        self.was_edited = False
        self._versions = [] if features is None else _versions(features)
        # Edits through NumPy or .data change no version. On a GPU, comparing would stall the step.
        on_cpu = [] if features is None else [t for t in _tensors(features) if t.is_cpu]
        self._copies = [(tensor, tensor.detach().clone()) for tensor in on_cpu]

    def __reduce__(self) -> Any:
        return PrefetchedRoutes, ()  # A copy of the features is routed afresh.

    def take(self, engine: Any, features: KeyedJaggedTensor) -> Future[Any] | None:
        """Return the route that was prefetched for `engine`, if any.

        Returns None if the model has edited `features` since, because the route is then stale.
        """
        if _versions(features) != self._versions or not all(starmap(_is_same, self._copies)):
            self.was_edited = True
            return None
        if engine not in self.readers:
            self.readers.append(engine)
        return self.routes.get(engine)


def with_prefetched_routes(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Return a shallow copy of `features` that can carry prefetched routes."""
    twin = copy.copy(features)
    twin.lengths()  # They are derived at first use, which must not look like an edit.
    vars(twin)["prefetched_routes"] = PrefetchedRoutes(twin)
    return twin


def prefetched_routes_of(features: KeyedJaggedTensor) -> PrefetchedRoutes | None:
    return getattr(features, "prefetched_routes", None)


def _tensors(features: KeyedJaggedTensor) -> list[Tensor]:
    inverse = features.inverse_indices_or_none()
    optional = [features.weights_or_none(), inverse[1] if inverse else None]
    return [features.values(), features.lengths(), *present(optional)]


def _versions(features: KeyedJaggedTensor) -> list[Any]:
    found = [
        (id(t), t.is_inference() or torch_compat.edit_count(t), t.requires_grad)
        for t in _tensors(features)
    ]
    return [tuple(features.keys()), *found]


def _is_same(tensor: Tensor, before: Tensor) -> bool:
    return tensor.equal(before) or bool(tensor.isclose(before, 0, 0, equal_nan=True).all())
