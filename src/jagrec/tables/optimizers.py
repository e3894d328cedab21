"""Translate an optimizer class and its options into a formula and a rule for the kernels."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from jagrec.kernels.interface import Hyperparameters, OptimizerKind
from jagrec.support.errors import suggest

_ADAGRAD = {"lr": 1e-2, "lr_decay": 0, "initial_accumulator_value": 0, "eps": 1e-10}
_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}
_COMMON = {"weight_decay": 0, "maximize": False}
_ADAMW = {"weight_decay": 1e-2, "amsgrad": False, "decoupled_weight_decay": True}

# Every option that is implemented, with its default.
OPTIONS: dict[str, dict[str, Any]] = {
    "SGD": {"lr": 1e-3, "momentum": 0, "dampening": 0, "nesterov": False, **_COMMON},
    "Adagrad": {**_ADAGRAD, **_COMMON},
    "Adam": {**_ADAM, **_COMMON, "amsgrad": False, "decoupled_weight_decay": False},
    "AdamW": {**_ADAM, **_COMMON, **_ADAMW},
    "RowWiseAdagrad": {**_ADAGRAD, **_COMMON, "decoupled_weight_decay": False},
    "PartialRowWiseAdam": {**_ADAM, **_COMMON},
    "LAMB": {**_ADAM, **_COMMON},
}
_FORMULAS = {
    "SGD": OptimizerKind.SGD,
    "Adagrad": OptimizerKind.ADAGRAD,
    "Adam": OptimizerKind.ADAM,
    "AdamW": OptimizerKind.ADAM,
    "RowWiseAdagrad": OptimizerKind.ROWWISE_ADAGRAD,
    "PartialRowWiseAdam": OptimizerKind.PARTIAL_ROWWISE_ADAM,
    "LAMB": OptimizerKind.LAMB,
}
# PyTorch's choices of implementation, which mean nothing here, and so may only be off.
SWITCHES = ("foreach", "fused", "capturable", "differentiable")


class OptimizerChoice(NamedTuple):
    """An optimizer for some tables. `options` is their param group, which schedulers edit."""

    family: str
    options: dict[str, Any]


def choose_optimizer(optimizer_type: type, kwargs: Mapping[str, Any]) -> OptimizerChoice:
    family = getattr(optimizer_type, "__name__", "")
    # A subclass may step differently, so only the classes themselves count.
    is_torchs = optimizer_type is getattr(torch.optim, family, None)
    is_ours = getattr(optimizer_type, "__module__", "").startswith("jagrec.")
    if family not in OPTIONS or not (is_torchs or is_ours):
        raise ValueError(
            f"{optimizer_type!r} cannot be fused. Use torch.optim's SGD, Adagrad, Adam or AdamW, "
            "or jagrec's RowWiseAdagrad, PartialRowWiseAdam or LAMB."
        )
    options = dict(OPTIONS[family])
    for name, value in kwargs.items():
        if name == "learning_rate" and "lr" not in kwargs:  # TorchRec takes both.
            options["lr"] = value
        elif name in options:
            options[name] = value
        elif name not in SWITCHES or value:
            raise ValueError(
                f"fused {family} does not implement {name}={value!r}. {suggest(name, options)}"
            )
    check_options(family, options)
    return OptimizerChoice(family, options)


def check_options(family: str, options: Mapping[str, Any]) -> None:
    for name, default in OPTIONS[family].items():
        value = options[name]
        if name == "betas":
            is_pair = isinstance(value, tuple | list) and len(value) == 2
            valid, wanted = is_pair and all(_within(x, 1) for x in value), "two numbers in [0, 1)"
        elif isinstance(default, bool):
            valid, wanted = value in (True, False), "True or False"
        else:
            valid, wanted = _within(value, math.inf), "a number that is not negative"
        if not valid:
            raise ValueError(f"{family} got {name}={value!r}, and needs {wanted}.")
    if options.get("nesterov") and (not options["momentum"] or options["dampening"]):
        raise ValueError("SGD with nesterov=True needs a momentum, and no dampening.")


def formula_of(family: str, options: Mapping[str, Any]) -> OptimizerKind:
    if family == "SGD" and options["momentum"]:
        return OptimizerKind.MOMENTUM
    if family in ("Adam", "AdamW") and options["amsgrad"]:
        return OptimizerKind.AMSGRAD
    return _FORMULAS[family]


def rule_of(family: str, options: Mapping[str, Any]) -> Hyperparameters:
    # Only the family's own options count: a scheduler may write others into every group.
    own = {name: options[name] for name in OPTIONS[family]}
    decay = float(own["weight_decay"])
    decoupled = own.get("decoupled_weight_decay", family in ("PartialRowWiseAdam", "LAMB"))
    beta1, beta2 = own.get("betas", (own.get("momentum", 0), 0))
    return Hyperparameters(
        lr=float(own["lr"]),
        lr_decay=float(own.get("lr_decay", 0)),
        sign=-1.0 if own["maximize"] else 1.0,
        l2=0.0 if decoupled else decay,
        decay=decay if decoupled else 0.0,
        beta1=float(beta1),
        beta2=float(beta2),
        dampening=float(own.get("dampening", 0)),
        nesterov=float(own.get("nesterov", False)),
        eps=float(own.get("eps", 0)),
    )


def _within(value: Any, limit: float) -> bool:
    return not isinstance(value, str) and hasattr(value, "__float__") and 0 <= float(value) < limit
