"""The `compile` setting: torch.compile on a model, or on its dense parts."""

import contextlib
import shutil
from collections.abc import Iterator

import torch
from torch import nn

from jagrec.machine.libraries import cpp_compiler
from jagrec.modules.collection import Collection, SequenceCollection
from jagrec.modules.id_maps import id_maps_in
from jagrec.support import torch_compat
from jagrec.support.errors import InputError
from jagrec.training.batch_norm import GlobalBatchNorm
from jagrec.training.config import TrainConfig


def compile_model(model: nn.Module, config: TrainConfig, ranks: int) -> None:
    """Compile in place. Exchanges, id maps, sequences and loss scaling stay outside the graphs."""
    compiler = cpp_compiler()
    if torch.device(config.device).type == "cpu" and not shutil.which(compiler):
        raise InputError(f"--compile needs the C++ compiler {compiler}. Install it, or set CXX.")
    has_sequences = any(isinstance(part, SequenceCollection) for part in model.modules())
    is_whole = ranks == 1 and not (id_maps_in(model) or has_sequences or config.precision == "fp16")
    for part in [model] if is_whole else _dense_parts(model):
        # Inductor would otherwise drop the roundings that stand for a precision.
        part.compile(fullgraph=True, dynamic=True, options={"emulate_precision_casts": True})


@contextlib.contextmanager
def explaining_compiler(config: TrainConfig) -> Iterator[None]:
    """The compiler runs in the first step, and may lack Python's headers or a folder to write."""
    failures = torch_compat.compiler_failures() if config.compile else ()
    try:
        yield
    except failures as error:
        lines = str(error).splitlines()
        cause = next((line for line in lines if "error:" in line), lines[0]).strip()
        raise InputError(f"--compile failed: {cause}. Mend that, or leave it out.") from None


def _dense_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the largest callable submodules that do not communicate."""
    if isinstance(module, Collection):
        return
    communicates = any(isinstance(part, Collection | GlobalBatchNorm) for part in module.modules())
    if communicates or isinstance(module, nn.ModuleList | nn.ModuleDict):
        for child in module.children():
            yield from _dense_parts(child)
    else:
        yield module
