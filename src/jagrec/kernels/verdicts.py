"""Batches that a GPU checks by itself, while the host goes on. It learns of a bad one later."""

import warnings
import weakref
from collections import deque
from collections.abc import Callable, Container

import torch
from torch import Tensor

from jagrec.support import devices


class Verdicts:
    """The results of one collection's checks. The device writes `status`, and copies it here.

    That has the number of the last batch, that of the first bad one or 0, and the count of those.
    """

    def __init__(self, device: torch.device, name: str) -> None:
        with torch.inference_mode(False):
            self.status = torch.zeros(3, dtype=torch.int64, device=device)
            self._arrived = devices.staging((3,), torch.int64, device).zero_()
        self._name, self._words = name, self._arrived.numpy()
        self._open: deque[tuple[int, Callable[[], object]]] = deque()
        self._is_captured = False
        self.batch = 0  # The number of the one that is being routed, from 1.
        weakref.finalize(self, _warn_if_bad, self._arrived, name)

    def expect(self, check: Callable[[], object]) -> None:
        """Follow a launch that writes `status`. `check` raises that batch's error on the host."""
        self._arrived.copy_(self.status, non_blocking=True)
        if devices.is_capturing(self.status.device):
            self._is_captured = True
        else:
            self._open.append((self.batch, check))

    def raise_if_bad(self, among: Container[int] | None = None) -> None:
        """Raise for a bad batch whose verdict has arrived. It waits only if there is one."""
        checked, bad, _ = self._words.tolist()
        if bad and among is not None and bad not in among:
            return
        if not bad:
            while self._open and self._open[0][0] <= checked:
                self._open.popleft()
            return
        check = dict(self._open).get(bad)
        self._open.clear()
        self._wait()
        consequence = _consequence(self._arrived, self._name)
        self.status.zero_()
        self._arrived.zero_()
        self._wait()
        try:
            if check is not None:
                check()
        except (ValueError, IndexError, TypeError) as error:
            raise type(error)(f"{error} {consequence}") from None
        # It was replayed from a graph, or has been overwritten since.
        raise ValueError(f"a batch had a wrong id or length. {consequence}")

    def warn_if_bad(self) -> None:
        """Wait for all verdicts. For where an error would lose work, such as before saving."""
        if self._open or self._is_captured:
            self._wait()
            _warn_if_bad(self._arrived, self._name)

    def _wait(self) -> None:
        if devices.is_gpu(self.status.device):
            torch.accelerator.synchronize(self.status.device.index)


def _consequence(status: Tensor, name: str) -> str:
    _, first, count = status.tolist()
    more = f" The same goes for {count - 1} after it." if count > 1 else ""
    return (
        f"That was batch {first} of {name}. Its vectors were zeros, and it changed no table.{more}"
    )


def _warn_if_bad(status: Tensor, name: str) -> None:
    if status[1]:
        message = f"a batch had a wrong id or length. {_consequence(status, name)}"
        warnings.warn(message, stacklevel=1)
