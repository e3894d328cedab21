"""Work that waits for the end of a backward pass, and so is dropped if the pass fails.

Reentrant checkpointing runs a pass within a pass. The inner one hands its work to the outer one.
"""

import weakref
from collections.abc import Callable
from typing import Any

from jagrec.support import torch_compat

Finish = Callable[[Any, list[Any]], None]


class BackwardPass:
    """What one pass has filed. Only autograd holds it."""

    def __init__(self) -> None:
        self.is_scaled = False  # Whether its gradients may carry a loss scale.
        self._filed: dict[tuple[Finish, Any], list[Any]] = {}
        self._is_queued = False

    def file(self, finish: Finish, owner: Any, item: Any) -> None:
        """Have `finish(owner, items)` called once, with all items that were filed for the two."""
        self._filed.setdefault((finish, owner), []).append(item)

    def __call__(self) -> None:
        # Other callbacks of the pass may file more, which queues this one again.
        filed, self._filed, self._is_queued = self._filed, {}, False
        if not is_inner_pass():
            for (finish, owner), items in filed.items():
                finish(owner, items)
            return

        def hand_over() -> None:
            outer = current_pass()
            outer.is_scaled |= self.is_scaled
            for key, items in filed.items():
                outer._filed.setdefault(key, []).extend(items)

        run_in_outer_pass(hand_over)


_passes: weakref.WeakValueDictionary[int, BackwardPass] = weakref.WeakValueDictionary()


def current_pass() -> BackwardPass:
    number = torch_compat.backward_pass_id()
    current = _passes.get(number)
    if current is None:
        current = _passes[number] = BackwardPass()
    if not current._is_queued:
        current._is_queued = True
        torch_compat.after_backward(current)
    return current


def pass_is_scaled() -> bool:
    current = _passes.get(torch_compat.backward_pass_id())
    return current is not None and current.is_scaled


def is_inner_pass() -> bool:
    """Whether the pass that is ending was started by a node of another."""
    return torch_compat.running_node() is not None


def run_in_outer_pass(work: Callable[[], None]) -> None:
    """At the end of an inner pass: call `work` when the node that started it has returned."""

    def run(*_: Any) -> None:
        handle.remove()
        work()

    handle = torch_compat.running_node().register_hook(run)
