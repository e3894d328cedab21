"""Work that waits for the end of a backward pass, and so is dropped if the pass fails."""

import enum
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jagrec.support import torch_compat
from jagrec.support.devices import is_gpu, stream_of

Work = Callable[[list[Any]], None]  # It is called once, with all items that were queued for it.


class Phase(enum.IntEnum):
    """The order of the work.

    Reentrant checkpointing runs a pass within a pass. Such an inner pass does its own SYNC, and
    hands the rest to the outer one, so that each table is updated once.
    """

    SYNC = 0  # Ranks exchange their gradients.
    UPDATE = 1  # Optimizers step.
    RELEASE = 2  # Id maps may give the updated rows to other ids.


class BackwardPass:
    """The work that one pass has queued. Only autograd holds it."""

    def __init__(self) -> None:
        self.is_scaled = False  # Whether its gradients may carry a loss scale.
        self.is_good: Tensor | None = None  # 0 if a GPU has refused any batch that it reaches.
        self._queues: list[dict[Work, list[Any]]] = [{}, {}, {}]  # For each phase.
        self._streams: list[torch.Stream] = []
        self._will_run = True
        torch_compat.after_backward(self._run)

    def queue(self, work: Work, phase: Phase = Phase.UPDATE) -> list[Any]:
        """Schedule `work`, and return its list of items, to append to."""
        if not self._will_run:
            self._will_run = True
            torch_compat.after_backward(self._run)
        return self._queues[phase].setdefault(work, [])

    def depend_on(self, is_good: Tensor | None) -> None:
        """Update no table unless the device finds this to be 1."""
        if is_good is not None:
            self.is_good = (
                is_good if self.is_good is None else self.is_good * is_good.to(self.is_good)
            )

    def follow_stream(self, device: torch.device) -> None:
        """Keep the work in order with this node's stream. A pass with no GPU leaf would not."""
        if is_gpu(device):
            self._streams.append(stream_of(device))

    def take(self, work: Work) -> list[Any]:
        """Cancel an update, and return its items."""
        return self._queues[Phase.UPDATE].pop(work, [])

    def _run(self) -> None:
        is_inner = is_inner_pass()
        for stream in self._streams:
            stream_of(stream.device).wait_stream(stream)
        for queues in self._queues[: Phase.UPDATE] if is_inner else self._queues:
            while queues:
                work = next(iter(queues))
                work(queues.pop(work))
        for stream in self._streams:
            stream.wait_stream(stream_of(stream.device))
        self._will_run = False  # Later callbacks of the pass may queue more.
        if is_inner:
            run_in_outer_pass(self._hand_over)

    def _hand_over(self) -> None:
        outer = current_pass()
        outer.is_scaled |= self.is_scaled
        outer.depend_on(self.is_good)
        for phase, queues in zip(Phase, self._queues, strict=True):
            for work, items in queues.items():
                outer.queue(work, phase).extend(items)
            queues.clear()


_passes: weakref.WeakValueDictionary[int, BackwardPass] = weakref.WeakValueDictionary()


def current_pass() -> BackwardPass:
    """Return the backward pass that is running on this thread."""
    number = torch_compat.backward_pass_id()
    current = _passes.get(number)
    if current is None:
        current = _passes[number] = BackwardPass()
    return current


def is_inner_pass() -> bool:
    """Return whether the pass that is ending was started by a node of another."""
    return torch_compat.running_node() is not None


def run_in_outer_pass(work: Callable[[], Any]) -> None:
    """At the end of an inner pass: call `work` when the node that started it has returned."""

    def run(*_: Any) -> None:
        handle.remove()
        work()

    handle = torch_compat.running_node().register_hook(run)
