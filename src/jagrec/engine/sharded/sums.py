"""Routes that add up vectors which lie anywhere in a buffer.

A buffer counts as a table in which a row starts at every element. So the pooling kernel can combine
what ranks have sent, and sum gradients by the transposed look-up.
"""

import numpy as np
import torch
from torch import Tensor

from jagrec.engine.layouts import id_counts, make_route
from jagrec.engine.runs import progressions, repeat, starts_of
from jagrec.kernels.interface import BAGS, START, STRIDE, Backend, Route, Table, Uses
from jagrec.support.devices import upload


def over_buffer(backend: Backend, buffer: Tensor, widths: np.ndarray) -> Backend:
    """Return the back end over a table for each width, whose row r is buffer[r:r + width]."""
    flat = buffer.view(-1)
    views = [
        flat.as_strided((len(flat) - width + 1, width), (1, 1))
        if width <= len(flat)
        else flat.new_zeros(1, width)
        for width in widths.tolist()
    ]
    return backend.over([Table(view, False, None, (), 0, 0) for view in views])


def transpose(
    route: Route, uses: Uses, counts: np.ndarray, ids: np.ndarray, scales: Tensor | None
) -> Route:
    """Return the route that sums each distinct row's gradients.

    Its lookup i sums ids[i] gradients for counts[i] rows. Its rows are positions in the gradient
    that `route` indexes. `scales` has a factor a bag.
    """
    lookups, lengths, device = route.lookups.numpy(), route.offsets.diff(), route.rows.device
    at = progressions(lookups[:, START], lookups[:, STRIDE], lookups[:, BAGS], device)
    weights = route.weights
    if scales is not None:
        scales = repeat(scales, lengths, device, len(route.rows))
        weights = scales if weights is None else weights * scales
    rows = repeat(at, lengths, device, len(route.rows)).index_select(0, uses.order)
    weights = None if weights is None else weights.index_select(0, uses.order)
    return make_route(counts, rows, uses.offsets.diff(), weights, ids)


def shifted(route: Route, shifts: np.ndarray) -> Route:
    if not shifts.any():
        return route
    return route._replace(rows=route.rows + repeat(shifts, id_counts(route), route.rows.device))


def add_runs(
    terms: np.ndarray, fan: np.ndarray, widths: np.ndarray, bags: np.ndarray, device: torch.device
) -> Route:
    """Return a route whose lookup i adds fan[i] runs of bags[i] vectors, starting at `terms`."""
    within = progressions(np.zeros_like(bags), widths, bags, device)
    lengths = repeat(fan, bags, device)
    shifts = repeat(starts_of(fan), bags, device) - (lengths.cumsum(0) - lengths)
    total = int(fan @ bags)
    term = repeat(shifts, lengths, device, total).add_(torch.arange(total, device=device))
    rows = upload(terms, device).index_select(0, term).add_(repeat(within, lengths, device, total))
    return make_route(bags, rows, lengths, ids=fan * bags)
