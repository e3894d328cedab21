"""The entries of a checkpoint: their names, their shapes, and those that are no tensors."""

from pathlib import Path
from typing import Any

from torch import Tensor

from jagrec.support import torch_compat
from jagrec.support.errors import InputError


def plain_name(key: str) -> str:
    """Return a state_dict key without what torch.compile puts into it."""
    return ".".join(part for part in key.split(".") if part != torch_compat.COMPILED_CHILD)


def check_shape(folder: Path, key: str, entry: Any, target: Tensor) -> None:
    shape = entry.get("shape") if isinstance(entry, dict) else None
    if shape != list(target.shape):
        name = key.partition("/")[2]
        raise InputError(f"'{name}' has the shape {list(target.shape)}, and in {folder} {shape}.")


def to_json(name: str, value: Any) -> Any:
    """Return a value that is no tensor as JSON, since a checkpoint holds no pickle."""
    if isinstance(value, tuple):
        return {"__tuple__": [to_json(name, item) for item in value]}
    if isinstance(value, list):
        return [to_json(name, item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: to_json(name, item) for key, item in value.items()}
    if getattr(value, "shape", None) == ():
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(
        f"{name} cannot be saved: a {type(value).__name__} is neither a tensor nor JSON."
    )


def from_json(value: Any) -> Any:
    if isinstance(value, dict) and "__tuple__" in value:
        return tuple(from_json(value["__tuple__"]))
    if isinstance(value, dict):
        return {key: from_json(item) for key, item in value.items()}
    return [from_json(item) for item in value] if isinstance(value, list) else value
