"""Optimizers that treat a parameter as rows. Each can be fused, or used like any other."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from jagrec.kernels.counters import make_key
from jagrec.kernels.interface import STATE_SLOTS, vector_dtype
from jagrec.kernels.reference.formulas import update_rows
from jagrec.kernels.reference.noise import round_stochastically
from jagrec.optim.keyed import Closure, run_closure
from jagrec.tables.optimizers import check_options, formula_of, rule_of


class _RowOptimizer(torch.optim.Optimizer):
    """A dense gradient updates every row, and a sparse one the rows that it has.

    A parameter of fewer than two dimensions is one row.
    """

    _family: str

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        check_options(self._family, {**self.defaults, **param_group})
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # PyTorch rounds state to its parameter's dtype, and ours is at least float32.
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for key, parameter in zip(keys, parameters, strict=True):
            for name, saved in state_dict["state"].get(key, {}).items():
                if name != "step":
                    wide = saved.to(parameter.device, vector_dtype(parameter), copy=True)
                    self.state[parameter][name] = wide

    @torch.no_grad()
    def step(self, closure: Closure = None) -> Any:
        loss = run_closure(closure)
        for g, group in enumerate(self.param_groups):
            for p, parameter in enumerate(group["params"]):
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group, make_key(g, p))
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any], key: int) -> None:
        formula, dtype = formula_of(self._family, group), vector_dtype(parameter)
        table = parameter.flatten(1) if parameter.dim() > 1 else parameter.reshape(1, -1)
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.int64, device="cpu")
            start = group.get("initial_accumulator_value", 0)
            for slot in STATE_SLOTS[formula]:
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
        slots = [state[slot.name] for slot in STATE_SLOTS[formula]]
        touched_slots = [tensor[touched] for tensor in slots]
        update_rows(formula, rule_of(self._family, group), step, weight, gradient, touched_slots)
        table[touched] = round_stochastically(weight, table.dtype, key, step, rows)
        for tensor, updated in zip(slots, touched_slots, strict=True):
            tensor[touched] = updated
        if table.data_ptr() != parameter.data_ptr():  # Flattening had to copy.
            parameter.copy_(table.view_as(parameter))


class RowWiseAdagrad(_RowOptimizer):
    """Adagrad with one sum for each row: s += mean(g²); w -= lr * g / (√s + eps).

    Weight decay joins the gradient; if decoupled, it scales w by 1 - lr * weight_decay instead.
    """

    _family = "RowWiseAdagrad"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults)


class _RowAdam(_RowOptimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "maximize": maximize})


class PartialRowWiseAdam(_RowAdam):
    """AdamW with one second moment for each row, of mean(g²)."""

    _family = "PartialRowWiseAdam"


class LAMB(_RowAdam):
    """AdamW's direction u, decay included, scaled for each row: w -= lr * (‖w‖ / ‖u‖) * u."""

    _family = "LAMB"
