"""What plain and fused, pooled and sequence collections have in common."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, Literal

import torch
from torch import Tensor, nn

from jagrec.engine.loss_scaling import is_float16_autocast, mark_as_scaled
from jagrec.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from jagrec.jagged.validation import TableFeature, sample_bags
from jagrec.modules.kernel_use import check_real_batch
from jagrec.modules.leaves import Leaf
from jagrec.modules.wrappers import check_running_wrapper, watch_wrappers
from jagrec.optim.clipping import watch_clipping
from jagrec.optim.in_backward import copy_optimizer, follow_tables, has_lost_optimizer
from jagrec.support import torch_compat
from jagrec.tables import weights
from jagrec.tables.configs import (
    BITS,
    Config,
    EmbeddingBagConfig,
    EmbeddingConfig,
    checked_configs,
    list_table_features,
    output_names,
)

Device = torch.device | str | None
OutOfRange = Literal["raise", "skip"]


class Collection(Leaf, torch_compat.Module, Generic[Config]):
    __jit_unused_properties__: ClassVar[list[str]] = ["device", "_whole"]
    _holder: ClassVar[str]  # The attribute that holds the tables, and starts their keys.
    _is_read_only = _has_engine = False

    def __init__(
        self, tables: Sequence[Config], kind: type[Config], out_of_range: OutOfRange
    ) -> None:
        super().__init__()
        if out_of_range not in ("raise", "skip"):
            raise ValueError(f"out_of_range is {out_of_range!r}. Use 'raise' or 'skip'.")
        self.configs = checked_configs(tables, kind)
        for config in self.configs:
            if config.data_type in BITS and not self._is_read_only:
                raise ValueError(
                    f"table '{config.name}' is {config.data_type.value}, which cannot be trained. "
                    "Train it as floats, and then call quantize_inference_model()."
                )
        self._table_features: list[TableFeature] = list_table_features(self.configs)
        self._names = output_names(self._table_features)
        self._features_per_table = [len(config.feature_names) for config in self.configs]
        self._skips = out_of_range == "skip"
        self._skipped = [0] * len(self._table_features)
        self.output_keys, self.skips_ids = self._names, self._skips
        self._seed = 0
        self._output_dtype: torch.dtype | None = None  # If not that of the sums.

    @property
    def device(self) -> torch.device:
        return self.table_weights()[0].device

    def look_up_rows(self, features: KeyedJaggedTensor) -> Any:
        """Return what `forward` would if the values were rows, and there were no id maps."""
        return self._look_up(features)  # type: ignore[operator]

    def reset_parameters(self) -> None:
        """Draw new initial values."""
        self._seed = weights.draw_seed()
        for config, weight in zip(self.configs, self.table_weights(), strict=True):
            weights.initialise(config, weight, self._seed)

    @torch.jit.export
    def skipped_ids(self) -> dict[str, int]:
        """For each output key, how many ids out_of_range="skip" has left out so far."""
        return {name: self._skipped[i] for i, name in enumerate(self._names)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_output_dtype": None, **state})
        self._follow_tools()

    def _convert_tensors(self, convert: Any, recurse: bool) -> None:
        before = dict(self.named_parameters())
        self._apply_to_children(convert, recurse)
        for name, parameter in self.named_parameters():
            copy_optimizer(before[name], parameter)  # Leaving the meta device makes new ones.
        samples = (torch.empty(0, dtype=dtype, device="cpu") for dtype in (torch.float, torch.half))
        dtype, other = (convert(sample).dtype for sample in samples)
        if dtype == other:
            self._output_dtype = None if dtype is torch.float32 else dtype

    def _apply_to_children(self, fn: Any, recurse: bool) -> None:
        super()._convert_tensors(fn, recurse)

    def __prepare_scriptable__(self) -> "Collection[Config]":
        if hasattr(self, "id_maps"):
            raise TypeError(
                "a collection with id maps cannot be scripted. Load its tables into a plain "
                "collection, and give that script the rows that id_maps(features) returns."
            )
        for name, table in self._tables().items():
            if getattr(self._tables(), name) is not table:
                raise ValueError(
                    f"TorchScript cannot tell table '{name}' from ModuleDict.{name}. Rename it."
                )
        return self

    def _through_maps(self, look_up: Callable[..., Any], features: KeyedJaggedTensor) -> Any:
        """An eager forward call, through the maps that manage_collisions() has given it if any."""
        if self._is_traced(features):
            return self._recorded(features)
        maps = torch_compat.children_of(self).get("id_maps")
        is_eager = not torch.compiler.is_compiling()
        runs_kernels = self._has_engine or maps is not None
        if is_eager and runs_kernels and isinstance(features, KeyedJaggedTensor):
            check_real_batch(features)
        may_train = is_eager and torch.is_grad_enabled()
        if may_train:
            self._check_wrappers()
        output = look_up(features) if maps is None else maps._look_up(self, look_up, features)[0]
        if may_train and is_float16_autocast():
            parts = output.values() if isinstance(output, dict) else [output]
            mark_as_scaled(part.values() for part in parts)
        return output

    def _check_wrappers(self) -> None:
        check_running_wrapper()
        for name, table in self._tables().items():
            if has_lost_optimizer(table):
                raise ValueError(
                    f"fully_shard has replaced the weights of table '{name}', and so dropped "
                    "their optimizer. Call apply_optimizer_in_backward after fully_shard, or use "
                    "DistributedModelParallel."
                )

    def _follow_tools(self) -> None:
        watch_wrappers()
        watch_clipping()
        follow_tables(self._tables().values())

    def _tables(self) -> nn.ModuleDict:
        return getattr(self, self._holder)

    def table_weights(self) -> list[Tensor]:
        return [table.get_parameter("weight") for table in self._tables().values()]

    def _hold(self, tensors: Sequence[Tensor]) -> None:
        self.add_module(self._holder, weights.hold(self.configs, tensors))
        self._follow_tools()

    def _converted(self, vectors: Tensor) -> Tensor:
        dtype = self._output_dtype
        return vectors if dtype is None else vectors.to(dtype)

    def _count_skipped(self, skipped: list[int]) -> None:
        for i, count in enumerate(skipped):
            if count > 0:
                self._skipped[i] += count


class PooledCollection(Collection[EmbeddingBagConfig]):
    _holder = "embedding_bags"

    def __init__(
        self, tables: Sequence[EmbeddingBagConfig], is_weighted: bool, out_of_range: OutOfRange
    ) -> None:
        super().__init__(tables, EmbeddingBagConfig, out_of_range)
        self._is_weighted = bool(is_weighted)
        self._dims = [c.embedding_dim for c in self.configs for _ in c.feature_names]
        self.output_dims = self._dims

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return checked_configs(self.configs, EmbeddingBagConfig)

    def is_weighted(self) -> bool:
        return self._is_weighted

    def _keyed(self, pooled: Tensor) -> KeyedTensor:
        return KeyedTensor(list(self._names), list(self._dims), self._converted(pooled))


class SequenceCollection(Collection[EmbeddingConfig]):
    _holder = "embeddings"

    def __init__(
        self, tables: Sequence[EmbeddingConfig], need_indices: bool, out_of_range: OutOfRange
    ) -> None:
        super().__init__(tables, EmbeddingConfig, out_of_range)
        self._need_indices = bool(need_indices)

    def embedding_configs(self) -> list[EmbeddingConfig]:
        return checked_configs(self.configs, EmbeddingConfig)

    def embedding_dim(self) -> int:
        dims = sorted({config.embedding_dim for config in self.configs})
        if len(dims) > 1:
            raise ValueError(f"the tables have several dimensions: {dims}.")
        return dims[0]

    def embedding_names_by_table(self) -> list[list[str]]:
        names = iter(self._names)
        return [[next(names) for _ in range(count)] for count in self._features_per_table]

    def need_indices(self) -> bool:
        return self._need_indices

    def _by_name(
        self, features: KeyedJaggedTensor, sequences: list[JaggedTensor]
    ) -> dict[str, JaggedTensor]:
        """Name the sequences, whose weights are their ids, and follow any inverse indices."""
        if self._output_dtype is not None:
            sequences = [
                JaggedTensor(self._converted(s.values()), s.weights(), s.lengths())
                for s in sequences
            ]
        if not self._need_indices:
            sequences = [JaggedTensor(s.values(), None, s.lengths()) for s in sequences]
        if features.inverse_indices_or_none() is not None:
            samples = sample_bags(features, self._table_features)
            sequences = [sequences[i]._take_rows(bags) for i, bags in enumerate(samples)]
        return {name: sequences[i] for i, name in enumerate(self._names)}


def resolve_device(device: Device) -> torch.device:
    return torch.get_default_device() if device is None else torch.device(device)
