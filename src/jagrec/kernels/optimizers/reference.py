"""What reference formulas are written with, and the torch.optim class that runs them unfused."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from jagrec.kernels.optimizers.base import Hyperparameters, OptimizerKind, OptimizerSpec
from jagrec.kernels.rng import make_key, round_stochastically


@dataclass
class Rows:
    """Rows that a reference formula, `formula(rows, hyperparameters)`, updates in place."""

    w: Tensor  # [n, dim]
    g: Tensor
    state: Sequence[Tensor]
    step: int  # from 1 up
    # If they lack columns: the statistics of the whole rows, or a list for their share of those.
    statistics: Tensor | None = None
    sums_of_squares: list[Tensor] | None = None

    def update(self, kind: OptimizerKind, h: Hyperparameters) -> None:
        self.g = h.sign * self.g
        if h.l2:
            self.g.add_(self.w, alpha=h.l2)
        kind.reference(self, h._replace(lr=h.lr / (1 + (self.step - 1) * h.lr_decay)))

    def descend(self, direction: Tensor, h: Hyperparameters) -> None:
        """Apply decoupled decay, and then take the step."""
        if h.decay:
            self.w.mul_(1 - h.lr * h.decay)
        self.w.sub_(direction, alpha=h.lr)

    def gradient_mean_square(self) -> Tensor:
        """[n]: the mean of g² over each whole row."""
        self._measure((self.g, self.g))
        return self.g.square().mean(1) if self.statistics is None else self.statistics[:, 0]

    def norms(self, x: Tensor, y: Tensor) -> Sequence[Tensor]:
        """[n, 1] each: ‖x‖ and ‖y‖ over each whole row, both times some common factor."""
        self._measure((x, x), (y, y))
        if self.statistics is None:
            return x.norm(dim=1, keepdim=True), y.norm(dim=1, keepdim=True)
        return self.statistics[:, :2].sqrt().split(1, dim=1)

    def norms_with_sum(self, x: Tensor, scale: Tensor, decay: float) -> Sequence[Tensor]:
        """The `norms` of w and of scale * x + decay * w. It follows gradient_mean_square."""
        w = self.w
        self._measure((w, w), (w, x), (x, x))
        if self.statistics is None:
            return w.norm(dim=1, keepdim=True), (scale * x + decay * w).norm(dim=1, keepdim=True)
        ww, wx, xx = self.statistics[:, 1:].split(1, dim=1)
        return ww.sqrt(), (scale * (scale * xx + 2 * decay * wx) + decay**2 * ww).relu().sqrt()

    def _measure(self, *pairs: tuple[Tensor, Tensor]) -> None:
        if self.sums_of_squares is not None:
            self.sums_of_squares += [(x * y).sum(1) for x, y in pairs]


class RowOptimizer(torch.optim.Optimizer):
    """An optimizer that treats a parameter as rows. It can be fused, or used like any other.

    A dense gradient updates every row, and a sparse one the rows that it has. A parameter of fewer
    than two dimensions is one row.
    """

    spec: ClassVar[OptimizerSpec]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.spec.check({**self.defaults, **param_group})
        inspect.unwrap(torch.optim.Optimizer.add_param_group)(self, param_group)  # Without Dynamo.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group in self.param_groups:  # TorchRec's class saves fewer options.
            group.update(self.defaults | group)
        # PyTorch rounds state to its parameter's dtype, and ours is at least float32.
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for key, parameter in zip(keys, parameters, strict=True):
            for name, saved in state_dict["state"].get(key, {}).items():
                if name != "step":
                    wide = saved.to(parameter.device, _state_dtype(parameter), copy=True)
                    self.state[parameter][name] = wide

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for g, group in enumerate(self.param_groups):
            for p, parameter in enumerate(group["params"]):
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group, make_key(g, p))
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any], key: int) -> None:
        kind, dtype = self.spec.kind_for(group), _state_dtype(parameter)
        table = parameter.flatten(1) if parameter.dim() > 1 else parameter.reshape(1, -1)
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.int64, device="cpu")
            start = group.get("initial_accumulator_value", 0)
            for slot in kind.state:
                shape = table.shape[:1] if slot.per_row else table.shape
                state[slot.name] = table.new_full(shape, start, dtype=dtype)
        step = int(state["step"].add_(1))

        rows = torch.arange(len(table), device=table.device)
        touched: Tensor | slice = slice(None)
        if gradient.is_sparse and parameter.dim() > 1 and gradient.sparse_dim() == 1:
            gradient = gradient.to(dtype).coalesce()
            rows = touched = gradient.indices()[0]
            gradient = gradient.values()
        gradient = gradient.to_dense().reshape(len(rows), table.size(1)).to(dtype)
        weight = table[touched].to(dtype)
        # TorchRec saves per-row state as [rows, 1].
        slots = [state[s.name].view(-1) if s.per_row else state[s.name] for s in kind.state]
        touched_slots = [tensor[touched] for tensor in slots]
        Rows(weight, gradient, touched_slots, step).update(kind, self.spec.hyperparameters(group))
        table[touched] = round_stochastically(weight, table.dtype, key, step, rows)
        for tensor, updated in zip(slots, touched_slots, strict=True):
            tensor[touched] = updated
        if table.data_ptr() != parameter.data_ptr():  # Flattening had to copy.
            parameter.copy_(table.view_as(parameter))


def _state_dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)
