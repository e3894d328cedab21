"""What plain and fused, pooled and sequence collections have in common."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, Literal

import torch
from torch import Tensor, nn

from jagrec.jagged import JaggedTensor, KeyedJaggedTensor
from jagrec.jagged.validation import Feed, sample_bags
from jagrec.modules.leaves import Leaf
from jagrec.tables import weights
from jagrec.tables.configs import (
    BITS,
    Config,
    EmbeddingBagConfig,
    EmbeddingConfig,
    checked_configs,
    list_feeds,
    output_names,
)

Device = torch.device | str | None
OutOfRange = Literal["raise", "skip"]


class Collection(Leaf, Generic[Config]):
    __jit_unused_properties__: ClassVar[list[str]] = ["device", "_whole"]
    _holder: ClassVar[str]  # The attribute that holds the tables, and starts their keys.
    _is_read_only = False

    def __init__(
        self, tables: Sequence[Config], kind: type[Config], out_of_range: OutOfRange
    ) -> None:
        super().__init__()
        if out_of_range not in ("raise", "skip"):
            raise ValueError(f"out_of_range is {out_of_range!r}. Use 'raise' or 'skip'.")
        self._configs = checked_configs(tables, kind)
        for config in self._configs:
            if config.data_type in BITS and not self._is_read_only:
                raise ValueError(
                    f"table '{config.name}' is {config.data_type.value}, which cannot be trained. "
                    "Train it as floats, and then call quantize_inference_model()."
                )
        self._feeds: list[Feed] = list_feeds(self._configs)
        self._names = output_names(self._feeds)
        self._feeds_per_table = [len(config.feature_names) for config in self._configs]
        self._skips = out_of_range == "skip"
        self._skipped = [0] * len(self._feeds)
        self._seed = 0

    @property
    def device(self) -> torch.device:
        return self._weights()[0].device

    def reset_parameters(self) -> None:
        """Draw new initial values."""
        self._seed = weights.draw_seed()
        for config, weight in zip(self._configs, self._weights(), strict=True):
            weights.initialise(config, weight, self._seed)

    @torch.jit.export
    def skipped_ids(self) -> dict[str, int]:
        """For each output key, how many ids out_of_range="skip" has left out so far."""
        return {name: self._skipped[i] for i, name in enumerate(self._names)}

    def __prepare_scriptable__(self) -> "Collection[Config]":
        if "id_maps" in self._modules:
            raise TypeError("a collection with id maps cannot be scripted.")
        for name, table in self._tables().items():
            if getattr(self._tables(), name) is not table:
                raise ValueError(
                    f"TorchScript cannot tell table '{name}' from ModuleDict.{name}. Rename it."
                )
        return self

    def _through_maps(self, look_up: Callable[..., Any], features: KeyedJaggedTensor) -> Any:
        """Those that manage_collisions() has given it, if any."""
        if self._is_traced(features):
            return self._recorded(features)
        maps: Any = self._modules.get("id_maps")
        return look_up(features) if maps is None else maps._look_up(self, look_up, features)[0]

    def _tables(self) -> nn.ModuleDict:
        return getattr(self, self._holder)

    def _weights(self) -> list[Tensor]:
        return [table.get_parameter("weight") for table in self._tables().values()]

    def _hold(self, tensors: Sequence[Tensor]) -> None:
        self.add_module(self._holder, weights.hold(self._configs, tensors))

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
        self._dims = [c.embedding_dim for c in self._configs for _ in c.feature_names]

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return checked_configs(self._configs, EmbeddingBagConfig)

    def is_weighted(self) -> bool:
        return self._is_weighted


class SequenceCollection(Collection[EmbeddingConfig]):
    _holder = "embeddings"

    def __init__(
        self, tables: Sequence[EmbeddingConfig], need_indices: bool, out_of_range: OutOfRange
    ) -> None:
        super().__init__(tables, EmbeddingConfig, out_of_range)
        self._need_indices = bool(need_indices)

    def embedding_configs(self) -> list[EmbeddingConfig]:
        return checked_configs(self._configs, EmbeddingConfig)

    def embedding_dim(self) -> int:
        dims = sorted({config.embedding_dim for config in self._configs})
        if len(dims) > 1:
            raise ValueError(f"the tables have several dimensions: {dims}.")
        return dims[0]

    def embedding_names_by_table(self) -> list[list[str]]:
        names = iter(self._names)
        return [[next(names) for _ in range(count)] for count in self._feeds_per_table]

    def need_indices(self) -> bool:
        return self._need_indices

    def _by_name(
        self, features: KeyedJaggedTensor, sequences: list[JaggedTensor]
    ) -> dict[str, JaggedTensor]:
        """Name the sequences, whose weights are their ids, and follow any inverse indices."""
        if not self._need_indices:
            sequences = [JaggedTensor(s.values(), None, s.lengths()) for s in sequences]
        if features.inverse_indices_or_none() is not None:
            samples = sample_bags(features, self._feeds)
            sequences = [sequences[i]._take_rows(bags) for i, bags in enumerate(samples)]
        return {name: sequences[i] for i, name in enumerate(self._names)}


def resolve_device(device: Device) -> torch.device:
    return torch.get_default_device() if device is None else torch.device(device)
