"""Collections for serving: the engine, over tables that are never updated and may be quantized."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from jagrec.engine.engine import Engine
from jagrec.kernels import BackendName
from jagrec.modules.collection import Device, OutOfRange, resolve_device
from jagrec.modules.fused import Fused, PooledOnEngine, SequenceOnEngine
from jagrec.modules.torchrec_rows import in_our_layout, take_kernel_facts
from jagrec.tables import weights
from jagrec.tables.configs import EmbeddingBagConfig, EmbeddingConfig
from jagrec.tables.optimizers import choose_optimizer
from jagrec.tables.store import TableStore

_OUTPUT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class Quantized(Fused):
    """To the engine, the planner and checkpoints it is a fused collection with frozen tables."""

    _is_read_only = True
    _version = 2  # A state_dict carries it. TorchRec's has 1, and another layout of rows.

    def output_dtype(self) -> torch.dtype:
        return self._output_dtype or torch.float32

    def reset_parameters(self) -> None:
        for weight in self.table_weights():
            weight.detach().zero_()

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError("a quantized collection cannot be scripted. 'jagrec export' makes scripts.")

    def _open(self, device: Device, output_dtype: torch.dtype, backend: BackendName) -> None:
        if output_dtype not in _OUTPUT_DTYPES:
            raise ValueError(f"output_dtype is {output_dtype}. Use a float type of 16 to 64 bits.")
        self._output_dtype = None if output_dtype is torch.float32 else output_dtype
        self._optimizer_type, self._optimizer_kwargs = torch.optim.SGD, {}
        self._hold(weights.allocate(weights.weight_shapes(self.configs), resolve_device(device)))
        self._attach_whole(backend)

    def _attach_whole(self, backend: BackendName) -> None:
        unused = choose_optimizer(torch.optim.SGD, {})
        store = TableStore(self.configs, self._tables(), unused, backend)
        self._attach(Engine(store, getattr(self, "_is_weighted", False), self._skips))

    def _hold(self, tensors: Sequence[Tensor]) -> None:
        super()._hold(tensors)
        self.requires_grad_(False)

    def _load_own_state(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        is_torchrecs = take_kernel_facts(state_dict, prefix, self.configs)
        is_torchrecs |= arguments[0].get("version") == 1
        for config, weight in zip(self.configs, self.table_weights(), strict=True):
            key = f"{prefix}{self._holder}.{config.name}.weight"
            if (found := state_dict.get(key)) is None:
                continue
            found = state_dict[key] = in_our_layout(found, config, weight, is_torchrecs)
            if found.is_floating_point() != weight.is_floating_point():
                raise ValueError(
                    f"table '{config.name}' is {config.data_type.value}, and '{key}' is "
                    f"{found.dtype}. Load float weights first, and then quantize the model."
                )
        super()._load_own_state(state_dict, prefix, *arguments)


class QuantEmbeddingBagCollection(PooledOnEngine, Quantized):
    """An EmbeddingBagCollection that decodes and pools rows of any DataType in one pass.

    Its tables start as zeros. `quantize_inference_model` makes one from trained weights.
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: Device = None,
        output_dtype: torch.dtype = torch.float32,
        *,
        out_of_range: OutOfRange = "raise",
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(tables, is_weighted, out_of_range)
        self._open(device, output_dtype, backend)


class QuantEmbeddingCollection(SequenceOnEngine, Quantized):
    """QuantEmbeddingBagCollection, for sequences."""

    def __init__(
        self,
        tables: Sequence[EmbeddingConfig],
        device: Device = None,
        need_indices: bool = False,
        output_dtype: torch.dtype = torch.float32,
        *,
        out_of_range: OutOfRange = "raise",
        backend: BackendName = "auto",
    ) -> None:
        super().__init__(tables, need_indices, out_of_range)
        self._open(device, output_dtype, backend)
