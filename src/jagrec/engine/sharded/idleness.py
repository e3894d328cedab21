"""Whether a backward pass on this rank comes from batches of no samples."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from jagrec.support import torch_compat


class Idleness:
    """A record of the forward calls that a backward pass may reach, and of which had samples.

    A call that the pass does not reach, such as an evaluation, has no say.
    """

    def __init__(self) -> None:
        self._empty: weakref.WeakSet[Any] = weakref.WeakSet()
        self._with_samples: weakref.WeakSet[Any] = weakref.WeakSet()
        self._last_was_empty = False  # Frozen tables leave no node in the graph.

    def __reduce__(self) -> Any:
        return Idleness, ()  # A copy of a model has no graphs.

    def note_call(self, outputs: Sequence[Tensor], has_samples: bool) -> None:
        self._last_was_empty = not has_samples
        nodes = self._with_samples if has_samples else self._empty
        nodes.update(output.grad_fn for output in outputs if output.grad_fn is not None)

    def is_idle(self) -> bool:
        """Only within a backward pass."""
        may_be = self._last_was_empty or _reaches_any(self._empty)
        return may_be and not _reaches_any(self._with_samples)


def _reaches_any(nodes: Iterable[Any]) -> bool:
    return any(map(torch_compat.backward_will_reach, nodes))
