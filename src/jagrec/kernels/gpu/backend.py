"""Bind tables to the Triton kernels, and launch them. Only routing waits for the device."""

import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagrec.jagged import KeyedJaggedTensor
from jagrec.jagged.ops import offsets_from_lengths, running_totals
from jagrec.jagged.validation import check_tensors
from jagrec.kernels.factors import factors_at
from jagrec.kernels.gpu import launching, lookup, route, update
from jagrec.kernels.gpu.launching import blocks_of, launch, upload
from jagrec.kernels.gpu.records import Form, form_of, record_of
from jagrec.kernels.indices import index_tensors
from jagrec.kernels.interface import (
    BAGS,
    KEY,
    START,
    STATE_SLOTS,
    STRIDE,
    TABLE,
    Hyperparameters,
    Layout,
    Route,
    Table,
)
from jagrec.kernels.reference import ReferenceBackend

PIECE = 64  # The most gradients that are added one after another.
_ROWS_IN_FLIGHT, _IDS_AT_ONCE = 4, 8


class TritonBackend(ReferenceBackend):
    """Cutting bags and grouping ids are the reference's: sorts, which PyTorch does well."""

    name = "triton"

    def __init__(self, tables: Sequence[Table]) -> None:
        super().__init__(tables)
        self._bind(tables)

    def over(self, tables: Sequence[Table]) -> "TritonBackend":
        """They may be in pinned host memory."""
        other = copy.copy(self)
        other._bind(tables)
        return other

    def route(
        self, features: KeyedJaggedTensor, layout: Layout, weighted: bool, skip: bool
    ) -> tuple[Route, Sequence[int]]:
        check_tensors(features, weighted, self._device)
        if found := self._route_good_batch(features, layout, weighted):
            return found, ()
        # The reference puts the fault into words, or skips the ids that are out of range.
        return super().route(features, layout, weighted, skip)

    def look_up(self, route: Route, output: Tensor | None = None) -> Tensor:
        output = self.empty(route.shape) if output is None else output
        self._run_bags(route, route.weights, output, backward=False)
        return output

    def weight_gradients(self, route: Route, gradients: Tensor) -> Tensor:
        per_id = gradients.new_empty(len(route.rows))
        self._run_bags(route, per_id, gradients, backward=True)
        return per_id

    def update(
        self, route: Route, gradients: Tensor, rules: Sequence[Hyperparameters], steps: Tensor
    ) -> None:
        lookups = route.lookups.numpy()
        lookups, count = lookups[self._trains[lookups[:, TABLE]]], len(route.rows)
        if not (count and len(lookups)):
            return
        keys, *uses = self._sorted_uses(route, lookups, gradients)
        run_starts = torch.searchsorted(keys, keys[::PIECE].contiguous())
        numbers = (
            upload(self._factors(rules, steps), self._device),
            upload(steps.numpy(), self._device),
        )
        for number, form, _, is_aligned in self._by_form(lookups, gradients):
            assert form.formula is not None
            rows = max(launching.TILE // form.width, 1)
            shared = self._records, keys, *uses, self.empty((len(run_starts), form.width))
            sizes = {"WIDTH": form.width, "COUNT": rows, "PIECE": PIECE, "ALIGNED": is_aligned}
            programs = blocks_of(len(run_starts), rows) * (count > PIECE)
            launch(update.sum_later_pieces, programs, *shared, run_starts, count, number, **sizes)
            launch(
                *(update.update_rows, blocks_of(count, rows), *shared, *numbers, count, number),
                **sizes,
                ELEMENT=form.element,
                FORMULA=form.formula.value,
                IS_CUT=form.is_cut,
                MEASURES=form.only_measures,
            )

    def _bind(self, tables: Sequence[Table]) -> None:
        self._tables, forms = tables, list(map(form_of, tables))
        self._forms = list(dict.fromkeys(forms))
        numbers = list(map(self._forms.index, forms))
        *bases, self._all_rows = running_totals([len(table.weight) for table in tables])
        records = np.array(list(map(record_of, tables, numbers, bases)), np.int64)
        self._records, self._form_of = upload(records, self._device), np.array(numbers, np.int64)
        self._trains = np.array([table.formula is not None for table in tables], bool)
        self._is_aligned = np.array(list(map(_is_aligned, tables)), bool)

    def _by_form(
        self, lookups: np.ndarray, vectors: Tensor
    ) -> Iterator[tuple[int, Form, np.ndarray, bool]]:
        """Each form's number and lookups, and whether their rows and vectors are all aligned."""
        forms = self._form_of[lookups[:, TABLE]]
        for number in np.unique(forms).tolist():
            mine = lookups[forms == number]
            is_askew = (mine[:, [START, STRIDE]] % 4).any() or vectors.data_ptr() % 16
            is_aligned = bool(self._is_aligned[mine[:, TABLE]].all() and not is_askew)
            yield number, self._forms[number], mine, is_aligned

    def _route_good_batch(
        self, features: KeyedJaggedTensor, layout: Layout, weighted: bool
    ) -> Route | None:
        if not layout.bags or (tensors := index_tensors(features)) is None:
            return None
        ids, lengths, given_offsets = tensors
        lookups, key_bags = (
            upload(t.numpy(), self._device) for t in (layout.lookups, layout.key_bags)
        )
        source = offsets_from_lengths(lengths.long())
        key_ids = source[key_bags]
        counts = key_ids.diff()[lookups[:, KEY]]
        ends = counts.cumsum(0)
        room = len(ids) * layout.most_readers
        rows, sources = source.new_empty(room), source.new_empty(room * weighted)
        offsets, is_bad = source.new_zeros(layout.bags + 1), source.new_zeros(1)
        bags = launching.TILE // _IDS_AT_ONCE
        blocks = blocks_of(layout.lookups[:, BAGS].max(), bags)
        launch(
            *(route.route, blocks * len(lookups), self._records, lookups, key_bags, ids, source),
            *(
                ends - key_ids[1:][lookups[:, KEY]],
                rows,
                offsets,
                sources,
                is_bad,
                len(ids),
                room,
                blocks,
            ),
            COUNT=bags,
            TILE=launching.TILE,
            WEIGHTED=weighted,
        )
        if given_offsets is not None:
            is_bad += (given_offsets != source).any()
        verdict = torch.stack([is_bad[0], *lengths.long().aminmax(), source[-1], ends[-1]])
        has_fault, shortest, longest, total, kept = verdict.tolist()
        if has_fault or shortest < 0 or not longest <= total == len(ids):
            return None
        weights = features.weights().float().index_select(0, sources[:kept]) if weighted else None
        return Route(layout.lookups, rows[:kept], offsets, weights, layout.shape)

    def _run_bags(
        self, route: Route, per_id: Tensor | None, vectors: Tensor, backward: bool
    ) -> None:
        has_long_bags = len(route.rows) > 2 * len(route.offsets)
        for _, form, lookups, is_aligned in self._by_form(route.lookups.numpy(), vectors):
            bags = max(launching.TILE // form.width, 1)
            blocks = blocks_of(lookups[:, BAGS].max(), bags)
            launch(
                *(lookup.pool, blocks * len(lookups), self._records, upload(lookups, self._device)),
                *(route.rows, route.offsets, _or_any(per_id, vectors), vectors.data_ptr(), blocks),
                ELEMENT=form.element,
                BITS=form.bits,
                WIDTH=form.width,
                COUNT=bags,
                ALIGNED=is_aligned,
                AT_ONCE=_ROWS_IN_FLIGHT if has_long_bags else 1,
                WEIGHTED=per_id is not None,
                BACKWARD=backward,
            )

    def _sorted_uses(self, route: Route, lookups: np.ndarray, gradients: Tensor) -> list[Tensor]:
        """The sorted keys, which are -1 for ids of other lookups, their order, and the uses."""
        rows, bags = route.rows, launching.TILE // _IDS_AT_ONCE
        keys = torch.full_like(
            rows, -1, dtype=torch.int32 if self._all_rows < 2**31 else torch.int64
        )
        uses = [
            torch.empty_like(rows, dtype=kind) for kind in (torch.int64, torch.float32, torch.int32)
        ]
        blocks = blocks_of(lookups[:, BAGS].max(), bags)
        launch(
            *(
                update.list_uses,
                blocks * len(lookups),
                self._records,
                upload(lookups, self._device),
            ),
            *(
                rows,
                route.offsets,
                _or_any(route.weights, uses[1]),
                keys,
                *uses,
                gradients.data_ptr(),
                blocks,
            ),
            COUNT=bags,
            AT_ONCE=_IDS_AT_ONCE,
            WEIGHTED=route.weights is not None,
        )
        return [*keys.sort(stable=True), *uses]

    def _factors(self, rules: Sequence[Hyperparameters], steps: Tensor) -> np.ndarray:
        @functools.cache
        def of(rule: int, step: int, formula: Any) -> Any:
            return factors_at(rules[rule], max(step, 1), len(STATE_SLOTS.get(formula, ())) > 1)

        pairs = zip(self._tables, steps.tolist(), strict=True)
        return np.array([of(table.rule, step, table.formula) for table, step in pairs], np.float32)


def _is_aligned(table: Table) -> bool:
    weight = table.weight
    state = (tensor.data_ptr() % 16 for tensor in table.state)
    start = weight.data_ptr() % (4 * weight.element_size())
    return not (table.dim % 4 or weight.stride(0) % 4 or start or any(state))


def _or_any(tensor: Tensor | None, unread: Tensor) -> Tensor:
    return unread.detach() if tensor is None else tensor.contiguous()
