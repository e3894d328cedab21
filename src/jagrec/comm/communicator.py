"""The ranks of a job. Every collective goes through here, so that all of them fail together."""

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

from jagrec.comm.process_groups import open_lanes
from jagrec.support.errors import InputError, PerformanceWarning, RankError

# Every meeting starts with a message of this one size, since gloo does not notice when ranks
# disagree on a size. Its first words are the activity and an error flag.
_HEADER_WORDS, _ACTIVITY, _FAILED, _FIRST_NUMBER = 512, 0, 1, 2


class Communicator:
    """Creating it is collective. Without torch.distributed it is a job of one rank."""

    rank: int
    size: int
    per_host: int
    sent: dict[str, np.ndarray]  # Bytes, by stage and by rank.
    notes: dict[str, Any]  # Shared by all models on these ranks.
    _options: tuple[Any, float | None, bool]

    def __init__(
        self, group: Any = None, timeout: float | None = None, shares_memory: bool = True
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout is {timeout!r}. Give a number of seconds above 0.")
        vars(self).update(vars(Communicator.alone()), sent=defaultdict(self._no_bytes))
        if not dist.is_available() or not dist.is_initialized():
            if int(os.environ.get("WORLD_SIZE", 1)) > 1:
                raise ValueError(
                    f"this is one of {os.environ['WORLD_SIZE']} ranks, but they are not connected. "
                    "Call torch.distributed.init_process_group() first."
                )
        elif dist.get_world_size(group) > 1:
            self._lanes = open_lanes(group or dist.group.WORLD, timeout)
            lane = self._lane = self._lanes[0]
            self.rank, self.size, self.per_host = lane.rank, lane.size, lane.per_host
            self._options = group, timeout, shares_memory
            self._shares_memory, self.notes = shares_memory, lane.notes
            if shares_memory and lane.per_host > 1 and lane.neighbours is None:
                warnings.warn(
                    "the ranks of a host cannot share memory here, so they exchange over TCP.",
                    PerformanceWarning,
                    stacklevel=1,
                )

    @staticmethod
    def alone() -> "Communicator":
        """This process by itself, whatever job it is part of."""
        ranks = object.__new__(Communicator)
        ranks.rank, ranks.size, ranks.per_host, ranks.notes = 0, 1, 1, {}
        ranks._options, ranks.sent = (None, None, True), defaultdict(ranks._no_bytes)
        return ranks

    def __copy__(self) -> "Communicator":
        twin = object.__new__(Communicator)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, _: Any) -> "Communicator":
        twin = copy.copy(self)
        twin.sent = defaultdict(twin._no_bytes)
        return twin

    def __reduce__(self) -> Any:
        if self._options[0] is not None and self._options[0] is not dist.group.WORLD:
            raise TypeError("a model on a process group of its own cannot be pickled.")
        return _reconnect, (self.rank, self.size, *self._options[1:])

    def in_background(self) -> "Communicator":
        """The same ranks on other process groups, for a thread that works beside the caller."""
        other = copy.copy(self)
        if self.size > 1:
            other._lane = self._lanes[1]
        return other

    def count(self, kind: str) -> int:
        """1 at the first call for this kind in this process, and so on."""
        self.notes[kind] = self.notes.get(kind, 0) + 1
        return self.notes[kind]

    def needs_no_network(self) -> bool:
        """Whether CPU tensors reach every rank through shared memory."""
        return self.per_host == self.size and self._shares_memory and bool(self._lane.neighbours)

    @property
    def control_group(self) -> Any:
        return self._lane.control if self.size > 1 else None

    def meet(
        self, activity: str, numbers: Any = (), error: BaseException | None = None
    ) -> np.ndarray:
        """Check that all ranks are at `activity`, and swap int32 numbers: [ranks, n] each way.

        A single row goes to everyone. If any rank brings an error, all raise it.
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
        header = self._swap(header, activity)
        if (header[:, _ACTIVITY] != digest(activity)).any():
            raise RankError(_describe_out_of_step(self.gather(activity))) from error
        if header[:, _FAILED].any():
            self._raise_together(error)
        parts = [header[:, _FIRST_NUMBER : _FIRST_NUMBER + head.shape[1]]]
        if rest.size:
            parts.append(self._swap(rest.astype(np.int32, order="C"), activity))
        return np.hstack(parts, dtype=np.int64)

    def floats(self, activity: str, values: Sequence[float]) -> np.ndarray:
        """Every rank's values, as float64 [ranks, n]."""
        words = np.array(values, np.float64).view(np.int32)
        return self.meet(activity, words).astype(np.int32, order="C").view(np.float64)

    @contextlib.contextmanager
    def together(self, activity: str) -> Iterator[None]:
        """For a block with no collective in it: if it raises on one rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.meet(activity, error=error)
        self.meet(activity)

    def agree(self, metadata: Mapping[str, Any]) -> None:
        """Unless the facts print alike on all ranks, all raise, and name the first that differs."""
        if len(set(self.meet("comparing the ranks' models", [digest(metadata)]).flat)) == 1:
            return
        first, *others = self.gather({name: repr(fact) for name, fact in metadata.items()})
        for rank, other in enumerate(others, 1):
            for name in {**first, **other}:
                if first.get(name) != other.get(name):
                    raise InputError(
                        f"the ranks disagree on {name}. Rank 0 has {first.get(name, 'none')}, and "
                        f"rank {rank} has {other.get(name, 'none')}."
                    )
        raise InputError("the ranks disagree on the order of the model's parameters.")

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, by pickle."""
        return [value] if self.size == 1 else self._lane.gather(value)

    def exchange(
        self, stage: str, outgoing: Tensor, sent: np.ndarray, incoming: Tensor, received: np.ndarray
    ) -> None:
        """All to all: rank r gets sent[r] rows of `outgoing`, and gives received[r]."""
        row_bytes = outgoing.element_size() * outgoing.shape[1:].numel()
        self.sent[stage] += sent * row_bytes * (np.arange(self.size) != self.rank)
        with self.watching(f"the exchange of {stage}"):
            ends = outgoing, sent, incoming, received
            if self._lane.data is not None:
                self._lane.all_to_all(self._lane.data, *ends, self._shares_memory)
                return
            on_host = incoming if incoming.is_cpu else torch.empty_like(incoming, device="cpu")
            ends = outgoing.cpu(), sent, on_host, received
            self._lane.all_to_all(self._lane.control, *ends, self._shares_memory)
            incoming.copy_(on_host)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Give a contiguous tensor the values that it has on `source`."""
        if self.size > 1 and tensor.numel():
            group = self._lane.control if tensor.is_cpu else self._lane.data
            with self.watching("a broadcast"):
                dist.broadcast(tensor.view(-1).view(torch.uint8), group=group, group_src=source)

    def start_sum(self, tensor: Tensor) -> Any:
        """Start to add `tensor` up over the ranks, in place. `finish` waits for the result."""
        return dist.all_reduce(tensor, group=self._lane.data, async_op=True)

    def finish(self, work: Any) -> None:
        with self.watching("the sum of dense gradients"):
            work.wait()

    def watching(self, activity: str) -> contextlib.AbstractContextManager[None]:
        """For collectives on these ranks' groups."""
        return self._lane.watching(activity) if self.size > 1 else contextlib.nullcontext()

    def taking_turns(self) -> contextlib.AbstractContextManager[Any]:
        """For a series of collectives, so that no other thread's series comes in between."""
        return self._lane.turn if self.size > 1 else contextlib.nullcontext()

    def _no_bytes(self) -> np.ndarray:
        return np.zeros(self.size, np.int64)

    def _swap(self, numbers: np.ndarray, activity: str) -> np.ndarray:
        outgoing = torch.from_numpy(numbers)
        incoming = torch.empty_like(outgoing)
        with self.watching(activity):
            one = np.ones(self.size, np.int64)
            ends = outgoing, one, incoming, one
            self._lane.all_to_all(self._lane.control, *ends, self.needs_no_network())
        return incoming.numpy()

    def _raise_together(self, error: BaseException | None) -> None:
        found = self.gather(None if error is None else _portable(error))
        if error is not None:
            raise error
        rank, (kind, message) = next((r, fault) for r, fault in enumerate(found) if fault)
        relayed = kind(f"on rank {rank}: {message}")
        relayed.relayed_from = rank
        raise relayed

    sync, fail_together, check_equal, single_process = meet, together, agree, alone
    all_gather_floats, all_gather_object = floats, gather


def digest(value: object) -> int:
    """A number that fits a header, and is equal on ranks whose values print alike."""
    return zlib.crc32(repr(value).encode()) >> 1


def _reconnect(rank: int, size: int, timeout: float | None, shares_memory: bool) -> Communicator:
    ranks = Communicator(None, timeout, shares_memory) if size > 1 else Communicator.alone()
    if (ranks.rank, ranks.size) != (rank, size):
        raise ValueError(
            f"the model was pickled on rank {rank} of {size}, and this is rank {ranks.rank} of "
            f"{ranks.size}. To move a model, use save_checkpoint and load_checkpoint."
        )
    return ranks


def _portable(error: BaseException) -> tuple[type, str]:
    """The nearest class that any rank can raise with a message, and that message."""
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
