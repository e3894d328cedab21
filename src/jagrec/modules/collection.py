"""The base classes of embedding collections: plain or fused, pooled or sequence."""

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, Literal, Self

import torch
from torch import Tensor, nn

from jagrec.engine.loss_scaling import is_float16_autocast, mark_as_scaled
from jagrec.jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from jagrec.jagged.collating import from_tensor_dict, is_tensor_dict
from jagrec.jagged.rearranging import take_rows
from jagrec.jagged.validation import TableFeature, sample_bags
from jagrec.modules.kernel_use import check_real_batch
from jagrec.modules.leaves import Leaf
from jagrec.modules.wrappers import check_running_wrapper, watch_wrappers
from jagrec.optim.clipping import watch_clipping
from jagrec.optim.in_backward import copy_optimizer, follow_tables, has_lost_optimizer
from jagrec.support import torch_compat
from jagrec.support.devices import with_index
from jagrec.tables import weights
from jagrec.tables.configs import (
    BITS,
    Config,
    EmbeddingBagConfig,
    EmbeddingConfig,
    checked_configs,
    copied_configs,
    list_table_features,
    output_names,
    pools_by_mean,
)

Device = torch.device | str | None
OutOfRange = Literal["raise", "skip"]


class Collection(Leaf, torch_compat.Module, Generic[Config]):
    """Embedding tables, and the features that read them.

    Attributes:
        configs: The tables.
        output_keys: The key of each feature in the output.
        output_dims: The dimension of each of those.
        skips_ids: Whether it was built with out_of_range="skip".
        seed: The one that the initial values were drawn from.
    """

    __jit_unused_properties__: ClassVar[list[str]] = ["device", "_whole"]
    tables_name: ClassVar[str]  # The attribute that holds the tables, and starts their keys.
    _config_type: ClassVar[Any]
    _is_read_only = _has_engine = False

    def __init__(
        self,
        tables: Sequence[Config],
        out_of_range: OutOfRange,
        is_weighted: bool = False,
        need_indices: bool = False,
    ) -> None:
        super().__init__()
        if out_of_range not in ("raise", "skip"):
            raise ValueError(f"out_of_range is {out_of_range!r}. Use 'raise' or 'skip'.")
        self.configs = checked_configs(tables, self._config_type)
        if self._has_engine and not self.configs:
            raise ValueError("a fused or quantized collection needs at least one table.")
        for config in self.configs:
            if config.data_type in BITS and not self._is_read_only:
                raise ValueError(
                    f"table '{config.name}' is {config.data_type.value}, which cannot be trained. "
                    "Train it as floats, and then call quantize_inference_model()."
                )
        self.table_features: list[TableFeature] = list_table_features(self.configs)
        self.output_keys = output_names(self.table_features)
        self.output_dims = [c.embedding_dim for c in self.configs for _ in c.feature_names]
        self.skips_ids, self.seed = out_of_range == "skip", 0
        self._is_weighted, self._need_indices = bool(is_weighted), bool(need_indices)
        self._features_per_table = [len(config.feature_names) for config in self.configs]
        self._means = [pools_by_mean(config) for config in self.configs]
        self._bits_and_dims = [(BITS.get(c.data_type, 0), c.embedding_dim) for c in self.configs]
        self._skipped = [0] * len(self.table_features)
        self._output_dtype: torch.dtype | None = None  # If not that of the sums.

    @classmethod
    def from_tables(
        cls, like: "Collection", tables: Sequence[Tensor], configs: Sequence[Config] | None = None
    ) -> Self:
        """Return a collection that holds these tensors, and is otherwise set up as `like` is.

        It has the options, seed, mode and frozen tables of `like`, and by default its configs.
        """
        new = cls.__new__(cls)
        out_of_range: OutOfRange = "skip" if like.skips_ids else "raise"
        options = out_of_range, like._is_weighted, like._need_indices
        Collection.__init__(new, configs or like.configs, *options)
        new.seed, new._output_dtype = like.seed, like._output_dtype
        new._hold(tables)
        for old, weight in zip(like.table_weights(), new.table_weights(), strict=True):
            weight.requires_grad_(old.requires_grad and not cls._is_read_only)
        return new.train(like.training)

    @property
    def device(self) -> torch.device:
        tables = self.table_weights()
        return tables[0].device if tables else torch.device("cpu")

    def is_weighted(self) -> bool:
        return self._is_weighted

    def table_modules(self) -> nn.ModuleDict:
        """Return the module that holds each table's `weight`, by the table's name."""
        return getattr(self, self.tables_name)

    def table_weights(self) -> list[Tensor]:
        return [table.get_parameter("weight") for table in self.table_modules().values()]

    def look_up_rows(self, features: KeyedJaggedTensor) -> Any:
        """Return what `forward` would if the values were rows, and there were no id maps."""
        return self._look_up(features)

    def reset_parameters(self) -> None:
        """Draw new initial values."""
        self.seed = weights.draw_seed()
        for config, weight in zip(self.configs, self.table_weights(), strict=True):
            weights.initialise(config, weight, self.seed)

    @torch.jit.export
    def skipped_ids(self) -> dict[str, int]:
        """Return, for each output key, how many ids out_of_range="skip" has left out so far."""
        return {name: self._skipped[i] for i, name in enumerate(self.output_keys)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._watch_pytorch_tools()

    def __prepare_scriptable__(self) -> "Collection[Config]":
        if hasattr(self, "id_maps"):
            raise TypeError(
                "a collection with id maps cannot be scripted. Load its tables into a plain "
                "collection, and give that script the rows that id_maps(features) returns."
            )
        for name, table in self.table_modules().items():
            if getattr(self.table_modules(), name) is not table:
                raise ValueError(
                    f"TorchScript cannot tell table '{name}' from ModuleDict.{name}. Rename it."
                )
        return self

    def _load_own_state(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        if (maps := torch_compat.children_of(self).get("id_maps")) is not None:
            maps.fit_to_state(self, state_dict, prefix)
        super()._load_own_state(state_dict, prefix, *arguments)

    def _declared(self) -> list[Config]:
        return copied_configs(self.configs)

    def _look_up(self, features: KeyedJaggedTensor) -> Any:
        raise NotImplementedError

    def _eager_forward(self, features: KeyedJaggedTensor) -> Any:
        """`forward` outside of TorchScript, through any id maps from manage_collisions()."""
        if self._is_traced(features):
            return self._recorded(features)
        if not isinstance(features, KeyedJaggedTensor) and is_tensor_dict(features):
            features = from_tensor_dict(features, [name for name, _, _ in self.table_features])
        maps = torch_compat.children_of(self).get("id_maps")
        is_eager = not torch.compiler.is_compiling()
        runs_kernels = self._has_engine or maps is not None
        if is_eager and runs_kernels and isinstance(features, KeyedJaggedTensor):
            check_real_batch(features)
        may_train = is_eager and torch.is_grad_enabled()
        if may_train:
            check_running_wrapper()
            if not self._has_engine:  # A store notices FSDP when it binds.
                self._refuse_lost_optimizers()
        if maps is None:
            output = self._look_up(features)
        else:
            output, _ = maps.look_up(self, self._look_up, features)
        if may_train and is_float16_autocast():
            parts = output.values() if isinstance(output, dict) else [output]
            mark_as_scaled(part.values() for part in parts)
        return output

    def _refuse_lost_optimizers(self) -> None:
        for name, table in self.table_modules().items():
            if has_lost_optimizer(table):
                raise ValueError(
                    f"fully_shard has replaced the weights of table '{name}', and so dropped "
                    "their optimizer. Call apply_optimizer_in_backward after fully_shard, or use "
                    "DistributedModelParallel."
                )

    def _convert_tensors(self, convert: Any, recurse: bool) -> None:
        before = dict(self.named_parameters())
        self._convert_children(convert, recurse)
        for name, parameter in self.named_parameters():
            copy_optimizer(before[name], parameter)  # Leaving the meta device makes new ones.
        samples = (torch.empty(0, dtype=dtype, device="cpu") for dtype in (torch.float, torch.half))
        dtype, other = (convert(sample).dtype for sample in samples)
        if dtype == other:
            self._output_dtype = None if dtype is torch.float32 else dtype

    def _convert_children(self, convert: Any, recurse: bool) -> None:
        super()._convert_tensors(convert, recurse)

    def _watch_pytorch_tools(self) -> None:
        watch_wrappers()
        watch_clipping()
        follow_tables(self.table_modules().values())

    def _hold(self, tables: Sequence[Tensor]) -> None:
        self.add_module(self.tables_name, weights.hold(self.configs, tables))
        self._watch_pytorch_tools()

    def _converted(self, vectors: Tensor) -> Tensor:
        dtype = self._output_dtype
        return vectors if dtype is None else vectors.to(dtype)


class PooledCollection(Collection[EmbeddingBagConfig]):
    """A collection that gives one vector for each bag of ids."""

    tables_name, _config_type = "embedding_bags", EmbeddingBagConfig

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self._declared()

    def _keyed(self, pooled: Tensor) -> KeyedTensor:
        return KeyedTensor(list(self.output_keys), list(self.output_dims), self._converted(pooled))


class SequenceCollection(Collection[EmbeddingConfig]):
    """A collection that gives one vector for each id."""

    tables_name, _config_type = "embeddings", EmbeddingConfig

    def embedding_configs(self) -> list[EmbeddingConfig]:
        return self._declared()

    def embedding_dim(self) -> int:
        dims = sorted(set(self.output_dims))
        if len(dims) > 1:
            raise ValueError(f"the tables have several dimensions: {dims}.")
        return dims[0] if dims else -1

    def embedding_names_by_table(self) -> list[list[str]]:
        names = iter(self.output_keys)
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
            samples = sample_bags(features, self.table_features)
            sequences = [take_rows(sequences[i], bags) for i, bags in enumerate(samples)]
        return {name: sequences[i] for i, name in enumerate(self.output_keys)}


def collections_of(module: nn.Module) -> dict[str, Collection]:
    """Return a model's collections that have tables, each by the first path that reaches it."""
    parts = module.named_modules()
    return {path: part for path, part in parts if isinstance(part, Collection) and part.configs}


def resolve_device(device: Device) -> torch.device:
    return with_index(torch.get_default_device() if device is None else torch.device(device))
