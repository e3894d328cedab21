"""Deferred updates: a table's gradient waits in `weight.grad`, as a sparse tensor.

That is where zero_grad, loss scalers and clipping look for it.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from jagrec.engine.layouts import count_ids, row_by_row
from jagrec.jagged.ops import running_totals
from jagrec.kernels.interface import FIRST_BAG, TABLE, Formula, Route, Rule, Table
from jagrec.tables.store import TableStore

_ADD = Rule(-1.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)  # SGD at a rate of -1.
_versions = WeakIdKeyDictionary()  # Of each weight, when it was last given a gradient.


def keep_gradients(
    store: TableStore, route: Route, gradients: Tensor, tables: list[int] | None
) -> None:
    """Add the route's gradients to those of `tables`, or of all, with one entry for each row."""
    binding = store.bind()
    rows, compact_route = _renumber(route, [len(table.weight) for table in binding.tables])
    sums = [
        Table(
            gradients.new_zeros(max(len(distinct), 1), table.weight.size(1)),
            table.mean,
            Formula.SGD if table.formula else None,
            state=(),
            rule=0,
            key=0,
        )
        for table, distinct in zip(binding.tables, rows, strict=True)
    ]
    binding.backend.over(sums).update(compact_route, gradients, [_ADD], binding.trainable)

    weights = store.weights()
    for t in range(len(weights)) if tables is None else tables:
        weight, distinct, summed = weights[t], rows[t], sums[t]
        if weight.requires_grad:
            gradient = torch.sparse_coo_tensor(
                distinct[None],
                summed.weight[: len(distinct)],
                weight.shape,
                is_coalesced=True,
                check_invariants=False,
            )
            if gradient.dtype != weight.dtype:
                weight.grad_dtype = None  # Half-precision tables keep float32 gradients.
            weight.grad = gradient if weight.grad is None else weight.grad + gradient
            _versions[weight] = weight._version


def apply_kept_gradients(store: TableStore) -> None:
    """Update the tables that hold a gradient, and clear it."""
    weights = store.weights()
    waiting = [t for t, w in enumerate(weights) if w.grad is not None and w.requires_grad]
    if not waiting:
        return
    found = [_checked_gradient(weights[t], store.configs[t].name) for t in waiting]
    route = row_by_row(
        waiting,
        counts=[len(rows) for rows, _ in found],
        dims=[weights[t].size(1) for t in waiting],
        rows=torch.cat([rows for rows, _ in found]),
    )
    dtype = torch.float64 if any(w.dtype == torch.float64 for w in weights) else torch.float32
    store.update(route, torch.cat([values.reshape(-1).to(dtype) for _, values in found]), waiting)
    for t in waiting:
        weights[t].grad = None


def _renumber(route: Route, table_rows: list[int]) -> tuple[list[Tensor], Route]:
    """Each table's distinct rows, ascending, and the route into tables of only those rows."""
    device = route.rows.device
    in_memory = route.lookups[:, FIRST_BAG].argsort()
    counts = torch.tensor(count_ids(route), device="cpu")[in_memory]
    table_of_id = route.lookups[in_memory, TABLE].repeat_interleave(counts).to(device)
    bases = torch.tensor(running_totals(table_rows), device=device)
    distinct, index = (route.rows + bases[table_of_id]).unique(return_inverse=True)
    firsts = torch.searchsorted(distinct, bases)
    by_table = distinct.split(firsts.diff().tolist())
    rows = [part - base for part, base in zip(by_table, bases.tolist(), strict=False)]
    return rows, route._replace(rows=index - firsts[table_of_id])


def _checked_gradient(weight: Tensor, table: str) -> tuple[Tensor, Tensor]:
    """The rows and values of a gradient, which anyone may have edited since it was kept."""
    if _versions.pop(weight, weight._version) != weight._version:
        raise ValueError(
            f"table '{table}' was changed between backward() and its optimizer's step(). If a "
            "second optimizer holds it, build that one from in_backward_optimizer_filter()."
        )
    gradient = weight.grad
    assert gradient is not None
    if not gradient.is_sparse or gradient.sparse_dim() != 1:
        return torch.arange(len(weight), device=weight.device), gradient.to_dense()
    rows = gradient._indices()[0]
    if len(rows) and not 0 <= int(rows.min()) <= int(rows.max()) < len(weight):
        raise IndexError(f"the gradient of table '{table}' has rows outside of its {len(weight)}.")
    return rows, gradient._values()
