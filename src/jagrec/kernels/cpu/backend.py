"""Bind tables to the Numba kernels, and launch them."""

from array import array
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from jagrec.jagged import KeyedJaggedTensor
from jagrec.jagged.validation import check_tensors
from jagrec.kernels.cpu import lookup, ownership, summing, update
from jagrec.kernels.cpu.cutting import cut_bags
from jagrec.kernels.cpu.grouping import MOST_DIGIT_BITS, group_keys
from jagrec.kernels.cpu.records import RECORDS
from jagrec.kernels.cpu.route import route_driver
from jagrec.kernels.cpu.threads import Argument, count_workers, spans_of
from jagrec.kernels.indices import Indices, indices_of, usual_indices_on_cpu
from jagrec.kernels.interface import BAGS, KEY, Layout, Route, Table, Uses
from jagrec.kernels.memory import Recycler, allocate
from jagrec.kernels.optimizers import Hyperparameters
from jagrec.kernels.optimizers.sgd import SGD
from jagrec.kernels.records import TableRecord, record_of
from jagrec.kernels.reference.backend import ReferenceBackend

_CPU = torch.device("cpu")
_NAMES = {
    torch.int32: "int32",
    torch.int64: "int64",
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
}
_NOTHING = torch.empty(0, device=_CPU)
_NO_SPAN = [0, 0]
_BYTES_PER_ID = 32  # What handling an id costs beside its row, as bytes moved.
_TASKS_PER_WORKER = 4  # So that one that is done can help the others.


class NumbaBackend(ReferenceBackend):
    name = "numba"
    dtype, _device = torch.float32, _CPU  # Not read from the tables, since there may be none.

    def __init__(self, tables: Sequence[Table], recycler: Recycler | None = None) -> None:
        self._tables = tables  # Also keeps alive the memory that the records point to.
        records = [_record(table) for table in tables]
        self._records = torch.tensor(records, dtype=torch.int64, device=_CPU)
        self._records_span = spans_of(self._records)
        self._pool_cost = sum(record.pool_cost for record in records) // (len(records) or 1)
        self._update_cost = sum(record.update_cost for record in records) // (len(records) or 1)
        self._compiled: set[str] = set()
        self._recycler = recycler or Recycler()
        self._hyperparameters: tuple[Sequence[Hyperparameters], Tensor] = ((), _NOTHING)
        self._without_decay: list[bool] = []
        self._scratch: list[Tensor] = []
        self._scratch_spans: list[int] = []
        self._room = (0, 0)

    def over(self, tables: Sequence[Table]) -> "NumbaBackend":
        return NumbaBackend(tables, self._recycler)

    def route(
        self, features: KeyedJaggedTensor, layout: Layout, weighted: bool, skip: bool
    ) -> tuple[Route, Sequence[int]]:
        if weighted or not (indices := usual_indices_on_cpu(features)):
            check_tensors(features, weighted, self._device)
            indices = indices_of(features)
        weights = features.weights() if weighted else None
        if indices and (route := self._route_valid(indices, weights, layout)):
            return route, ()
        # The reference words the error, or skips the ids that are out of range.
        return super().route(features, layout, weighted, skip)

    def cut_bags(self, route: Route, cuts: Sequence[Sequence[int]]) -> Route:
        counts, ids = np.array([len(of_one) for of_one in cuts]), len(route.rows)
        first_bags = np.append(0, ((counts - 1) * route.lookups.numpy()[:, BAGS]).cumsum())
        first_cuts = np.append(0, counts.cumsum())
        given = map(torch.from_numpy, (np.concatenate(cuts), first_cuts, first_bags))
        rows = self._recycler.empty((ids,), np.int64)
        offsets = self._recycler.empty((int(first_bags[-1]) + 1,), np.int64)
        order = self._recycler.empty((0 if route.weights is None else ids,), np.int64)
        offsets[0], workers = 0, count_workers(ids * _BYTES_PER_ID)
        bags = route.lookups, route.rows, route.offsets
        cut_bags.complete(len(cuts), workers, *bags, *given, rows, offsets[1:], order)
        weights = None if route.weights is None else route.weights.index_select(0, order)
        return Route(route.lookups[:0], rows, offsets, weights, ())

    def group(self, keys: Tensor, limit: int) -> Uses:
        size, bits = len(keys), max(limit - 1, 0).bit_length()
        counts, scratch, results, offsets = (
            self._recycler.empty(shape, np.int64)
            for shape in [(1 << MOST_DIGIT_BITS,), (2, size), (3, size), (size + 1,)]
        )
        group_keys.complete(1, 1, keys, bits, counts, scratch, results, offsets)
        (distinct, order, index), count = results, int(counts[0])
        return Uses(distinct[:count], order, offsets[: count + 1], index)

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        return self._recycler.empty(shape, np.float32)

    def look_up(self, route: Route, output: Tensor | None = None) -> Tensor:
        self._compile("pool_kernel", lookup.pool_kernel)
        output = self.empty(route.shape) if output is None else output
        self._run_bags(route, _or_nothing(route.weights), output, backward=False)
        return output

    def weight_gradients(self, route: Route, gradients: Tensor) -> Tensor:
        self._compile("dot_kernel", lookup.dot_kernel)
        per_id = gradients.new_empty(len(route.rows))
        self._run_bags(route, per_id, gradients, backward=True)
        return per_id

    def update(
        self,
        route: Route,
        gradients: Tensor,
        hyperparameters: Sequence[Hyperparameters],
        steps: Tensor,
    ) -> None:
        if hyperparameters != self._hyperparameters[0]:
            self._compile_update([h.l2 == 0 for h in hyperparameters])
            records = torch.tensor(hyperparameters, dtype=torch.float64, device=_CPU)
            self._hyperparameters = hyperparameters, records
        ids = route.rows.shape[0]
        if ids >= 2**31 - 1:  # Chains of uses are int32.
            raise ValueError(f"one update takes fewer than 2**31 ids, and this has {ids:,}.")
        workers = count_workers(ids * self._update_cost)
        spare = len(self._tables) // (2 * workers) if workers > 1 else 1
        ownership.update_tables.complete(
            workers * max(1, min(_TASKS_PER_WORKER, spare)),
            workers,
            self._records_span,
            self._hyperparameters[1],
            steps,
            route.lookups,
            route.rows,
            route.offsets,
            _or_nothing(route.weights),
            gradients,
            workers,
            self._scratch_for(workers, max(ids, route.offsets.shape[0]) + 2),
        )

    def _route_valid(self, batch: Indices, weights: Tensor | None, layout: Layout) -> Route | None:
        ids, lengths, given_offsets = batch
        room = ids.shape[0] * layout.most_readers
        workers = count_workers(16 * (room + layout.bags))  # A word in and a word out.
        key_ids = array("q", bytes(8 * workers * layout.key_bags.shape[0]))
        offsets = self._recycler.empty((layout.bags + 1,), np.int64)
        rows = self._recycler.empty((room,), np.int64)
        driver = route_driver(_NAMES[lengths.dtype], _NAMES[ids.dtype])
        scratch = [key_ids.buffer_info()[0], 8 * len(key_ids)]
        inputs = layout.lookups, lengths, _or_nothing(given_offsets), ids, layout.key_bags, scratch
        if not driver.run(workers, workers, self._records_span, *inputs, offsets, rows):
            return None
        if weights is not None:
            by_key = weights.float().split(np.diff(key_ids[: len(key_ids) // workers]).tolist())
            weights = torch.cat([by_key[key] for key in layout.lookups[:, KEY].tolist()])
        if not layout.even:
            rows = rows[: int(offsets[-1])]
        return Route(layout.lookups, rows, offsets, weights, layout.shape)

    def _run_bags(self, route: Route, per_id: Argument, vectors: Tensor, backward: bool) -> None:
        workers = count_workers((route.rows.shape[0] + route.offsets.shape[0]) * self._pool_cost)
        lookup.run_bags.complete(
            workers * _TASKS_PER_WORKER if workers > 1 else 1,
            workers,
            self._records_span,
            route.lookups,
            route.rows,
            route.offsets,
            per_id,
            vectors,
            backward,
        )

    def _compile(self, field: str, kernel_for: Callable[[int, str], int]) -> None:
        if field not in self._compiled and self._tables:
            self._set(field, [kernel_for(*_row_format(table)) for table in self._tables])
            self._compiled.add(field)

    def _compile_update(self, without_decay: list[bool]) -> None:
        if without_decay == self._without_decay:
            return
        kernels = [
            _update_kernels(table, without_decay[table.param_group]) for table in self._tables
        ]
        fields = ("scatter_kernel", "fold_kernel", "update_kernel", "table_kernel", "linear")
        for field, addresses in zip(fields, zip(*kernels, strict=True), strict=True):
            self._set(field, addresses)
        self._without_decay = without_decay

    def _set(self, field: str, values: Sequence[int]) -> None:
        self._records.numpy()[:, TableRecord._fields.index(field)] = values

    def _scratch_for(self, workers: int, ids: int) -> list[int]:
        """The update's scratch tensors, sized for the worst case. Unused pages cost nothing."""
        if workers != self._room[0] or not ids <= self._room[1] <= 8 * ids:
            room = ids + ids // 4
            each = [
                (room, torch.int64),
                (room, torch.int64),
                (room, torch.float32),
                (2 * room * RECORDS["Use"].itemsize, torch.uint8),  # Hot rows have one more.
                (room, torch.int32),
                (room * summing.SLOTS_PER_USE, torch.int32),
                (summing.SUMS, torch.float32),
            ]
            self._scratch = allocate([((workers * size,), dtype) for size, dtype in each])
            self._scratch_spans, self._room = spans_of(*self._scratch), (workers, room)
        return self._scratch_spans


def _row_format(table: Table) -> tuple[int, str]:
    return table.dim, f"packed{table.bits}" if table.bits else _NAMES[table.weight.dtype]


def _update_kernels(table: Table, without_decay: bool) -> tuple[int, int, int, int, bool]:
    if table.optimizer is None:
        return 0, 0, 0, 0, False
    dim, dtype = _row_format(table)
    linear = table.optimizer == SGD and without_decay and dtype == "float32"
    by_row = update.update_kernel(
        dim, dtype, table.optimizer, table.statistics is not None, table.only_measures
    )
    return (
        update.scatter_kernel(dim),
        update.fold_kernel(dim),
        by_row,
        summing.table_kernel(),
        linear,
    )


def _record(table: Table) -> TableRecord:
    row_bytes = table.weight.nbytes // len(table.weight)
    state_bytes = sum(tensor.nbytes for tensor in table.state) // len(table.weight)
    return record_of(
        table,
        pitch=table.weight.stride(0),
        pool_cost=max(row_bytes, 2 * table.dim) + _BYTES_PER_ID,
        update_cost=2 * (row_bytes + state_bytes + _BYTES_PER_ID) if table.optimizer else 0,
    )


def _or_nothing(tensor: Tensor | None) -> Tensor | list[int]:
    return _NO_SPAN if tensor is None else tensor
