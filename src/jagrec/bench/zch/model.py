"""The DLRM-DCNv2 that both suites train."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import jagrec
from jagrec.bench.contenders import dense_parameters
from jagrec.data.batch import Batch


class Shape(NamedTuple):
    dim: int
    bottom: list[int]  # Hidden sizes, here and at the top.
    top: list[int]
    cross_layers: int
    rank: int


class Learner:
    """A DLRM-DCNv2 with its optimizers. Without an `id_map`, ids have to be row numbers."""

    def __init__(
        self,
        shape: Shape,
        keys: Sequence[str],
        dense_inputs: int,
        table_rows: int,
        id_map: Any,
        **options: Any,
    ) -> None:
        small: Any = {"weight_init_min": -0.01, "weight_init_max": 0.01}
        mean = jagrec.PoolingType.MEAN
        configs = [
            jagrec.EmbeddingBagConfig(table_rows, shape.dim, key, pooling=mean, **small)
            for key in keys
        ]
        self.tables: Any = jagrec.FusedEmbeddingBagCollection(
            configs, jagrec.RowWiseAdagrad, {"lr": 0.05}
        )
        if id_map is not None:
            jagrec.manage_collisions(self.tables, id_map, **options)
        layers = [*shape.bottom, shape.dim], [*shape.top, 1], shape.cross_layers, shape.rank
        self.model = jagrec.DLRMTrain(jagrec.DLRM_DCN(self.tables, dense_inputs, *layers))
        self._optimizer = torch.optim.Adam(dense_parameters(self.model), 0.002, fused=True)

    def step(self, batch: Batch) -> Tensor:
        """Train on the batch, and return the predictions from before the update."""
        self._optimizer.zero_grad()
        loss, (_, logits, _) = self.model(batch)
        loss.backward()
        self._optimizer.step()
        return logits.sigmoid()

    @torch.no_grad()
    def predict(self, batch: Batch) -> Tensor:
        return self.model.eval()(batch)[1][1].sigmoid()
