"""The rows whose gradient is pending, and which therefore must keep their owners."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from jagrec.optim.watching import watch_of

Runs = Mapping[str, Sequence[tuple[str, int, int]]]  # By table: a feature, its start and its end.


class Pins:
    """Those of outputs that backward() may still reach, and of gradients that wait for a step."""

    def __init__(self) -> None:
        self._uses: weakref.WeakSet[_Use] = weakref.WeakSet()

    def __reduce__(self) -> Any:
        return Pins, ()  # A copy of a model has no graphs.

    def follow(self, output: Tensor, rows: Tensor, runs: Runs, plain: Sequence[Tensor]) -> None:
        """`plain` are the weights that get an ordinary gradient from `output`."""
        if output.grad_fn is not None and runs:
            use = _Use(self._uses, rows, runs, plain)
            output.grad_fn.register_prehook(use)  # Only the graph keeps it alive.
            self._uses.add(use)

    def of(self, table: str, weight: Tensor, is_plain: bool, nothing: Tensor) -> Tensor:
        uses = self._uses or ()
        found = [use.rows[a:b] for use in uses for _, a, b in use.runs.get(table, ())]
        gradient = weight.grad
        if gradient is not None and (not is_plain or watch_of(weight).is_unused(weight)):
            is_sparse = gradient.is_sparse
            found.append(gradient._indices()[0] if is_sparse else gradient.any(1).nonzero()[:, 0])
        return torch.cat(found).unique() if found else nothing


class _Use:
    def __init__(
        self, uses: "weakref.WeakSet[_Use]", rows: Tensor, runs: Runs, plain: Sequence[Tensor]
    ) -> None:
        self._uses, self.rows, self.runs, self._plain = uses, rows, runs, plain

    def __call__(self, _: Any) -> None:
        for weight in self._plain:
            watch_of(weight).note_gradient(weight)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self._uses.discard(self)
