"""Give rows that have a new owner their initial values, and the state of an unused row."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagrec.kernels.counters import make_key
from jagrec.kernels.initial import uniform_rows
from jagrec.tables import weights
from jagrec.tables.configs import TableConfig
from jagrec.tables.sharded import pieces_of

# The state that does not start at zero, and the option that it starts at.
_STARTS = {"sum": "initial_accumulator_value", "step_size": "lr"}


def reset_weights(config: TableConfig, weight: Tensor, rows: np.ndarray, seed: int) -> None:
    """Every rank gives the same `rows`, and resets what it holds of them."""
    drawn = None
    if config.init_fn is not None:
        rows = np.sort(rows)
        drawn = _drawn(config, weight, rows, seed)
    low, high = config.get_weight_init_min(), config.get_weight_init_max()
    for piece, (first_row, column), inside in _cells(weight, rows):
        chosen, width = torch.from_numpy(rows[inside]).to(piece.device), piece.size(1)
        if drawn is None:
            values = uniform_rows(chosen, column, width, make_key(seed, config.name), low, high)
        else:
            values = drawn[inside, column : column + width]
        piece.index_copy_(0, chosen - first_row if first_row else chosen, values.to(piece))


def reset_state(
    state: Mapping[str, Any], options: Mapping[str, Any], weight: Tensor, rows: np.ndarray
) -> None:
    for name, tensor in state.items():
        if isinstance(tensor, Tensor) and tensor.shape[:1] == weight.shape[:1]:
            start = options.get(_STARTS.get(name, ""), 0)
            for piece, origin, inside in _cells(tensor, rows):
                piece.index_fill_(
                    0, torch.from_numpy(rows[inside] - origin[0]).to(piece.device), start
                )


def _cells(tensor: Tensor, rows: np.ndarray) -> Iterator[tuple[Tensor, tuple[int, ...], Any]]:
    """Through .data, so that graphs and kept gradients of other rows stay valid."""
    for piece, origin in pieces_of(tensor):
        is_whole = piece.size(0) == tensor.size(0)
        inside = slice(None) if is_whole else (rows >= origin[0]) & (rows < origin[0] + len(piece))
        yield piece.data, origin, inside


def _drawn(config: TableConfig, weight: Tensor, rows: np.ndarray, seed: int) -> Tensor:
    values = torch.zeros(len(rows), weight.size(1), dtype=weight.dtype, device="cpu")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(make_key(seed, config.name, int(rows.sum())))
        try:
            weights.initialise(config, values, seed)
        except RuntimeError as error:
            raise ValueError(
                f"the init_fn of table '{config.name}' has to fill any number of rows, since it "
                f"also resets evicted ones. On {list(values.shape)}: {error}"
            ) from error
    return values
