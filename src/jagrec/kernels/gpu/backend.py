"""Bind tables to the Triton kernels, and launch them. Only `route` waits for the device."""

import copy
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from jagrec.jagged import KeyedJaggedTensor
from jagrec.jagged.ops import running_totals
from jagrec.jagged.validation import check_tensors, checked_features
from jagrec.kernels.gpu import factors, formulas, launching, lookup, routing, update
from jagrec.kernels.gpu.launching import blocks_of, launch
from jagrec.kernels.gpu.records import Variant, variant_of
from jagrec.kernels.indices import indices_of
from jagrec.kernels.interface import BAGS, START, STRIDE, TABLE, Layout, Route, Table
from jagrec.kernels.optimizers.base import Factors, Hyperparameters
from jagrec.kernels.records import record_of
from jagrec.kernels.reference.backend import ReferenceBackend
from jagrec.kernels.verdicts import Verdicts
from jagrec.support.devices import constant, is_capturing

PIECE = 64  # The most gradients that are added one after another.
_ROWS_IN_FLIGHT, _IDS_AT_ONCE = 4, 8


class TritonBackend(ReferenceBackend):
    """The GPU back end. `cut_bags` and `group` are the reference's, since PyTorch sorts well."""

    name = "triton"

    def __init__(self, tables: Sequence[Table]) -> None:
        super().__init__(tables)
        self._bind(tables)

    def over(self, tables: Sequence[Table]) -> "TritonBackend":
        """The same back end over other tables, which may be in pinned host memory."""
        other = copy.copy(self)
        other._bind(tables)
        return other

    def route(
        self, features: KeyedJaggedTensor, layout: Layout, weighted: bool, skip: bool
    ) -> tuple[Route, Sequence[int]]:
        started = self._start_route(features, layout, weighted)
        found = started and routing.wait_for(started, skip, self.copies_rows)
        return found or super().route(features, layout, weighted, skip)  # It words the error.

    def route_without_waiting(
        self,
        features: KeyedJaggedTensor,
        layout: Layout,
        weighted: bool,
        verdicts: Verdicts,
        counts: bool,
    ) -> Route | None:
        counts = counts or not is_capturing(self._device)  # A replay's may be others.
        if (started := self._start_route(features, layout, weighted, counts)) is None:
            return None
        route = routing.leave_to_device(started, verdicts.status, verdicts.batch)
        explain = functools.partial(checked_features, features, layout.table_features)
        verdicts.expect(functools.partial(explain, weighted, False, self._device))
        return route

    def look_up(self, route: Route, output: Tensor | None = None) -> Tensor:
        output = self.empty(route.shape) if output is None else output
        self._run_bags(route, route.weights, output, backward=False)
        return output

    def weight_gradients(self, route: Route, gradients: Tensor) -> Tensor:
        per_id = gradients.new_zeros(len(route.rows))
        self._run_bags(route, per_id, gradients, backward=True)
        return per_id

    def update(
        self,
        route: Route,
        gradients: Tensor,
        hyperparameters: Sequence[Hyperparameters],
        steps: Tensor,
    ) -> None:
        lookups = route.lookups.numpy()
        lookups, count = lookups[self._trains[lookups[:, TABLE]]], len(route.rows)
        if not (count and len(lookups)):
            return
        keys, *uses = self._sorted_uses(route, lookups, gradients)
        run_starts = torch.searchsorted(keys, keys[::PIECE].contiguous())
        records, by_table = self._on_device(self._records), self._factors(hyperparameters, steps)
        for number, variant, _, is_aligned in self._by_variant(lookups, gradients):
            assert variant.kind is not None
            rows = max(launching.TILE // variant.width, 1)
            shared = records, keys, *uses, self.empty((len(run_starts), variant.width))
            sizes = {"WIDTH": variant.width, "COUNT": rows, "PIECE": PIECE, "ALIGNED": is_aligned}
            programs = blocks_of(len(run_starts), rows) if count > PIECE else 0
            launch(update.sum_later_pieces, programs, *shared, run_starts, count, number, **sizes)
            arguments = *shared, by_table, steps, count, number
            launch(
                update.update_rows,
                blocks_of(count, rows),
                *arguments,
                **sizes,
                **formulas.constants_of(variant.kind),
                ELEMENT=variant.element,
                IS_CUT=variant.is_cut,
                MEASURES=variant.only_measures,
            )

    def _bind(self, tables: Sequence[Table]) -> None:
        self._tables, variants = tables, list(map(variant_of, tables))
        self._variants = list(dict.fromkeys(variants))
        numbers = list(map(self._variants.index, variants))
        *bases, self._all_rows = running_totals([len(table.weight) for table in tables])
        records = [
            record_of(table, table.weight.stride(0) * table.weight.itemsize, variant=n, base=base)
            for table, n, base in zip(tables, numbers, bases, strict=True)
        ]
        self._records = np.array(records, np.int64)
        self._variant_of = np.array(numbers, np.int64)
        self._trains = np.array([table.optimizer is not None for table in tables], bool)
        self._groups = [table.param_group for table in tables]
        self._corrects_bias = [bool(t.optimizer and t.optimizer.corrects_bias) for t in tables]
        self._is_aligned = np.array(list(map(_is_aligned, tables)), bool)

    def _by_variant(
        self, lookups: np.ndarray, vectors: Tensor
    ) -> Iterator[tuple[int, Variant, np.ndarray, bool]]:
        """Each variant's number and lookups, and whether their rows and vectors are all aligned."""
        variants = self._variant_of[lookups[:, TABLE]]
        for number in np.unique(variants).tolist():
            mine = lookups[variants == number]
            is_askew = (mine[:, [START, STRIDE]] % 4).any() or vectors.data_ptr() % 16
            is_aligned = bool(self._is_aligned[mine[:, TABLE]].all() and not is_askew)
            yield number, self._variants[number], mine, is_aligned

    def _on_device(self, array: np.ndarray) -> Tensor:
        return constant(array, self._device)

    def _start_route(
        self, features: KeyedJaggedTensor, layout: Layout, weighted: bool, counts: bool = True
    ) -> routing.Unchecked | None:
        """Return None for a batch that is plainly malformed, or has no bags."""
        check_tensors(features, weighted, self._device, reads_contents=False)
        indices, weights = indices_of(features), features.weights() if weighted else None
        if indices is None or not layout.bags or not features.may_agree():
            return None
        promised = features.promised_offset_per_key() if counts else None
        return routing.start(self._on_device(self._records), indices, weights, layout, promised)

    def _run_bags(
        self, route: Route, per_id: Tensor | None, vectors: Tensor, backward: bool
    ) -> None:
        has_long_bags = len(route.rows) > 2 * len(route.offsets)
        for _, variant, lookups, is_aligned in self._by_variant(route.lookups.numpy(), vectors):
            bags = max(launching.TILE // variant.width, 1)
            blocks = blocks_of(lookups[:, BAGS].max(), bags)
            inputs = *map(self._on_device, (self._records, lookups)), route.rows, route.offsets
            arguments = *inputs, _or_any(per_id, vectors), vectors.data_ptr(), blocks
            launch(
                lookup.pool,
                blocks * len(lookups),
                *arguments,
                ELEMENT=variant.element,
                BITS=variant.bits,
                WIDTH=variant.width,
                COUNT=bags,
                ALIGNED=is_aligned,
                AT_ONCE=_ROWS_IN_FLIGHT if has_long_bags else 1,
                WEIGHTED=per_id is not None,
                BACKWARD=backward,
            )

    def _sorted_uses(self, route: Route, lookups: np.ndarray, gradients: Tensor) -> list[Tensor]:
        """The sorted keys, which are -1 for ids of other lookups, their order, and the uses."""
        rows, bags = route.rows, max(launching.TILE // (4 * _IDS_AT_ONCE), 1)  # An id a thread.
        key_dtype = torch.int32 if self._all_rows < 2**31 else torch.int64
        keys = torch.full_like(rows, -1, dtype=key_dtype)
        uses = [torch.empty_like(rows, dtype=d) for d in (torch.int64, torch.float32, torch.int32)]
        blocks, weights = blocks_of(lookups[:, BAGS].max(), bags), _or_any(route.weights, uses[1])
        inputs = *map(self._on_device, (self._records, lookups)), rows, route.offsets, weights
        arguments = *inputs, keys, *uses, gradients.data_ptr(), blocks
        constants = {"COUNT": bags, "AT_ONCE": _IDS_AT_ONCE, "WEIGHTED": route.weights is not None}
        launch(update.list_uses, blocks * len(lookups), *arguments, **constants)
        return [*keys.sort(stable=True), *uses]

    def _factors(self, hyperparameters: Sequence[Hyperparameters], steps: Tensor) -> Tensor:
        by_table = np.array(hyperparameters, np.float64)[self._groups]
        options = self._on_device(np.column_stack([by_table, self._corrects_bias]))
        found, count = self.empty((len(steps), len(Factors._fields))), len(steps)
        launch(factors.factors_at, blocks_of(count, 128), options, steps, found, count, COUNT=128)
        return found


def _is_aligned(table: Table) -> bool:
    weight = table.weight
    state = (tensor.data_ptr() % 16 for tensor in table.state)
    start = weight.data_ptr() % (4 * weight.element_size())
    return not (table.dim % 4 or weight.stride(0) % 4 or start or any(state))


def _or_any(tensor: Tensor | None, unread: Tensor) -> Tensor:
    return unread.detach() if tensor is None else tensor.contiguous()
