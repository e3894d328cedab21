"""Give rows that have a new owner their initial values, and the state of an unused row.

Every rank has the same rows to reset, and resets what it holds of them.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagrec.kernels.interface import Fill
from jagrec.kernels.rng import make_key
from jagrec.support.devices import upload
from jagrec.tables import weights
from jagrec.tables.configs import TORCH_DTYPES, TableConfig
from jagrec.tables.sharded import Sharded

# The state that does not start at zero, and the option that it starts at.
_STARTS = {"sum": "initial_accumulator_value", "step_size": "lr"}


def reset_weights(config: TableConfig, weight: Tensor, rows: np.ndarray, seed: int) -> list[Fill]:
    """Reset rows. Returns the part that is left for `fill_rows`, which does all tables at once."""
    if config.init_fn is None:
        low, high = config.get_weight_init_min(), config.get_weight_init_max()
        key = make_key(seed, config.name)
        return [
            Fill(shard, at, rows[held], key, low, high) for shard, at, held in _shards(weight, rows)
        ]
    rows = np.sort(rows)
    drawn = _drawn(config, weight.dtype, rows, seed)
    for shard, (row, column), held in _shards(weight, rows):
        values = upload(drawn[held, column : column + shard.size(1)], shard.device)
        shard[upload(rows[held] - row, shard.device)] = values
    return []


def check_init_fn(config: TableConfig) -> None:
    if config.init_fn is not None:
        _drawn(config, TORCH_DTYPES[config.data_type], np.arange(1), 0)


def state_fills(
    state: Mapping[str, Any], options: Mapping[str, Any], weight: Tensor, rows: np.ndarray
) -> list[Fill]:
    """The fills that reset these rows of an optimizer's state."""
    fills = []
    for name, tensor in state.items():
        if isinstance(tensor, Tensor) and tensor.shape[:1] == weight.shape[:1]:
            start = float(options.get(_STARTS.get(name, ""), 0))
            fills += [
                Fill(c, at, rows[held], 0, start, start) for c, at, held in _shards(tensor, rows)
            ]
    return fills


def _shards(tensor: Tensor, rows: np.ndarray) -> Iterator[tuple[Tensor, tuple[int, int], Any]]:
    """Each shard, its origin, and which rows it has. As .data, so that graphs stay valid."""
    if not isinstance(tensor, Sharded):
        yield tensor.data, (0, 0), slice(None)
        return
    for piece, (row, *column) in zip(tensor.pieces, tensor.origins, strict=True):
        yield piece.data, (row, sum(column)), (rows >= row) & (rows < row + piece.size(0))


def _drawn(config: TableConfig, dtype: torch.dtype, rows: np.ndarray, seed: int) -> Tensor:
    values = torch.zeros(len(rows), config.embedding_dim, dtype=dtype, device="cpu")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(make_key(seed, config.name, int(rows.sum())))
        try:
            weights.initialise(config, values, seed)
        except RuntimeError as error:
            raise ValueError(
                f"the init_fn of table '{config.name}' has to fill any number of rows, since it "
                f"also resets evicted ones. Load given weights with load_state_dict. "
                f"On {list(values.shape)}: {error}"
            ) from error
    return values
