"""The trainer's SGD, Adam and Adagrad: fused steps, with the state of PyTorch's classes.

Those classes import Dynamo, which takes seconds, and spend more on a small step than its kernel.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from jagrec.kernels.cpu.adam import adam_step
from jagrec.optim.keyed import Closure, KeyedOptimizer, run_closure


class _Dense(KeyedOptimizer):
    _slots: ClassVar[tuple[str, ...]] = ()  # The state that has a parameter's shape.

    def __init__(self, parameters: Sequence[Tensor], **options: Any) -> None:
        group = {"params": list(parameters), "weight_decay": 0, "maximize": False, **options}
        group["fused"] = True
        super().__init__({str(i): p for i, p in enumerate(parameters)}, defaultdict(dict), [group])

    def step(self, closure: Closure = None) -> Any:
        loss, (group,) = run_closure(closure), self.param_groups
        if reached := [parameter for parameter in group["params"] if parameter.grad is not None]:
            states = [self.state[p] or self._new_state(p) for p in reached] if self._slots else []
            lists = [[state[slot] for state in states] for slot in (*self._slots, "step")]
            common = {name: group[name] for name in ("lr", "weight_decay", "maximize")}
            with torch.no_grad():
                self._update(group, [reached, [p.grad for p in reached], *lists], common)
        return loss

    step.hooked = True  # type: ignore[attr-defined]  # So that PyTorch adds no profiler's range.

    def _new_state(self, parameter: Tensor) -> dict[str, Tensor]:
        state = self.state[parameter]
        state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
        state.update({slot: torch.zeros_like(parameter) for slot in self._slots})
        return state

    def _update(self, group: dict[str, Any], lists: list[Any], common: dict[str, Any]) -> None:
        """`lists` are the parameters, their gradients, each slot, and the counts of steps."""
        raise NotImplementedError


class SGD(_Dense):
    def _update(self, group: dict[str, Any], lists: list[Any], common: dict[str, Any]) -> None:
        plain: dict[str, Any] = {"momentum": 0, "dampening": 0, "nesterov": False}
        sgd(lists[0], lists[1], [None] * len(lists[0]), fused=True, **plain, **common)


class Adam(_Dense):
    _slots = "exp_avg", "exp_avg_sq"

    def _update(self, group: dict[str, Any], lists: list[Any], common: dict[str, Any]) -> None:
        if all(map(_is_usual, itertools.chain(*lists))):
            return adam_step(
                list(zip(*lists, strict=True)), group["lr"], group["betas"], group["eps"]
            )
        (beta1, beta2), step = group["betas"], cast(Any, adam)
        options = {"beta1": beta1, "beta2": beta2, "eps": group["eps"], "amsgrad": False}
        step(*lists[:-1], [], lists[-1], fused=True, **options, **common)


class Adagrad(_Dense):
    _slots = ("sum",)

    def _update(self, group: dict[str, Any], lists: list[Any], common: dict[str, Any]) -> None:
        is_fused = all(parameter.is_cpu for parameter in lists[0])
        adagrad(*lists, fused=is_fused or None, lr_decay=0, eps=group["eps"], **common)  # type: ignore[misc]


def _is_usual(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, Parameter) and tensor.layout is torch.strided
    return is_plain and tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous()
