"""The ranks of a job. Every collective goes through here, so that all of them fail together."""

import builtins
import contextlib
import copy
import datetime
import os
import threading
import time
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from jagrec.errors import InputError, RankError

# Every meeting starts with a message of this one size, since gloo does not notice when ranks
# disagree on a size. Its first words are the activity and an error flag.
_HEADER_WORDS, _ACTIVITY, _FAILED, _FIRST_NUMBER = 512, 0, 1, 2
_ROLL_CALL_SECONDS = 2.0


class _Lane(NamedTuple):
    """Headers go by gloo even beside NCCL, so that reading them does not wait for the GPU."""

    control: Any
    data: Any


# For each of the user's groups, by timeout, a lane for the caller and one for a pipeline's thread.
_lanes: weakref.WeakKeyDictionary[Any, dict[float, list[_Lane]]] = weakref.WeakKeyDictionary()


class Ranks:
    """Creating it is collective. Without torch.distributed it is a job of one rank."""

    def __init__(self, group: Any = None, timeout: float | None = None) -> None:
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout is {timeout!r}. Give a number of seconds above 0.")
        self.rank, self.size, self.timeout = 0, 1, timeout
        self.sent: dict[str, np.ndarray] = defaultdict(self._no_bytes)
        self._is_default = group is None
        if dist.is_available() and dist.is_initialized():
            group = group or dist.group.WORLD
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        elif int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise ValueError(
                f"this is one of {os.environ['WORLD_SIZE']} ranks, but they are not connected. "
                "Call torch.distributed.init_process_group() first."
            )
        if self.size > 1:
            self.timeout = timeout or _timeout_of(group)
            with self.watching("start-up"):
                self._lanes = _open_lanes(group, self.timeout)
            self._lane = self._lanes[0]

    @staticmethod
    def alone() -> "Ranks":
        """This process by itself, whatever job it is part of."""
        ranks = object.__new__(Ranks)
        vars(ranks).update(rank=0, size=1, timeout=None, _is_default=True)
        ranks.sent = defaultdict(ranks._no_bytes)
        return ranks

    def __copy__(self) -> "Ranks":
        twin = object.__new__(Ranks)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, _: Any) -> "Ranks":
        twin = copy.copy(self)
        twin.sent = defaultdict(twin._no_bytes)
        return twin

    def __reduce__(self) -> Any:
        if not self._is_default:
            raise TypeError("a model on a process group of its own cannot be pickled.")
        return _reconnect, (self.rank, self.size, self.timeout)

    def in_background(self) -> "Ranks":
        """The same ranks on other process groups, for a thread that works beside the caller."""
        other = copy.copy(self)
        if self.size > 1:
            other._lane = self._lanes[1]
        return other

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

    def agree(self, facts: Mapping[str, Any]) -> None:
        """Unless the facts print alike on all ranks, all raise, and name the first that differs."""
        if len(set(self.meet("comparing the ranks' models", [digest(facts)]).flat)) == 1:
            return
        first, *others = self.gather({name: repr(fact) for name, fact in facts.items()})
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
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with self.watching("an exchange of objects"):
            dist.all_gather_object(values, value, self._lane.control)
        return values

    def exchange(
        self, stage: str, outgoing: Tensor, sent: np.ndarray, incoming: Tensor, received: np.ndarray
    ) -> None:
        """All to all: rank r gets sent[r] rows of `outgoing`, and gives received[r]."""
        row_bytes = outgoing.element_size() * outgoing.shape[1:].numel()
        self.sent[stage] += sent * row_bytes * (np.arange(self.size) != self.rank)
        with self.watching(f"the exchange of {stage}"):
            splits = received.tolist(), sent.tolist()
            dist.all_to_all_single(incoming, outgoing, *splits, group=self._lane.data)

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

    def _no_bytes(self) -> np.ndarray:
        return np.zeros(self.size, np.int64)

    def _swap(self, numbers: np.ndarray, activity: str) -> np.ndarray:
        outgoing = torch.from_numpy(numbers)
        incoming = torch.empty_like(outgoing)
        with self.watching(activity):
            dist.all_to_all_single(incoming, outgoing, group=self._lane.control)
        return incoming.numpy()

    def _raise_together(self, error: BaseException | None) -> None:
        found = self.gather(None if error is None else _portable(error))
        if error is not None:
            raise error
        rank, (kind, message) = next((r, fault) for r, fault in enumerate(found) if fault)
        raise kind(f"on rank {rank}: {message}")

    @contextlib.contextmanager
    def watching(self, activity: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            text = str(error).lower()
            if "timed out" in text or "timeout" in text:
                fate = f"froze or is too slow: no answer in the timeout of {self.timeout:g} s"
            elif any(word in text for word in ("connection", "peer", "broken pipe", "socket")):
                fate = "died, or left the job"
            else:
                raise
            raise RankError(
                f"{self._find_missing()} {fate}. Rank {self.rank} was in {activity}."
            ) from error

    def _find_missing(self) -> str:
        """Those that have noticed a failure report to the store. Its host may be what failed."""
        missing: list[int] = []

        def call_the_roll() -> None:
            with contextlib.suppress(RuntimeError, AttributeError):
                store = self._lanes[0].control.get_group_store()
                store.set(f"jagrec-present-{self.rank}", "")
                time.sleep(_ROLL_CALL_SECONDS)
                absent = [r for r in range(self.size) if not store.check([f"jagrec-present-{r}"])]
                missing.extend(absent)

        if self.size == 2:
            return f"rank {1 - self.rank}"
        caller = threading.Thread(target=call_the_roll, daemon=True)
        caller.start()
        caller.join(2 * _ROLL_CALL_SECONDS)
        return f"rank {' or '.join(map(str, missing))}" if 0 < len(missing) < 5 else "a rank"


def digest(value: object) -> int:
    """A number that fits a header, and is equal on ranks whose values print alike."""
    return zlib.crc32(repr(value).encode()) >> 1


def _open_lanes(group: Any, timeout: float) -> list[_Lane]:
    known = _lanes.setdefault(group, {})
    if timeout not in known:
        options: dict[str, Any] = {"timeout": datetime.timedelta(seconds=timeout)}
        if group is not dist.group.WORLD:
            options |= {"ranks": dist.get_process_group_ranks(group)}
            options |= {"use_local_synchronization": True}
        backend = dist.get_backend_config(group)
        known[timeout] = [
            _Lane(
                dist.new_group(backend="gloo", **options),
                dist.new_group(backend=backend, **options),
            )
            for _ in range(2)
        ]
    return known[timeout]


def _timeout_of(group: Any) -> float:
    return group._get_backend(group._device_types[0]).options._timeout.total_seconds()


def _reconnect(rank: int, size: int, timeout: float | None) -> Ranks:
    ranks = Ranks(timeout=timeout) if size > 1 else Ranks.alone()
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
