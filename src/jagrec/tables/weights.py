"""Allocate tables, and give them their initial values."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from jagrec.kernels import memory
from jagrec.kernels.counters import make_key
from jagrec.kernels.initial import fill_uniform
from jagrec.tables.configs import TORCH_DTYPES, EmbeddingBagConfig, TableConfig, stored_width
from jagrec.tables.sharded import pieces_of

Shape = tuple[tuple[int, ...], torch.dtype]


def draw_seed() -> int:
    """A seed from PyTorch's generator, so that torch.manual_seed fixes the initial values."""
    return int(torch.randint(2**62, (), device="cpu"))


def weight_shapes(configs: Sequence[TableConfig]) -> list[Shape]:
    return [((c.num_embeddings, stored_width(c)), TORCH_DTYPES[c.data_type]) for c in configs]


def allocate(shapes: Sequence[Shape], device: torch.device) -> list[Tensor]:
    """Zeroed tensors, in the memory that the device's kernels are fastest on."""
    if device.type == "cpu":
        return memory.allocate(shapes)
    return [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in shapes]


def initialise(config: TableConfig, weight: Tensor, seed: int) -> None:
    if weight.is_meta or not weight.is_floating_point():
        return
    if config.init_fn is None:
        low, high = config.get_weight_init_min(), config.get_weight_init_max()
        for piece, origin in pieces_of(weight):
            fill_uniform(piece, make_key(seed, config.name), origin, low, high)
        return
    with torch.no_grad():
        returned = config.init_fn(weight)
        # A function such as torch.randn_like returns its values and writes nothing.
        if isinstance(returned, Tensor) and returned.data_ptr() != weight.data_ptr():
            weight.copy_(returned)


def hold(configs: Sequence[TableConfig], weights: Sequence[Tensor]) -> nn.ModuleDict:
    """The modules that give the weights their state_dict keys, <table>.weight."""
    modules = nn.ModuleDict()
    for config, weight in zip(configs, weights, strict=True):
        rows, dim = weight.shape
        module: nn.Module
        if not weight.is_floating_point():
            module = nn.Module()
            module.weight = nn.Parameter(weight, requires_grad=False)
        elif isinstance(config, EmbeddingBagConfig):
            mode = config.pooling.value.lower()
            module = nn.EmbeddingBag(rows, dim, mode=mode, _weight=weight, include_last_offset=True)
        else:
            module = nn.Embedding(rows, dim, _weight=weight)
        # Not by assignment, which refuses a table named like a method, such as 'items'.
        modules._modules[config.name] = module
    return modules
