"""Loss scaling for fp16, with tables that update themselves within a backward pass."""

from typing import Any

import torch
from torch import Tensor, nn

from jagrec.comm.communicator import Communicator

FIRST_SCALE = 2.0**13
_STEPS_TO_GROW, _LARGEST_SCALE = 2000, 2.0**24


class LossScaler:
    """Stands in for the dense optimizer, and splits a backward pass at the pooled embeddings.

    The pass of the scaled loss ends there. `step` unscales all gradients, and lets the tables have
    theirs only if no rank has an overflow. So, unlike with deferred updates, they stay fused.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, tables: nn.Module, ranks: Communicator
    ) -> None:
        self.scale, self.clean_steps, self.skipped_steps = FIRST_SCALE, 0, 0
        self._optimizer, self._ranks = optimizer, ranks
        self._cut: list[Tensor] = []
        tables.register_forward_hook(self._cut_graph)

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()

    def step(self) -> None:
        """Collective."""
        (pooled, stand_in), self._cut = self._cut, []
        owners = [stand_in, *(p for group in self._optimizer.param_groups for p in group["params"])]
        gradients = [owner.grad for owner in owners if owner.grad is not None]
        are_finite = torch.stack([gradient.isfinite().all() for gradient in gradients])
        if self._ranks.meet("checking for overflow", [not are_finite.all()]).any():
            self.scale, self.clean_steps = self.scale / 2, 0
            self.skipped_steps += 1
            return
        for gradient in gradients:
            gradient.div_(self.scale)
        pooled.backward(stand_in.grad)
        self._optimizer.step()
        self.clean_steps += 1
        if self.clean_steps % _STEPS_TO_GROW == 0:
            self.scale = min(self.scale * 2, _LARGEST_SCALE)

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("scale", "clean_steps", "skipped_steps")}

    def _cut_graph(self, _: nn.Module, __: Any, pooled: Tensor) -> Tensor:
        self._cut = [pooled, pooled.detach().requires_grad_()]
        return self._cut[1]
