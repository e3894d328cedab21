"""Loss scaling for fp16, with tables that update themselves within a backward pass."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from jagrec.comm.communicator import Communicator
from jagrec.distributed.planner import collections_of
from jagrec.jagged import JaggedTensor, KeyedTensor

Sequences = dict[str, JaggedTensor]
FIRST_SCALE = 2.0**13
_STEPS_TO_GROW, _LARGEST_SCALE = 2000, 2.0**24


class LossScaler:
    """Stands in for the dense optimizer, and splits a backward pass at the collections' outputs.

    The pass of the scaled loss ends there. `step` unscales all gradients, and lets the tables have
    theirs only if no rank has an overflow. So, unlike with deferred updates, they stay fused.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, model: nn.Module, comm: Communicator
    ) -> None:
        self.scale, self.clean_steps, self.skipped_steps = FIRST_SCALE, 0, 0
        self._optimizer, self._comm = optimizer, comm
        self._cuts: list[tuple[Tensor, Tensor]] = []  # Outputs, and the leaves in their place.
        for collection in collections_of(model).values():
            collection.register_forward_hook(self._cut_graph)

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()

    def step(self) -> None:
        """Collective."""
        cuts, self._cuts = [cut for cut in self._cuts if cut[1].grad is not None], []
        owners = [leaf for _, leaf in cuts]
        owners += [p for group in self._optimizer.param_groups for p in group["params"]]
        gradients = [owner.grad for owner in owners if owner.grad is not None]
        are_finite = torch.stack([gradient.isfinite().all() for gradient in gradients])
        if self._comm.sync("checking for overflow", [not are_finite.all()]).any():
            self.scale, self.clean_steps = self.scale / 2, 0
            self.skipped_steps += 1
            return
        for gradient in gradients:
            gradient.div_(self.scale)
        torch.autograd.backward([output for output, _ in cuts], [leaf.grad for _, leaf in cuts])
        self._optimizer.step()
        self.clean_steps += 1
        if self.clean_steps % _STEPS_TO_GROW == 0:
            self.scale = min(self.scale * 2, _LARGEST_SCALE)

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("scale", "clean_steps", "skipped_steps")}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.scale, self.clean_steps = state["scale"], state["clean_steps"]
        self.skipped_steps = state["skipped_steps"]

    def _cut_graph(self, _: nn.Module, __: Any, output: KeyedTensor | Sequences) -> Any:
        if isinstance(output, KeyedTensor):
            return KeyedTensor(output.keys(), output.length_per_key(), self._leaf(output.values()))
        return {
            key: JaggedTensor(self._leaf(part.values()), part.weights_or_none(), part.lengths())
            for key, part in output.items()
        }

    def _leaf(self, output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        self._cuts.append((output, output.detach().requires_grad_()))
        return self._cuts[-1][1]
