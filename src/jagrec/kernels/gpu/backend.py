"""Bind tables to the Triton kernels, and launch them. Only routing waits for the device."""

import copy
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from jagrec.jagged.ops import offsets_from_lengths, running_totals
from jagrec.kernels.compiled import CompiledBackend, Indices
from jagrec.kernels.gpu import formulas, launching, lookup, route, update
from jagrec.kernels.gpu.launching import blocks_of, launch, upload
from jagrec.kernels.gpu.records import Variant, variant_of
from jagrec.kernels.interface import BAGS, KEY, START, STRIDE, TABLE, Layout, Route, Table
from jagrec.kernels.optimizers.base import Factors, Hyperparameters, OptimizerKind, factors_at
from jagrec.kernels.records import record_of

PIECE = 64  # The most gradients that are added one after another.
_ROWS_IN_FLIGHT, _IDS_AT_ONCE = 4, 8


class TritonBackend(CompiledBackend):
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

    def look_up(self, route: Route, output: Tensor | None = None) -> Tensor:
        output = self.empty(route.shape) if output is None else output
        self._run_bags(route, route.weights, output, backward=False)
        return output

    def weight_gradients(self, route: Route, gradients: Tensor) -> Tensor:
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
        lookups = route.lookups.numpy()
        lookups, count = lookups[self._trains[lookups[:, TABLE]]], len(route.rows)
        if not (count and len(lookups)):
            return
        keys, *uses = self._sorted_uses(route, lookups, gradients)
        run_starts = torch.searchsorted(keys, keys[::PIECE].contiguous())
        factors = upload(self._factors(hyperparameters, steps), self._device)
        steps = upload(steps.numpy(), self._device)
        for number, variant, _, is_aligned in self._by_variant(lookups, gradients):
            assert variant.kind is not None
            rows = max(launching.TILE // variant.width, 1)
            shared = self._records, keys, *uses, self.empty((len(run_starts), variant.width))
            sizes = {"WIDTH": variant.width, "COUNT": rows, "PIECE": PIECE, "ALIGNED": is_aligned}
            programs = blocks_of(len(run_starts), rows) if count > PIECE else 0
            launch(update.sum_later_pieces, programs, *shared, run_starts, count, number, **sizes)
            arguments = *shared, factors, steps, count, number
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
        self._records = upload(np.array(records, np.int64), self._device)
        self._variant_of = np.array(numbers, np.int64)
        self._trains = np.array([table.optimizer is not None for table in tables], bool)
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

    def _route_valid(self, batch: Indices, weights: Tensor | None, layout: Layout) -> Route | None:
        if not layout.bags:
            return None
        (ids, lengths, given_offsets), weighted = batch, weights is not None
        lookups = upload(layout.lookups.numpy(), self._device)
        key_bags = upload(layout.key_bags.numpy(), self._device)
        source = offsets_from_lengths(lengths.long())
        key_ids = source[key_bags]
        counts = key_ids.diff()[lookups[:, KEY]]
        ends = counts.cumsum(0)
        room = len(ids) * layout.most_readers
        rows, sources = source.new_empty(room), source.new_empty(room if weighted else 0)
        offsets, is_bad = source.new_zeros(layout.bags + 1), source.new_zeros(1)
        bags = launching.TILE // _IDS_AT_ONCE
        blocks = blocks_of(layout.lookups[:, BAGS].max(), bags)
        shifts = ends - key_ids[1:][lookups[:, KEY]]
        inputs = self._records, lookups, key_bags, ids, source, shifts
        arguments = *inputs, rows, offsets, sources, is_bad, len(ids), room, blocks
        constants = {"COUNT": bags, "TILE": launching.TILE, "WEIGHTED": weighted}
        launch(route.route, blocks * len(lookups), *arguments, **constants)
        if given_offsets is not None:
            is_bad += (given_offsets != source).any()
        verdict = torch.stack([is_bad[0], *lengths.long().aminmax(), source[-1], ends[-1]])
        has_fault, shortest, longest, total, kept = verdict.tolist()
        if has_fault or shortest < 0 or not longest <= total == len(ids):
            return None
        weights = None if weights is None else weights.float().index_select(0, sources[:kept])
        return Route(layout.lookups, rows[:kept], offsets, weights, layout.shape)

    def _run_bags(
        self, route: Route, per_id: Tensor | None, vectors: Tensor, backward: bool
    ) -> None:
        has_long_bags = len(route.rows) > 2 * len(route.offsets)
        for _, variant, lookups, is_aligned in self._by_variant(route.lookups.numpy(), vectors):
            bags = max(launching.TILE // variant.width, 1)
            blocks = blocks_of(lookups[:, BAGS].max(), bags)
            inputs = self._records, upload(lookups, self._device), route.rows, route.offsets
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
        rows, bags = route.rows, launching.TILE // _IDS_AT_ONCE
        key_dtype = torch.int32 if self._all_rows < 2**31 else torch.int64
        keys = torch.full_like(rows, -1, dtype=key_dtype)
        uses = [torch.empty_like(rows, dtype=d) for d in (torch.int64, torch.float32, torch.int32)]
        blocks, weights = blocks_of(lookups[:, BAGS].max(), bags), _or_any(route.weights, uses[1])
        inputs = self._records, upload(lookups, self._device), rows, route.offsets, weights
        arguments = *inputs, keys, *uses, gradients.data_ptr(), blocks
        constants = {"COUNT": bags, "AT_ONCE": _IDS_AT_ONCE, "WEIGHTED": route.weights is not None}
        launch(update.list_uses, blocks * len(lookups), *arguments, **constants)
        return [*keys.sort(stable=True), *uses]

    def _factors(self, hyperparameters: Sequence[Hyperparameters], steps: Tensor) -> np.ndarray:
        @functools.cache
        def of(group: int, step: int, kind: OptimizerKind | None) -> Factors:
            corrects_bias = kind is not None and kind.corrects_bias
            return factors_at(hyperparameters[group], max(step, 1), corrects_bias)

        pairs = zip(self._tables, steps.tolist(), strict=True)
        return np.array(
            [of(table.param_group, step, table.optimizer) for table, step in pairs], np.float32
        )


def _is_aligned(table: Table) -> bool:
    weight = table.weight
    state = (tensor.data_ptr() % 16 for tensor in table.state)
    start = weight.data_ptr() % (4 * weight.element_size())
    return not (table.dim % 4 or weight.stride(0) % 4 or start or any(state))


def _or_any(tensor: Tensor | None, unread: Tensor) -> Tensor:
    return unread.detach() if tensor is None else tensor.contiguous()
