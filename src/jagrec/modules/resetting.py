"""Give a collection's rows that have a new owner initial weights and optimizer state."""

from collections.abc import Mapping

import numpy as np

from jagrec.kernels.initial import fill_rows
from jagrec.modules.collection import Collection
from jagrec.modules.fused import Fused
from jagrec.optim.step_tracking import tracker_of
from jagrec.support import torch_compat
from jagrec.tables.resets import reset_weights, state_fills


def reset_rows(collection: Collection, changed: Mapping[str, tuple[np.ndarray, int]]) -> None:
    """`changed` has each table's rows and the seed of their values, alike on all ranks."""
    if not changed:
        return
    store = collection.engine.store if isinstance(collection, Fused) else None
    weights = torch_compat.weights_of_children(collection.table_modules())
    states, fills = store.state() if store else [], []
    for t, (config, weight) in enumerate(zip(collection.configs, weights, strict=True)):
        if config.name in changed:
            rows, seed = changed[config.name]
            if store is not None and store.changes is not None:
                store.changes.mark(t, rows)
            fills += reset_weights(config, weight, rows, seed)
            if store is None or t in store.dense:
                tracker_of(weight).reset_state(weight, rows)
            else:
                options = store.optimizers[store.optimizer_of[t]].options
                fills += state_fills(states[t], options, weight, rows)
    fill_rows(fills)
