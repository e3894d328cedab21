"""The fused optimizer that a user chose for some tables."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from jagrec.kernels.optimizers import SPECS, Hyperparameters, OptimizerKind
from jagrec.support.errors import suggest

# PyTorch's choices of implementation, which mean nothing here, and so may only be off.
SWITCHES = ("foreach", "fused", "capturable", "differentiable")


class OptimizerChoice(NamedTuple):
    """The name of an optimizer class, and its param group, which schedulers edit."""

    family: str
    options: dict[str, Any]

    def kind(self) -> OptimizerKind:
        return SPECS[self.family].kind_for(self.options)

    def hyperparameters(self) -> Hyperparameters:
        return SPECS[self.family].hyperparameters(self.options)


def choose_optimizer(optimizer_type: type, kwargs: Mapping[str, Any]) -> OptimizerChoice:
    """Check that a class and its options can be fused, and fill in the defaults."""
    family = getattr(optimizer_type, "__name__", "")
    # A subclass may step differently, so only the classes themselves count.
    is_torchs = optimizer_type is getattr(torch.optim, family, None)
    is_ours = getattr(optimizer_type, "__module__", "").startswith("jagrec.")
    if family not in SPECS or not (is_torchs or is_ours):
        of_torch = [name for name in SPECS if hasattr(torch.optim, name)]
        ours = [name for name in SPECS if name not in of_torch]
        raise ValueError(
            f"{optimizer_type!r} cannot be fused. Use one of torch.optim's {', '.join(of_torch)}, "
            f"or of jagrec's {', '.join(ours)}."
        )
    options = dict(SPECS[family].defaults)
    for name, value in kwargs.items():
        if name == "learning_rate" and "lr" not in kwargs:  # TorchRec takes both.
            options["lr"] = value
        elif name in options:
            options[name] = value
        elif name not in SWITCHES or value:
            raise ValueError(
                f"fused {family} does not implement {name}={value!r}. {suggest(name, options)}"
            )
    SPECS[family].check(options)
    return OptimizerChoice(family, options)
