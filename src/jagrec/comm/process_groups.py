"""The connections between a job's ranks, and what it means when one of them fails."""

import contextlib
import datetime
import functools
import math
import os
import socket
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from jagrec.comm.shared_memory import Neighbours, Silence
from jagrec.support import torch_compat
from jagrec.support.errors import RankError

LONGEST_TIMEOUT = 1e7  # Seconds, or four months. Far longer ones overflow gloo's clock.
_ROLL_CALL_SECONDS = 2.0


class Lane:
    """Process groups that only one thread uses, so that their collectives have one order.

    Headers go by `control`, which is gloo even beside NCCL, and so does not wait for the GPU.
    A pipeline's lane has no `data` group: NCCL can deadlock when two threads launch collectives.
    """

    def __init__(self, group: Any, timeout: float, has_data: bool) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.timeout = timeout
        self.notes: dict[str, Any] = {}
        self._in_use, self.turn = threading.RLock(), threading.RLock()
        limit = datetime.timedelta(seconds=timeout)
        new_group: Any = dist.new_group
        with self.watching("start-up"):
            if group is not dist.group.WORLD:
                _count_groups_alike(group)
                members = dist.get_process_group_ranks(group)
                new_group = functools.partial(torch_compat.new_local_group, members)
            self.control: Any = new_group(backend="gloo", timeout=limit)
            backend = dist.get_backend_config(group)
            self.data: Any = new_group(backend=backend, timeout=limit) if has_data else None
        self.per_host = self._count_per_host()
        first = self.rank - self.rank % self.per_host
        self._here = range(first, first + self.per_host)
        others = [rank for rank in self._here if rank != self.rank]
        self.neighbours = Neighbours.connect(self.rank, others, self.gather, timeout)

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        with self.watching("an exchange of objects"):
            dist.all_gather_object(values, value, self.control)
        return values

    def all_to_all(
        self,
        group: Any,
        outgoing: Tensor,
        sent: np.ndarray,
        incoming: Tensor,
        received: np.ndarray,
        shares_memory: bool,
    ) -> None:
        neighbours = self.neighbours
        if not (shares_memory and outgoing.is_cpu and neighbours and neighbours.ranks):
            dist.all_to_all_single(incoming, outgoing, received.tolist(), sent.tolist(), group)
            return
        messages, rooms = _bytes_by_rank(outgoing, sent), _bytes_by_rank(incoming, received)
        neighbours.send(messages)
        rooms[self.rank][:] = messages[self.rank]
        far = [rank for rank in range(self.size) if rank not in self._here]
        if far:
            sizes = [[len(x[r]) * (r not in self._here) for r in x] for x in (rooms, messages)]
            leaving = torch.from_numpy(np.concatenate([messages[rank] for rank in far]))
            arriving = leaving.new_empty(sum(sizes[0]))
            dist.all_to_all_single(arriving, leaving, sizes[0], sizes[1], group)
            for rank, part in enumerate(arriving.split(sizes[0])):
                if rank not in self._here:
                    rooms[rank][:] = part.numpy()
        neighbours.receive(rooms)

    @contextlib.contextmanager
    def watching(self, activity: str) -> Iterator[None]:
        """Turn a failed collective into a RankError that says who failed, and how."""
        if not self._in_use.acquire(blocking=False):
            raise RankError(f"{activity} began while another thread was in a collective call.")
        try:
            yield
        except BufferError:
            raise RankError(
                f"the ranks are out of step. Rank {self.rank} was in {activity}."
            ) from None
        except Silence as silence:
            raise self._failure(silence.ranks, silence.has_left, activity) from None
        except RankError:
            raise
        except RuntimeError as error:
            text = str(error).lower()
            timed_out = "timed out" in text or "timeout" in text
            if not timed_out and not any(w in text for w in ("connection", "pipe", "socket")):
                raise
            raise self._failure(None, not timed_out, activity) from error
        finally:
            self._in_use.release()

    def _failure(self, suspects: list[int] | None, has_left: bool, activity: str) -> RankError:
        # A silent rank may only be waiting for the one that failed.
        missing = [1 - self.rank] if self.size == 2 else self._call_the_roll() or suspects
        who = f"rank {' or '.join(map(str, missing))}" if missing and len(missing) < 5 else "a rank"
        fate = f"froze or is too slow: it gave no answer within the timeout of {self.timeout:g} s"
        return RankError(
            f"{who} {'died, or left the job' if has_left else fate}. Rank {self.rank} was in "
            f"{activity}."
        )

    def _call_the_roll(self) -> list[int]:
        """Those that have noticed a failure report to the store. Its host may be what failed."""
        missing: list[int] = []

        def call() -> None:
            with contextlib.suppress(RuntimeError, AttributeError):
                store = self.control.get_group_store()
                store.set(f"jagrec-present-{self.rank}", "")
                time.sleep(_ROLL_CALL_SECONDS)
                absent = [r for r in range(self.size) if not store.check([f"jagrec-present-{r}"])]
                missing.extend(absent)

        caller = threading.Thread(target=call, daemon=True)
        caller.start()
        caller.join(2 * _ROLL_CALL_SECONDS)
        return missing

    def _count_per_host(self) -> int:
        """Hosts of unequal sizes count as several of a size that divides them all."""
        launch = 0  # torchrun's agents count as hosts, even where they share a name.
        if per_agent := int(os.environ.get("LOCAL_WORLD_SIZE", 0)):
            launch = int(os.environ.get("GROUP_RANK", dist.get_rank() // per_agent))
        hosts = self.gather((socket.gethostname(), launch))
        changes = [r for r in range(1, self.size) if hosts[r] != hosts[r - 1]]
        return math.gcd(*changes, *Counter(hosts).values())


_open: weakref.WeakKeyDictionary[Any, dict[float, tuple[Lane, Lane]]] = weakref.WeakKeyDictionary()


def open_lanes(group: Any, timeout: float | None) -> tuple[Lane, Lane]:
    """One for the caller and one for a pipeline's thread. Models on one group share them."""
    own = torch_compat.timeout_of(group).total_seconds()
    known, timeout = _open.setdefault(group, {}), min(timeout or own, LONGEST_TIMEOUT)
    if timeout not in known:
        known[timeout] = Lane(group, timeout, has_data=True), Lane(group, timeout, has_data=False)
    return known[timeout]


def _count_groups_alike(group: Any) -> None:
    """PyTorch names a subgroup after how many groups a rank has, so those must be equal."""
    counts: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(counts, torch_compat.count_process_groups(), group)
    for _ in range(max(counts) - counts[dist.get_rank(group)]):
        torch_compat.new_local_group([dist.get_rank()], backend="gloo")


def _bytes_by_rank(tensor: Tensor, rows: np.ndarray) -> dict[int, np.ndarray]:
    data = tensor.view(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)
    ends = (rows.cumsum() * (len(data) // max(len(tensor), 1))).tolist()
    return {
        rank: data[start:end]
        for rank, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
    }
