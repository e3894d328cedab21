"""Choose, parameter by parameter, an optimizer that steps within the backward pass."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from jagrec.tables.optimizers import choose_optimizer
from jagrec.tables.store import TableStore, fused_tables

Parameter = TypeVar("Parameter", bound=Tensor)


class Applied(NamedTuple):
    optimizer_type: type[torch.optim.Optimizer]
    kwargs: dict[str, Any]


_applied = (
    WeakIdKeyDictionary()
)  # For each plain parameter: an Applied, its hook's handle, its step.
_postponed = WeakIdKeyDictionary()


def apply_optimizer_in_backward(
    optimizer_class: type[torch.optim.Optimizer],
    params: Iterable[Tensor],
    optimizer_kwargs: Mapping[str, Any],
) -> None:
    """Have `params` updated by this optimizer within backward(), in place of any earlier one.

    A fused table switches to it. Any other parameter steps as soon as its gradient is complete,
    and a plain table keeps the choice when it is fused later.
    """
    if isinstance(params, Tensor):
        raise TypeError("params is one tensor. Pass a list of parameters.")
    parameters, fused = list(params), fused_tables()
    if not parameters:
        raise ValueError("params is empty.")
    applied = Applied(optimizer_class, dict(optimizer_kwargs))
    tables: dict[TableStore, list[int]] = {}
    for store, table in (fused[id(p)] for p in parameters if id(p) in fused):
        tables.setdefault(store, []).append(table)
    # Everything is built first, so that a bad option changes nothing.
    choices = {store: choose_optimizer(*applied) for store in tables}
    plain = [(p, _make_step(p, applied)) for p in parameters if id(p) not in fused]
    for store, positions in tables.items():
        store.set_optimizer(positions, choices[store])
    for parameter, step in plain:
        _install(parameter, step, applied)


def in_backward_optimizer_filter(
    named_parameters: Iterable[tuple[str, Parameter]], include: bool = False
) -> Iterator[tuple[str, Parameter]]:
    """The parameters that still need an optimizer; with `include`, the others."""
    fused = fused_tables()
    for name, parameter in named_parameters:
        if (id(parameter) in fused or optimizer_applied_to(parameter) is not None) == include:
            yield name, parameter


def optimizer_applied_to(parameter: Tensor) -> Applied | None:
    """By apply_optimizer_in_backward, or else by PyTorch's function of that name."""
    if parameter in _applied:
        return _applied[parameter][0]
    return applied_by_torch(parameter)


def applied_by_torch(parameter: Any) -> Applied | None:
    if not (types := getattr(parameter, "_optimizer_classes", None)):
        return None
    return Applied(types[-1], dict(parameter._optimizer_kwargs[-1]))


def postpone_steps(parameters: Iterable[Tensor]) -> None:
    """Their gradients are averaged over ranks first, and `step_postponed` is called after that."""
    for parameter in parameters:
        _postponed[parameter] = True


def step_postponed(parameter: Tensor) -> None:
    if parameter in _applied:
        _applied[parameter][2](parameter)


def renew_hook(parameter: Tensor) -> None:
    """For a parameter that has left the meta device, and has lost its hooks on the way."""
    hooks = parameter._post_accumulate_grad_hooks
    if parameter in _applied:
        applied = _applied[parameter][0]
        _install(parameter, _make_step(parameter, applied), applied)
    if hooks is not None:
        parameter._post_accumulate_grad_hooks = hooks


def _make_step(parameter: Tensor, applied: Applied) -> Callable[[Tensor], None]:
    # Python cannot collect a parameter whose hook refers to it, so the optimizer gets a stand-in.
    stand_in = parameter.detach().requires_grad_()
    optimizer = applied.optimizer_type([stand_in], **applied.kwargs)

    def step(updated: Tensor) -> None:
        stand_in.data = updated.data
        stand_in.grad, updated.grad = updated.grad, None
        optimizer.step()
        stand_in.grad = None

    return step


def _install(parameter: Tensor, step: Callable[[Tensor], None], applied: Applied) -> None:
    @unserializable_hook
    def hook(updated: Tensor) -> None:
        if updated not in _postponed:
            step(updated)

    if parameter in _applied:
        _applied[parameter][1].remove()
    trains = parameter.requires_grad  # A frozen one takes no hook, but may be thawed later.
    handle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(trains)
    _applied[parameter] = (applied, handle, step)
