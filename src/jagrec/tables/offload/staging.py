"""A back end over offloaded tables: give a route's rows slots, and run the kernels on those."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagrec.kernels import BackendName, bind_backend
from jagrec.kernels.interface import TABLE, Backend, Route, Table
from jagrec.kernels.optimizers import Hyperparameters
from jagrec.support.devices import is_gpu, stream_of, upload
from jagrec.tables.offload.copies import LOCK
from jagrec.tables.offload.store import Purpose, fetch_rows
from jagrec.tables.offload.tensor import Offloaded, store_of
from jagrec.tables.sharded import phantom


def bind_checker(name: BackendName, tables: Sequence[Table]) -> Backend:
    """A back end that knows only the tables' shapes, which is enough to route a batch."""
    shapes = [phantom(weight.shape, weight.dtype, weight.device) for weight, *_ in tables]
    return bind_backend(name, [Table(shape, False, None, (), 0, 0) for shape in shapes])


def over_any(backend: Backend, tables: Sequence[Table]) -> Backend:
    """`backend.over`, for tables that may be offloaded."""
    if any(isinstance(table.weight, Offloaded) for table in tables):
        return StagingBackend(backend, tables)
    return backend.over(tables)


class StagingBackend:
    """Every call finds its rows anew, so any may be evicted between a look-up and its update."""

    def __init__(self, backend: Backend, tables: Sequence[Table]) -> None:
        self._backend, self._tables = backend, tables
        self._stores = {t: s for t, table in enumerate(tables) if (s := store_of(table.weight))}
        self._bound: tuple[int, Backend] = (-1, backend)
        self._stream: Any = None
        for store in self._stores.values():
            if not (store.cache_size or store.device.type == "cpu" or backend.name == "triton"):
                raise ValueError("only Triton reads MANAGED tables. Use MANAGED_CACHING instead.")

    def __getattr__(self, name: str) -> Any:
        """Leave whatever reads no rows to the wrapped back end."""
        return getattr(self._backend, name)

    def look_up(self, route: Route, output: Tensor | None = None) -> Tensor:
        with LOCK:
            route = self._in_slots(route, Purpose.LOOK_UP)
            return self._kernels().look_up(route, output)

    def weight_gradients(self, route: Route, gradients: Tensor) -> Tensor:
        with LOCK:
            route = self._in_slots(route, Purpose.READ)
            return self._kernels().weight_gradients(route, gradients)

    def update(
        self,
        route: Route,
        gradients: Tensor,
        hyperparameters: Sequence[Hyperparameters],
        steps: Tensor,
    ) -> None:
        with LOCK:
            route = self._in_slots(route, Purpose.UPDATE)
            self._kernels().update(route, gradients, hyperparameters, steps)

    def prefetch(self, route: Route) -> None:
        """Fetch a route's rows ahead. On a GPU the copies join the step's stream, in order."""
        if self._stream is None and is_gpu(route.rows.device):  # No step has shown its stream yet.
            return
        route.host_rows()  # On the caller's stream.
        with self._stream or contextlib.nullcontext():
            slots = torch.from_numpy(self._slots(route, Purpose.PREFETCH))
        tables = route.lookups[:, TABLE].tolist()
        for table, (first, end) in zip(tables, route.id_bounds().T, strict=True):
            store = self._stores.get(table)
            if store is not None and not store.cache_size and store.device.type == "cpu":
                for tensor in self._tables[table].weight, *self._tables[table].state:
                    _slots_of(tensor).index_select(0, slots[first:end])  # Faults its pages in.

    def _in_slots(self, route: Route, purpose: Purpose) -> Route:
        if is_gpu(device := route.rows.device):
            self._stream = stream_of(device)
        return route._replace(rows=upload(self._slots(route, purpose), device))

    def _slots(self, route: Route, purpose: Purpose) -> np.ndarray:
        ids, tables = route.host_rows().contiguous().numpy(), route.lookups.numpy()[:, TABLE]
        order = tables.argsort(kind="stable")
        runs = np.ascontiguousarray(route.id_bounds().T[order])
        firsts = tables[order].searchsorted(np.arange(len(self._tables) + 1)).tolist()
        stores = [
            (store, firsts[t], firsts[t + 1])
            for t, store in self._stores.items()
            if firsts[t] < firsts[t + 1]
            and (purpose is not Purpose.UPDATE or self._tables[t].optimizer is not None)
        ]
        return fetch_rows(stores, ids, runs, purpose)

    def _kernels(self) -> Backend:
        resizes = sum(store.resizes for store in self._stores.values())
        if resizes != self._bound[0]:
            self._bound = resizes, self._backend.over(list(map(_on_slots, self._tables)))
        return self._bound[1]


def _on_slots(table: Table) -> Table:
    if (store := store_of(table.weight)) is None:
        return table
    state = tuple(map(_slots_of, table.state))
    return table._replace(
        weight=_slots_of(table.weight), state=state, row_of=store.row_of, own_rows=store.height
    )


def _slots_of(tensor: Tensor) -> Tensor:
    assert isinstance(tensor, Offloaded)
    return tensor.array.slots if tensor.dim() == 2 else tensor.array.slots[:, 0]
