"""The process groups under a Communicator, and the errors for ranks that die or freeze."""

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
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from jagrec.machine.shared_memory import PeerFailure, SharedMemoryTransport, SizeMismatch
from jagrec.support import torch_compat
from jagrec.support.errors import RankError

LONGEST_TIMEOUT = 1e7  # Seconds, or four months. Far longer ones overflow gloo's clock.
_CHECK_IN_SECONDS = 2.0


@dataclass
class ModelRegistry:
    """What the sharded models on one group share. It is equal on all ranks."""

    count: int = 0
    overlapping: str | None = None  # The one that may start its all-reduces within backward().


class ProcessGroups:
    """Process groups that only one thread uses, so that their collectives have one order.

    Headers go by `control`, which is gloo even beside NCCL, and so does not wait for the GPU.
    A pipeline's thread gets no `data` group: NCCL can deadlock when two threads launch collectives.
    """

    def __init__(self, group: Any, timeout: float, has_data: bool) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.timeout = timeout
        self.models = ModelRegistry()
        self._in_use, self.series_lock = threading.RLock(), threading.RLock()
        limit = datetime.timedelta(seconds=timeout)
        new_group: Any = dist.new_group
        with connecting(self.rank, self.size):
            if group is not dist.group.WORLD:
                _equalise_group_counts(group)
                members = dist.get_process_group_ranks(group)
                new_group = functools.partial(torch_compat.new_local_group, members)
            self.control: Any = new_group(backend="gloo", timeout=limit)
            backend = dist.get_backend_config(group)
            self.data: Any = new_group(backend=backend, timeout=limit) if has_data else None
        self.per_host = self._count_per_host()
        first = self.rank - self.rank % self.per_host
        self._on_this_host = range(first, first + self.per_host)
        others = [rank for rank in self._on_this_host if rank != self.rank]
        self.shared_memory = SharedMemoryTransport.connect(
            self.rank, others, self.all_gather_object, timeout
        )

    def all_gather_object(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        with self.reporting_failures("an exchange of objects"):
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
        """Exchange through shared memory within the host if possible, and else through `group`."""
        shared_memory = self.shared_memory
        if not (shares_memory and outgoing.is_cpu and shared_memory and shared_memory.ranks):
            dist.all_to_all_single(incoming, outgoing, received.tolist(), sent.tolist(), group)
            return
        messages, buffers = _bytes_by_rank(outgoing, sent), _bytes_by_rank(incoming, received)
        shared_memory.send(messages)
        buffers[self.rank][:] = messages[self.rank]
        far = {rank: data for rank, data in messages.items() if rank not in self._on_this_host}
        if far:
            sizes = [[len(x[r]) if r in far else 0 for r in x] for x in (buffers, messages)]
            leaving = torch.from_numpy(np.concatenate(list(far.values())))
            arriving = leaving.new_empty(sum(sizes[0]))
            dist.all_to_all_single(arriving, leaving, sizes[0], sizes[1], group)
            for rank, part in enumerate(arriving.split(sizes[0])):
                if rank in far:
                    buffers[rank][:] = part.numpy()
        shared_memory.receive(buffers)

    def all_gather_in_host(self, whole: Tensor, sizes: np.ndarray) -> None:
        """Fill in the other ranks' parts of `whole`, through shared memory."""
        assert self.shared_memory is not None
        parts = _bytes_by_rank(whole, sizes)
        self.shared_memory.send(dict.fromkeys(parts, parts[self.rank]))
        self.shared_memory.receive(parts)

    @contextlib.contextmanager
    def reporting_failures(self, activity: str) -> Iterator[None]:
        """Turn a failed collective into a RankError that says who failed, and how."""
        if not self._in_use.acquire(blocking=False):
            raise RankError(f"{activity} began while another thread was in a collective call.")
        try:
            yield
        except SizeMismatch:
            raise RankError(
                f"the ranks are out of step. Rank {self.rank} was in {activity}."
            ) from None
        except PeerFailure as failure:
            raise self._failure(failure.ranks, failure.has_left, activity) from None
        except RankError:
            raise
        except RuntimeError as error:
            if (cause := torch_compat.connection_failure(error)) is None:
                raise
            raise self._failure(None, cause == "closed", activity) from error
        finally:
            self._in_use.release()

    def _failure(self, suspects: list[int] | None, has_left: bool, activity: str) -> RankError:
        # A silent rank may only be waiting for the one that failed.
        missing = [1 - self.rank] if self.size == 2 else self._find_absent_ranks() or suspects
        who = f"rank {' or '.join(map(str, missing))}" if missing and len(missing) < 5 else "a rank"
        fate = f"froze or is too slow: it gave no answer within the timeout of {self.timeout:g} s"
        return RankError(
            f"{who} {'died, or left the job' if has_left else fate}. Rank {self.rank} was in "
            f"{activity}."
        )

    def _find_absent_ranks(self) -> list[int]:
        """Return the ranks that do not check in at the store, as all that notice a failure do.

        It runs on a thread, since the store's host may be what failed.
        """
        missing: list[int] = []

        def check_in() -> None:
            with contextlib.suppress(RuntimeError, AttributeError):
                store = self.control.get_group_store()
                store.set(f"jagrec-present-{self.rank}", "")
                time.sleep(_CHECK_IN_SECONDS)
                absent = [r for r in range(self.size) if not store.check([f"jagrec-present-{r}"])]
                missing.extend(absent)

        thread = threading.Thread(target=check_in, daemon=True)
        thread.start()
        thread.join(2 * _CHECK_IN_SECONDS)
        return missing

    def _count_per_host(self) -> int:
        """Return the ranks of a host. Unequal hosts count as several of a common divisor."""
        launch = 0  # torchrun's agents count as hosts, even where they share a name.
        if per_agent := int(os.environ.get("LOCAL_WORLD_SIZE", 0)):
            launch = int(os.environ.get("GROUP_RANK", dist.get_rank() // per_agent))
        hosts = self.all_gather_object((socket.gethostname(), launch))
        changes = [r for r in range(1, self.size) if hosts[r] != hosts[r - 1]]
        return math.gcd(*changes, *Counter(hosts).values())


_Pair = tuple[ProcessGroups, ProcessGroups]
_open: weakref.WeakKeyDictionary[Any, dict[float, _Pair]] = weakref.WeakKeyDictionary()


def open_groups(group: Any, timeout: float | None) -> _Pair:
    """Return groups for the caller and for a pipeline's thread, which all models share."""
    own = torch_compat.timeout_of(group).total_seconds()
    known, timeout = _open.setdefault(group, {}), min(timeout or own, LONGEST_TIMEOUT)
    if timeout not in known:
        main = ProcessGroups(group, timeout, has_data=True)
        known[timeout] = main, ProcessGroups(group, timeout, has_data=False)
    return known[timeout]


def destroy_groups() -> None:
    """End the job's process groups, and let go of ours, which joins their threads.

    One that was still freeing its last tensors as Python ended would abort the process.
    """
    ours = [groups for known in _open.values() for pair in known.values() for groups in pair]
    dist.destroy_process_group()
    _open.clear()
    for groups in ours:
        groups.control = groups.data = None


@contextlib.contextmanager
def connecting(rank: int, size: int) -> Iterator[None]:
    """Report a failure to make a process group as that, and not as a rank that died."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(". ")
        raise RankError(
            f"rank {rank} could not connect to the other {size - 1}: {cause}. Check that they "
            "have started, that MASTER_ADDR and the network interface that GLOO_SOCKET_IFNAME "
            "names lead to them, and that no firewall is in between."
        ) from None


def _equalise_group_counts(group: Any) -> None:
    """Give all ranks equally many groups, since PyTorch names a subgroup after that number."""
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
