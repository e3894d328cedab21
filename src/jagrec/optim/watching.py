"""Follow the optimizer of a plain table, which the table is never told about, by its steps."""

import functools
import weakref
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from jagrec.kernels.initial import fill_rows
from jagrec.support.torch_compat import edit_count
from jagrec.tables.resets import state_fills
from jagrec.tables.sharded import Sharded

_watches = WeakIdKeyDictionary()


class Watch:
    def __init__(self) -> None:
        self.steps = 0
        self.gradient_mark: tuple[int, int] | None = None
        self._optimizer: weakref.ref[Optimizer] | None = None
        # The rows that were reset since the last step, in case another optimizer takes the next.
        self._reset, self._reset_version = np.empty(0, np.int64), 0

    def clear(self, weight: Tensor, rows: np.ndarray) -> None:
        earlier = self._reset if self._reset_version == edit_count(weight) else rows[:0]
        self._reset, self._reset_version = np.concatenate([earlier, rows]), edit_count(weight)
        if len(self._reset) > 2 * len(weight):
            self._reset = np.unique(self._reset)
        if self._optimizer is not None and (optimizer := self._optimizer()) is not None:
            _clear(optimizer, weight, rows)

    def note_gradient(self, weight: Tensor) -> None:
        self.gradient_mark = self.steps, edit_count(weight)

    def is_unused(self, weight: Tensor) -> bool:
        """Whether no step has followed the last backward pass. A used gradient often lingers."""
        return self.gradient_mark == (self.steps, edit_count(weight))

    def _note_step(self, optimizer: Optimizer, weight: Tensor) -> None:
        is_new = self._optimizer is None or self._optimizer() is not optimizer
        # If the weights were loaded since, those resets are undone.
        if is_new and len(self._reset) and self._reset_version == edit_count(weight):
            _clear(optimizer, weight, np.unique(self._reset))
        self._optimizer, self.steps = weakref.ref(optimizer), self.steps + 1
        self._reset = self._reset[:0]


def watch_of(weight: Tensor) -> Watch:
    _listen()
    if weight not in _watches:
        _watches[weight] = Watch()
    return _watches[weight]


@functools.cache
def _listen() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    # By address, since an optimizer that steps in the backward pass holds a stand-in.
    watched = {weight.data_ptr(): (weight, watch) for weight, watch in _watches.items()}
    for _group, parameter in _parameters_in(optimizer) if watched else ():
        if parameter.data_ptr() in watched:
            weight, watch = watched[parameter.data_ptr()]
            watch._note_step(optimizer, weight)


def _clear(optimizer: Optimizer, weight: Tensor, rows: np.ndarray) -> None:
    for group, parameter in _parameters_in(optimizer):
        if parameter.data_ptr() == weight.data_ptr():
            fill_rows(state_fills(optimizer.state.get(parameter, {}), group, weight, rows))


def _parameters_in(optimizer: Optimizer) -> list[tuple[dict[str, Any], Tensor]]:
    pairs = (
        (group, parameter) for group in optimizer.param_groups for parameter in group["params"]
    )
    return [(group, p) for group, p in pairs if not isinstance(p, Sharded) and not p.is_sparse]
