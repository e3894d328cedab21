"""Training loops in which the next batches are loaded, copied and routed during this one's step."""

import contextlib
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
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


class _Queue:
    """What has been taken from one iterator and not yet run."""

    def __init__(self, iterator: Iterator[Any], padder: UnevenBatchPadder) -> None:
        self.iterator, self.padder = iterator, padder
        self.loaded: deque[Future[Any]] = deque()
        self.routed: deque[Future[Any]] = deque()
        self._epoch = torch_compat.epoch_marker(iterator)

    def is_stale(self) -> bool:
        """Return whether nobody else has the iterator any more, or it has started over."""
        is_rewound = torch_compat.epoch_marker(self.iterator) is not self._epoch
        return sys.getrefcount(self.iterator) <= 2 or is_rewound


class TrainPipelineBase:
    """A training loop that loads the next batches, and copies them to the device, during a step.

    `model(batch)`, or `custom_model_fwd(batch)`, returns (loss, output). In eval mode it runs under
    no_grad, and nothing is trained. A rank whose data ends early runs batches of no samples until
    every rank's has.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        device: Device,
        custom_model_fwd: Callable[[Any], tuple[torch.Tensor, Any]] | None = None,
    ) -> None:
        self._model, self._optimizer = model, optimizer
        self._forward = custom_model_fwd or model
        self._device = with_index(torch.device(device or "cpu"))
        self._comm = ranks_of(model).for_background_thread()
        self._loader = Worker(self._device)
        is_inline = gains_nothing_from_a_thread(self._comm, self._device)
        self._router = Worker(self._device, is_inline)
        self._queues: dict[int, _Queue] = {}
        self._readers: Readers | None = None
        self.last_wait_seconds = 0.0  # For the loader, once the last step was done.

    def progress(self, dataloader_iter: Iterator[Any]) -> Any:
        """Run the next batch, and return its output. Raises StopIteration when there is none.

        Two more batches are read ahead, and wait for the next call with this iterator. Nothing
        runs in the background between calls.
        """
        if isinstance(dataloader_iter, EvenBatches):  # It must not run on the loader's thread.
            dataloader_iter = dataloader_iter.source
        queue = self._queue_of(dataloader_iter)
        if not queue.routed:
            self._load(queue)
            self._route(queue)
            self._load(queue)
        current = queue.routed.popleft()
        if isinstance(failure := current.exception(), RankError):
            raise failure
        if failure is None and not current.result():
            wait(queue.loaded)
            del self._queues[id(dataloader_iter)]
            raise StopIteration
        self._router.join()
        self._route(queue)
        self._load(queue)
        # If the model drops a tensor of its batch, the loader must not reuse that in this step.
        held = tensors_in(current.result()) if failure is None and is_gpu(self._device) else []
        try:
            return self._step(*current.result())
        finally:
            started = time.perf_counter()
            wait(queue.loaded)
            self.last_wait_seconds = time.perf_counter() - started
            wait(queue.routed)
            held.clear()

    def reset(self) -> None:
        """Drop the batches that were read ahead."""
        self._queues.clear()

    def _step(self, batch: Any) -> Any:
        trains = _is_training(self._model)
        if trains:
            self._optimizer.zero_grad()
        # The graph of a kept output would hold on to its rows in an id map.
        with contextlib.nullcontext() if trains else torch.no_grad():
            result = self._forward(batch)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"a pipeline's model returns (loss, output), and this one a "
                f"{type(result).__name__}. Wrap it, as DLRMTrain does, or pass custom_model_fwd."
            )
        if trains:
            result[0].sum().backward()
            self._optimizer.step()
        return result[1]

    def _prepare(self, batch: Any, readers: Readers) -> Any:
        """Get a batch ready for its step. It runs on the router's thread, and is collective."""
        return batch

    def _queue_of(self, iterator: Iterator[Any]) -> _Queue:
        if not hasattr(iterator, "__next__"):
            raise TypeError(
                f"progress takes an iterator. Pass iter() of the {type(iterator).__name__}."
            )
        for key in [key for key, queue in self._queues.items() if queue.is_stale()]:
            del self._queues[key]
        if id(iterator) not in self._queues:
            padder = UnevenBatchPadder(self._comm, self._device)
            self._queues[id(iterator)] = _Queue(iterator, padder)
        return self._queues[id(iterator)]

    def _load(self, queue: _Queue) -> None:
        def load() -> Read:
            read = queue.padder.read(queue.iterator)
            try:
                return read._replace(found=tuple(move_batch(b, self._device) for b in read.found))
            except Exception as error:
                return Read((), error)

        queue.loaded.append(self._loader.submit(load))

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
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        device: Device,
        *,
        custom_model_fwd: Callable[[Any], tuple[torch.Tensor, Any]] | None = None,
    ) -> None:
        super().__init__(model, optimizer, device, custom_model_fwd)
        engines = [module.engine for module in model.modules() if isinstance(module, Fused)]
        self._engines = [engine for engine in engines if engine.gains_from_prefetching()]
        if any(engine.store.bind().offloads for engine in engines):  # Overlap the disk reads.
            self._router = Worker(self._device)
        # Ids are mapped in their own step: ahead of it, they could evict rows that are in use.
        self._maps_ids = bool(id_maps_in(model))
        self._edited: set[int] = set()

    def _step(self, batch: Any) -> Any:
        output = super()._step(batch)
        if self._engines:
            found = dict(enumerate(map(prefetched_routes_of, _features_in(batch))))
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
                    stacklevel=3,
                )
            self._readers = readers
        return output

    def _prepare(self, batch: Any, readers: Readers) -> Any:
        if not self._engines:
            return batch
        batch = map_batch(_ready_for_routes, batch)
        found = _features_in(batch)
        for i, e in readers:
            if i < len(found):
                self._engines[e].prefetch_route(found[i], self._comm)
        return batch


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


def _features_in(batch: Any) -> list[KeyedJaggedTensor]:
    parts: list[Any] = []
    map_batch(parts.append, batch)
    return [part for part in parts if isinstance(part, KeyedJaggedTensor)]
