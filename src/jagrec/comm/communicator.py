"""The collectives of a job. All go through here, so that the ranks fail together."""

import builtins
import contextlib
import copy
import os
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from jagrec.comm.process_groups import ModelRegistry, ProcessGroups, open_groups
from jagrec.support.errors import InputError, PerformanceWarning, RankError

# Every sync starts with a message of this one size, since gloo does not notice when ranks
# disagree on a size. Its first words are the activity and an error flag.
_HEADER_WORDS, _ACTIVITY, _FAILED, _FIRST_NUMBER = 512, 0, 1, 2


class Communicator:
    """Collectives among the ranks of a process group, by default the whole job.

    Creating it is collective. Without torch.distributed it is a job of one rank.
    """

    rank, size, per_host = 0, 1, 1
    divides_gradients = True
    _is_subgroup = False
    _timeout: float | None = None
    _shares_memory = True
    _groups: ProcessGroups

    def __init__(
        self, group: Any = None, timeout: float | None = None, shares_memory: bool = True
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout is {timeout!r}. Give a number of seconds above 0.")
        self.bytes_sent: dict[str, Any] = defaultdict(int)  # By stage, an array over the ranks.
        if not dist.is_available() or not dist.is_initialized():
            if int(os.environ.get("WORLD_SIZE", 1)) > 1:
                raise ValueError(
                    f"this is one of {os.environ['WORLD_SIZE']} ranks, but they are not connected. "
                    "Call torch.distributed.init_process_group() first."
                )
        elif dist.get_world_size(group) > 1:
            groups, self._background_groups = open_groups(group or dist.group.WORLD, timeout)
            self.rank, self.size, self.per_host = groups.rank, groups.size, groups.per_host
            self._groups, self._timeout, self._shares_memory = groups, timeout, shares_memory
            self._is_subgroup = group not in (None, dist.group.WORLD)
            if shares_memory and groups.per_host > 1 and groups.shared_memory is None:
                warnings.warn(
                    "the ranks of a host cannot share memory here, so they exchange over TCP.",
                    PerformanceWarning,
                    stacklevel=1,
                )

    @staticmethod
    def single_process() -> "Communicator":
        """Return a communicator of this process alone, whatever job it is part of."""
        comm = object.__new__(Communicator)
        comm.bytes_sent = defaultdict(int)
        return comm

    def __copy__(self) -> "Communicator":
        twin = object.__new__(Communicator)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, _: Any) -> "Communicator":
        twin = copy.copy(self)
        twin.bytes_sent = defaultdict(int)
        return twin

    def __reduce__(self) -> Any:
        if self._is_subgroup:
            raise TypeError("a model on a process group of its own cannot be pickled.")
        return _reconnect, (self.rank, self.size, self._timeout, self._shares_memory)

    def for_background_thread(self) -> "Communicator":
        """Return the same ranks on other process groups, for a thread beside the caller."""
        other = copy.copy(self)
        if self.size > 1:
            other._groups = self._background_groups
        return other

    @property
    def models(self) -> ModelRegistry:
        """What the sharded models on these ranks share."""
        return self._groups.models if self.size > 1 else ModelRegistry()

    def process_group(self) -> Any:
        """Return a process group of these ranks, or None for the default one."""
        return self._groups.control if self._is_subgroup else None

    def global_rank(self, rank: int) -> int:
        """Return the number that one of these ranks has in the default process group."""
        if self.size == 1:
            return dist.get_rank()
        return dist.get_global_rank(self._groups.control, rank)

    def needs_no_network(self) -> bool:
        """Return whether CPU tensors reach every rank through shared memory."""
        is_one_host = self.per_host == self.size
        return is_one_host and self._shares_memory and self._groups.shared_memory is not None

    def sends_from_host(self) -> bool:
        """Return whether `all_to_all` takes only CPU tensors, as on a pipeline's thread."""
        return self.size > 1 and self._groups.data is None

    def sync(
        self, activity: str, numbers: Any = (), error: BaseException | None = None
    ) -> np.ndarray:
        """A barrier that checks that all ranks are at `activity`, and exchanges int32 numbers.

        Args:
            activity: What this rank is doing, for the check and for error messages.
            numbers: [ranks, n], a row for each rank; or [n], the same for all.
            error: If any rank passes one, all raise it. On the others it has its class, and the
                attribute `relayed_from`, which is the rank that failed.

        Returns:
            [ranks, n]: the row that each rank sent to this one.
        """
        numbers = np.asarray(numbers, np.int64)
        numbers = np.broadcast_to(numbers, (self.size, numbers.shape[-1]))
        if self.size == 1:
            if error is not None:
                raise error
            return numbers
        head, rest = np.hsplit(numbers, [_HEADER_WORDS - _FIRST_NUMBER])
        header = np.zeros((self.size, _HEADER_WORDS), np.int32)
        header[:, _ACTIVITY], header[:, _FAILED] = digest(activity), error is not None
        header[:, _FIRST_NUMBER : _FIRST_NUMBER + head.shape[1]] = head
        header = self._exchange_rows(header, activity)
        if (header[:, _ACTIVITY] != digest(activity)).any():
            raise RankError(_describe_out_of_step(self.all_gather_object(activity))) from error
        if header[:, _FAILED].any():
            self._raise_on_all_ranks(error)
        parts = [header[:, _FIRST_NUMBER : _FIRST_NUMBER + head.shape[1]]]
        if rest.size:
            parts.append(self._exchange_rows(rest.astype(np.int32, order="C"), activity))
        return np.hstack(parts, dtype=np.int64)

    @contextlib.contextmanager
    def fail_together(self, activity: str) -> Iterator[None]:
        """Raise on all ranks if the block raises on any. It must have no collective in it."""
        try:
            yield
        except Exception as error:
            self.sync(activity, error=error)
        self.sync(activity)

    def check_equal(self, values: Mapping[str, Any]) -> None:
        """Raise on all ranks, with the first name that differs, unless the values print alike."""
        if len(set(self.sync("comparing the ranks' models", [digest(values)]).flat)) == 1:
            return
        first, *others = self.all_gather_object({name: repr(v) for name, v in values.items()})
        for rank, other in enumerate(others, 1):
            for name in {**first, **other}:
                if first.get(name) != other.get(name):
                    raise InputError(
                        f"the ranks disagree on {name}. Rank 0 has {first.get(name, 'none')}, and "
                        f"rank {rank} has {other.get(name, 'none')}."
                    )
        raise InputError("the ranks disagree on the order of the model's parameters.")

    def all_gather_floats(self, activity: str, values: Sequence[float]) -> np.ndarray:
        """Return every rank's values, as float64 [ranks, n]."""
        words = np.array(values, np.float64).view(np.int32)
        return self.sync(activity, words).astype(np.int32, order="C").view(np.float64)

    def sum_floats(self, activity: str, values: Sequence[float]) -> Sequence[float]:
        """Return the sum of each value over the ranks."""
        if self.size == 1:
            return values
        return self.all_gather_floats(activity, values).sum(0).tolist()

    def norm(self, activity: str, mine: float, order: float) -> float:
        """Return the norm of a sharded tensor, from that of this rank's part."""
        return float(np.linalg.norm(self.all_gather_floats(activity, [mine]).ravel(), order))

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return every rank's value, which travels as a pickle."""
        return [value] if self.size == 1 else self._groups.all_gather_object(value)

    def all_to_all(
        self, stage: str, outgoing: Tensor, sent: np.ndarray, incoming: Tensor, received: np.ndarray
    ) -> None:
        """Send sent[r] rows of `outgoing` to each rank r, and receive received[r] from it."""
        row_bytes = outgoing.element_size() * outgoing.shape[1:].numel()
        self.bytes_sent[stage] += sent * row_bytes * (np.arange(self.size) != self.rank)
        groups, shares = self._groups, self._shares_memory
        with groups.reporting_failures(f"the exchange of {stage}"):
            group = groups.control if groups.data is None else groups.data
            groups.all_to_all(group, outgoing, sent, incoming, received, shares)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Give a contiguous tensor the values that it has on rank `source`."""
        if self.size > 1 and tensor.numel():
            group = self._groups.control if tensor.is_cpu else self._groups.data
            with self._groups.reporting_failures("a broadcast"):
                dist.broadcast(tensor.view(-1).view(torch.uint8), group=group, group_src=source)

    def all_reduce_async(self, tensor: Tensor) -> dist.Work:
        """Start to sum `tensor` over the ranks, in place. Pass the result to `wait`."""
        return dist.all_reduce(tensor, group=self._groups.data, async_op=True)

    def all_reduce_in_host(self, flat: Tensor) -> None:
        """Sum a CPU tensor over the ranks, in place, if `needs_no_network`."""
        bounds = np.arange(self.size + 1) * len(flat) // self.size
        sizes, own = np.diff(bounds), flat[bounds[self.rank] : bounds[self.rank + 1]]
        with self._groups.reporting_failures("the sum of dense gradients"):
            parts, equal = flat.new_empty(self.size, len(own)), np.full(self.size, len(own))
            self._groups.all_to_all(None, flat, sizes, parts.view(-1), equal, True)
            torch.sum(parts, 0, out=own)
            self._groups.all_gather_in_host(flat, sizes)

    def wait(self, work: dist.Work) -> None:
        with self._groups.reporting_failures("the sum of dense gradients"):
            work.wait()

    def exclusive(self) -> contextlib.AbstractContextManager[Any]:
        """Return a lock that keeps other threads' collectives out of a series of this one's."""
        return self._groups.series_lock if self.size > 1 else contextlib.nullcontext()

    def _exchange_rows(self, numbers: np.ndarray, activity: str) -> np.ndarray:
        groups, outgoing = self._groups, torch.from_numpy(numbers)
        incoming, one = torch.empty_like(outgoing), np.ones(self.size, np.int64)
        with groups.reporting_failures(activity):
            groups.all_to_all(groups.control, outgoing, one, incoming, one, self.needs_no_network())
        return incoming.numpy()

    def _raise_on_all_ranks(self, error: BaseException | None) -> None:
        found = self.all_gather_object(None if error is None else _portable(error))
        if error is not None:
            raise error
        rank, (kind, message) = next((r, fault) for r, fault in enumerate(found) if fault)
        relayed = kind(f"on rank {rank}: {message}")
        relayed.relayed_from = rank
        raise relayed


def set_gradient_division(val: bool) -> None:
    """Choose whether sharded tables get the mean of the ranks' gradients, or else their sum.

    By default they get the mean, as dense layers and data_parallel tables always do.
    """
    Communicator.divides_gradients = bool(val)


def get_gradient_division() -> bool:
    return Communicator.divides_gradients


def digest(value: object) -> int:
    """Return a checksum of how `value` prints, small enough for a header."""
    return zlib.crc32(repr(value).encode()) >> 1


def _reconnect(rank: int, size: int, timeout: float | None, shares_memory: bool) -> Communicator:
    comm = Communicator(None, timeout, shares_memory) if size > 1 else Communicator.single_process()
    if (comm.rank, comm.size) != (rank, size):
        raise ValueError(
            f"the model was pickled on rank {rank} of {size}, and this is rank {comm.rank} of "
            f"{comm.size}. To move a model, use save_checkpoint and load_checkpoint."
        )
    return comm


def _portable(error: BaseException) -> tuple[type, str]:
    """Return the nearest class of `error` that any rank can raise, and the message for it."""
    message = str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error)
    known = (InputError, RankError, *vars(builtins).values())
    kind = next(k for k in type(error).__mro__ if k in known and not issubclass(k, UnicodeError))
    return kind, message if kind is type(error) else f"{type(error).__name__}: {message}"


def _describe_out_of_step(activities: Sequence[str]) -> str:
    firsts = {activity: activities.index(activity) for activity in activities}
    places = ", and ".join(f"rank {rank} is in {activity}" for activity, rank in firsts.items())
    return (
        f"the ranks are out of step: {places}. Every rank has to make the same calls. If their "
        "numbers of batches differ, loop over model.even_batches(batches), or use a pipeline."
    )
