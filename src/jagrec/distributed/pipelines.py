"""Training loops in which the next batches are loaded, copied and routed during this one's step."""

import contextlib
import copy
import itertools
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import torch
from torch import nn

from jagrec.comm.communicator import digest
from jagrec.distributed.batches import (
    EvenBatches,
    Read,
    UnevenBatchPadder,
    map_batch,
    move_batch,
    tensors_in,
)
from jagrec.distributed.model_parallel import DistributedModelParallel, ranks_of
from jagrec.distributed.semi_sync import EarlyLookups, swap_gradients
from jagrec.distributed.workers import Worker, gains_nothing_from_a_thread
from jagrec.engine.prefetch import prefetched_routes_of, with_prefetched_routes
from jagrec.jagged import KeyedJaggedTensor
from jagrec.modules.collection import Device
from jagrec.modules.fused import Fused
from jagrec.modules.id_maps import id_maps_in
from jagrec.support import torch_compat
from jagrec.support.devices import is_gpu, with_index
from jagrec.support.errors import PerformanceWarning, RankError

Readers = list[tuple[int, int]]  # Which of a batch's features go into which engine, by position.
Forward = Callable[[Any], tuple[Any, Any]]
_READ_AHEAD = 2


class _Queue:
    """What has been taken from one iterator and not yet run."""

    def __init__(self, iterator: Iterator[Any], padder: UnevenBatchPadder) -> None:
        self.padder, self.steps = padder, 0
        self.loaded: deque[Future[Any]] = deque()
        self.routed: deque[Future[Any]] = deque()
        self.go_on_with(iterator)

    def go_on_with(self, iterator: Iterator[Any]) -> None:
        self.iterator, self._epoch = iterator, torch_compat.epoch_marker(iterator)
        self.inherited = len(self.loaded) + len(self.routed)  # The reads of earlier iterators.
        self.padder.resume()

    def is_rewound(self) -> bool:
        return torch_compat.epoch_marker(self.iterator) is not self._epoch

    def is_stale(self) -> bool:
        """Return whether nobody else has the iterator any more, or it has started over."""
        return sys.getrefcount(self.iterator) <= 2 or self.is_rewound()


class TrainPipelineBase:
    """A training loop that loads the next batches, and copies them to the device, during a step.

    `model(batch)`, or `custom_model_fwd(batch)`, returns (loss, output). In eval mode it runs under
    no_grad, and nothing is trained. A rank whose data ends early runs batches of no samples until
    every rank's has.

    Args:
        evaluate: Train nothing, whatever the model's mode. `optimizer` may then be None.
        stages: Functions from a batch to a batch. They run in turn on the loader's thread, before
            the copy to the device.
        accumulation_steps: Step the optimizer after every this many batches, and at the end of
            the data, on the sum of their gradients.
        chain_iterators: Batches that were read ahead run first, whichever iterator comes next.
        execute_all_batches: If False, an iterator's last two batches wait for the next iterator.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        device: Device,
        custom_model_fwd: Forward | None = None,
        *,
        evaluate: bool = False,
        stages: Iterable[Callable[[Any], Any]] = (),
        accumulation_steps: int = 1,
        chain_iterators: bool = False,
        execute_all_batches: bool = True,
    ) -> None:
        _check_count("accumulation_steps", accumulation_steps, least=1)
        self._stages = list(stages)
        if not all(map(callable, self._stages)):
            raise TypeError("each of a pipeline's stages is a function from a batch to a batch.")
        self._model, self._optimizer = model, optimizer
        self._model_fwd = custom_model_fwd or model
        self._evaluates, self._chains = evaluate, chain_iterators
        self._held_back: deque[Any] | None = None if execute_all_batches else deque()
        self._device = with_index(torch.device(device or "cpu"))
        self._comm = ranks_of(model).for_background_thread()
        self._loader = Worker(self._device)
        is_inline = gains_nothing_from_a_thread(self._comm, self._device)
        self._router = Worker(self._device, is_inline)
        self._queues: dict[int, _Queue] = {}
        self._readers: Readers | None = None
        self._accumulated, self._dropped_after_one_step = 0, False
        self.accumulation_steps = accumulation_steps
        self.batches_run = self.batches_trained = 0
        self.last_wait_seconds = 0.0  # For the loader, once the last step was done.

    def progress(self, dataloader_iter: Iterator[Any]) -> Any:
        """Run the next batch, and return its output. Raises StopIteration when there is none.

        Two more batches are read ahead, and wait for the next call with this iterator. Nothing
        runs in the background between calls.
        """
        if isinstance(dataloader_iter, EvenBatches):  # It must not run on the loader's thread.
            dataloader_iter = dataloader_iter.source
        queue = self._queue_of(dataloader_iter)
        current = self._advance(queue)
        # If the model drops a tensor of its batch, the loader must not reuse that in this step.
        is_held = current.exception() is None and is_gpu(self._device)
        held = tensors_in(current.result()) if is_held else []
        held = [part if isinstance(part, torch.Tensor) else copy.copy(part) for part in held]
        try:
            return self._step(current.result()[0], queue.routed[0])
        finally:
            self.batches_run += 1
            started = time.perf_counter()
            wait(queue.loaded)
            self.last_wait_seconds = time.perf_counter() - started
            wait(queue.routed)
            held.clear()

    def flush(self) -> None:
        """Step the optimizer now, if gradients have accumulated."""
        if self._accumulated:
            self._accumulated = 0
            self._step_optimizer()

    def reset(self) -> None:
        """Drop the batches that were read ahead, and count batches from 0 again."""
        self._queues.clear()
        self._held_back = None if self._held_back is None else deque()
        self._accumulated = self.batches_run = self.batches_trained = 0

    def _advance(self, queue: _Queue) -> Future[Any]:
        """Return the next batch, and start work on those after it."""
        if not queue.routed:
            self._load(queue)
            self._route(queue)
            self._load(queue)
        while True:
            current = queue.routed.popleft()
            queue.steps, queue.inherited = queue.steps + 1, queue.inherited - 1
            if isinstance(failure := current.exception(), RankError):
                raise failure
            is_end = failure is None and not current.result()
            if is_end and queue.inherited < 0:
                wait(queue.loaded)
                self._queues = {key: q for key, q in self._queues.items() if q is not queue}
                if self._trains():
                    self.flush()
                raise StopIteration
            self._router.join()
            self._route(queue)
            self._load(queue)
            if not is_end:
                return current

    def _trains(self) -> bool:
        return not self._evaluates and _is_training(self._model)

    def _step(self, batch: Any, following: Future[Any]) -> Any:
        trains = self._trains()
        if trains and not self._accumulated:
            if self._optimizer is None:
                raise ValueError("the pipeline has no optimizer. Pass one, or evaluate=True.")
            self._optimizer.zero_grad()
        # The graph of a kept output would hold on to its rows in an id map.
        with contextlib.nullcontext() if trains else torch.no_grad():
            result = self._forward(batch, following if trains else None)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"a pipeline's model returns (loss, output), and this one a "
                f"{type(result).__name__}. Wrap it, as DLRMTrain does, or pass custom_model_fwd."
            )
        if trains:
            self._backward(result[0])
            self._accumulated += 1
            self.batches_trained += 1
            if self._is_step_due():
                self.flush()
        return result[1]

    def _is_step_due(self) -> bool:
        return self._accumulated >= self.accumulation_steps

    def _forward(self, batch: Any, following: Future[Any] | None) -> Any:
        """Run the model. `following` gives the next batch, if this one is trained on."""
        return self._model_fwd(batch)

    def _backward(self, losses: torch.Tensor) -> None:
        """As in TorchRec, a subclass may replace it, for instance to scale the loss."""
        losses.sum().backward()

    def _step_optimizer(self) -> None:
        assert self._optimizer is not None
        self._optimizer.step()

    def _move(self, batch: Any) -> Any:
        return move_batch(batch, self._device)

    def _prepare(self, batch: Any, readers: Readers) -> Any:
        """Get a batch ready for its step. It runs on the router's thread, and is collective."""
        return batch

    def _queue_of(self, iterator: Iterator[Any]) -> _Queue:
        if not hasattr(iterator, "__next__"):
            raise TypeError(
                f"progress takes an iterator. Pass iter() of the {type(iterator).__name__}."
            )
        key = 0 if self._chains else id(iterator)
        if not self._chains:
            self._drop_stale_queues()
        if key not in self._queues:
            self._queues[key] = _Queue(iterator, UnevenBatchPadder(self._comm, self._device))
        queue = self._queues[key]
        if queue.iterator is not iterator or queue.is_rewound():
            queue.go_on_with(iterator)
        return queue

    def _drop_stale_queues(self) -> None:
        for key in [key for key, queue in self._queues.items() if queue.is_stale()]:
            queue = self._queues.pop(key)
            is_loss = queue.steps == 1 and any(read.result().found for read in queue.loaded)
            if is_loss and self._dropped_after_one_step:
                warnings.warn(
                    "progress gets a new iterator at each call, so the two batches that it read "
                    "ahead are lost. Pass the same iterator, or use chain_iterators=True.",
                    stacklevel=4,
                )
            self._dropped_after_one_step = is_loss

    def _load(self, queue: _Queue) -> None:
        def load() -> Read:
            read = queue.padder.read(self._source(queue.iterator))
            try:
                found = read.found
                for stage in [*self._stages, self._move]:
                    found = tuple([stage(batch) for batch in found])
                return read._replace(found=found)
            except Exception as error:
                return Read((), error)

        queue.loaded.append(self._loader.submit(load))

    def _source(self, iterator: Iterator[Any]) -> Iterator[Any]:
        if (held := self._held_back) is None:
            return iterator

        def take() -> Any:
            while len(held) <= _READ_AHEAD:
                held.append(next(iterator))
            return held.popleft()

        return itertools.starmap(take, [()])

    def _route(self, queue: _Queue) -> None:
        loaded, readers, padder = queue.loaded.popleft(), self._readers or [], queue.padder

        def route() -> list[Any]:
            read = loaded.result()
            self._loader.join()
            found = padder.next_batch(read, digest(readers))
            agreed = readers if padder.checksums_were_equal else []
            return [self._prepare(batch, agreed) for batch in found]

        queue.routed.append(self._router.submit(route))


class TrainPipelineSparseDist(TrainPipelineBase):
    """A TrainPipelineBase that also sends the next batch's ids to their shards during a step.

    Offloaded tables fetch that batch's rows there too.

    It sees in each step which of the batch's KeyedJaggedTensors go into which collections.
    Features that the model builds or edits itself are routed when they are looked up.

    Args:
        semi_sync_from: From the batch with this number on, counted from 0, the next batch is
            looked up before this one's update. So its rows are one step stale.
        stash_gradients: From that batch on, dense layers step by the last batch's gradients.
        options: Those of TrainPipelineBase.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        device: Device,
        *,
        custom_model_fwd: Forward | None = None,
        semi_sync_from: int | None = None,
        stash_gradients: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(model, optimizer, device, custom_model_fwd, **options)
        fused = [module for module in model.modules() if isinstance(module, Fused)]
        if any(module.engine.store.bind().offloads for module in fused):  # Overlap the disk reads.
            self._router = Worker(self._device)
        if semi_sync_from is not None:
            _check_count("semi_sync_from", semi_sync_from, least=0)
        elif stash_gradients:
            raise ValueError("stash_gradients is part of semi-sync training. Pass semi_sync_from.")
        else:
            fused = [module for module in fused if module.engine.gains_from_prefetching()]
        self._collections, self._engines = fused, [module.engine for module in fused]
        # Ids are mapped in their own step: ahead of it, they could evict rows that are in use.
        self._maps_ids = bool(id_maps_in(model))
        self._edited: set[int] = set()
        self._semi_sync_from, self._early = semi_sync_from, EarlyLookups()
        self._stash: dict[torch.Tensor, Any] | None = {} if stash_gradients else None

    def is_semi_sync(self) -> bool:
        """Return whether the next step looks the batch after it up early."""
        return self._semi_sync_from is not None and self.batches_run >= self._semi_sync_from

    def _forward(self, batch: Any, following: Future[Any] | None) -> Any:
        if not self.is_semi_sync():
            result = self._model_fwd(batch)
            self._note_readers(batch)
            return result
        with self._early.standing_in(self._collections):
            result = self._model_fwd(batch)
        self._note_readers(batch)
        if following is not None and following.exception() is None and following.result():
            self._router.join()
            found = tensors_in(following.result(), KeyedJaggedTensor)
            readers = [(i, e) for i, e in self._readers or [] if i < len(found)]
            checksums = ranks_of(self._model).sync("looking up early", [digest(readers)])
            for i, e in readers if (checksums == checksums[0]).all() else []:
                self._early.look_up(self._collections[e], found[i])
        return result

    def _step_optimizer(self) -> None:
        if self._stash is not None and self.is_semi_sync():
            is_first = not self._stash
            swap_gradients(self._model, self._stash)
            if is_first and self._stash and not any(e.store.deferred for e in self._engines):
                return
        super()._step_optimizer()

    def _note_readers(self, batch: Any) -> None:
        if not self._engines:
            return
        found = dict(enumerate(map(prefetched_routes_of, tensors_in(batch, KeyedJaggedTensor))))
        self._edited |= {i for i, routes in found.items() if routes and routes.was_edited}
        readers = [
            (i, self._engines.index(engine))
            for i, routes in found.items()
            if routes and i not in self._edited
            for engine in routes.readers
            if engine in self._engines
        ]
        if not readers and self._readers is None and not self._maps_ids:
            warnings.warn(
                "routing cannot overlap with compute, since the model does not give the "
                "batch's own KeyedJaggedTensors to its collections. Build them in the loader.",
                PerformanceWarning,
                stacklevel=5,
            )
        self._readers = readers

    def _prepare(self, batch: Any, readers: Readers) -> Any:
        if not self._engines:
            return batch
        batch = map_batch(_ready_for_routes, batch)
        found = tensors_in(batch, KeyedJaggedTensor)
        for i, e in readers:
            if i < len(found):
                self._engines[e].prefetch_route(found[i], self._comm)
        return batch


def _check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise ValueError(f"{name} is {value!r}. Use a whole number from {least} up.")


def _is_training(model: nn.Module) -> bool:
    """Return the model's mode. Users call eval() on it as often as on what wraps it."""
    while isinstance(model, DistributedModelParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    if not model.training:
        return False
    modes = (part.training for part in model.modules() if list(part.parameters(recurse=False)))
    if not next(modes, True) and not any(modes):
        raise ValueError(
            f"the pipeline's {type(model).__name__} is in training mode, and all its layers are in "
            "eval mode. Call train() or eval() on the model that the pipeline was given."
        )
    return True


def _ready_for_routes(part: Any) -> Any:
    return with_prefetched_routes(part) if isinstance(part, KeyedJaggedTensor) else part
