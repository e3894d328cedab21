"""A dense tensor whose column blocks have names."""

import torch
from torch import Tensor

from jagrec.jagged import ops
from jagrec.jagged.graphs import Traceable


class KeyedTensor(metaclass=Traceable):
    """Dense tensors joined along `key_dim`, where key i takes length_per_key[i] positions.

    Pooled embeddings come in this form: `values()` is [batch, sum of the dimensions].
    `offset_per_key` and `index_per_key` follow from the other arguments, and are derived anew.
    """

    def __init__(
        self,
        keys: list[str],
        length_per_key: list[int],
        values: Tensor,
        key_dim: int = 1,
        offset_per_key: list[int] | None = None,
        index_per_key: dict[str, int] | None = None,
    ) -> None:
        if len(keys) != len(length_per_key) or sum(length_per_key) != values.size(key_dim):
            raise ValueError(
                f"the keys {ops.list_keys(keys)} with lengths {length_per_key} do not fit "
                f"dimension {key_dim} of values of shape {list(values.shape)}."
            )
        self._keys: list[str] = keys
        self._length_per_key: list[int] = length_per_key
        self._values: Tensor = values
        self._key_dim: int = key_dim
        self._offset_per_key = torch.jit.annotate(list[int] | None, None)
        self._index_per_key = torch.jit.annotate(dict[str, int] | None, None)

    @staticmethod
    def from_tensor_list(
        keys: list[str], tensors: list[Tensor], key_dim: int = 1, cat_dim: int = 1
    ) -> "KeyedTensor":
        lengths = [tensor.size(key_dim) for tensor in tensors]
        return KeyedTensor(keys, lengths, torch.cat(tensors, cat_dim), key_dim)

    @staticmethod
    def regroup(keyed_tensors: list["KeyedTensor"], groups: list[list[str]]) -> list[Tensor]:
        """One tensor for each group: the blocks of its keys, from whichever tensor has them."""
        keys: list[str] = []
        blocks: list[Tensor] = []
        for keyed in keyed_tensors:
            keys.extend(keyed._keys)
            blocks.extend(keyed._values.split(keyed._length_per_key, keyed._key_dim))
        index = ops.index_keys(keys)
        return [
            torch.cat(
                [blocks[ops.find_key(index, key)] for key in group], keyed_tensors[0]._key_dim
            )
            for group in groups
        ]

    @staticmethod
    def regroup_as_dict(
        keyed_tensors: list["KeyedTensor"], groups: list[list[str]], keys: list[str]
    ) -> dict[str, Tensor]:
        """As `regroup`, with `keys` naming the groups."""
        if len(keys) != len(groups):
            raise ValueError(f"there are {len(groups)} groups, but {len(keys)} keys to name them.")
        tensors = KeyedTensor.regroup(keyed_tensors, groups)
        return {key: tensors[i] for key, i in ops.index_keys(keys).items()}

    def keys(self) -> list[str]:
        return self._keys

    def values(self) -> Tensor:
        return self._values

    def key_dim(self) -> int:
        return self._key_dim

    def length_per_key(self) -> list[int]:
        return self._length_per_key

    def offset_per_key(self) -> list[int]:
        offsets = self._offset_per_key
        if offsets is None:
            offsets = ops.running_totals(self._length_per_key)
            self._offset_per_key = offsets
        return offsets

    def device(self) -> torch.device:
        return self._values.device

    def __getitem__(self, key: str) -> Tensor:
        i = ops.find_key(self._index(), key)
        return self._values.narrow(self._key_dim, self.offset_per_key()[i], self._length_per_key[i])

    def wait(self) -> "KeyedTensor":
        """Returns itself, for code that expects a sharded lookup to finish later."""
        return self

    def to_dict(self) -> dict[str, Tensor]:
        blocks = self._values.split(self._length_per_key, self._key_dim)
        return {key: blocks[i] for key, i in self._index().items()}

    def to(self, device: torch.device, non_blocking: bool = False) -> "KeyedTensor":
        values = self._values.to(device, non_blocking=non_blocking)
        return KeyedTensor(self._keys, self._length_per_key, values, self._key_dim, None, None)

    def pin_memory(self) -> "KeyedTensor":
        return KeyedTensor(
            self._keys, self._length_per_key, self._values.pin_memory(), self._key_dim, None, None
        )

    def size_in_bytes(self) -> int:
        return ops.count_bytes([self._values])

    @torch.jit.unused
    def record_stream(self, stream: torch.cuda.Stream) -> None:
        self._values.record_stream(stream)

    @torch.jit.unused
    def __repr__(self) -> str:
        lines = [f"    {key!r}: {block.tolist()},\n" for key, block in self.to_dict().items()]
        return "KeyedTensor({\n" + "".join(lines) + "})"

    def _index(self) -> dict[str, int]:
        index = self._index_per_key
        if index is None:
            index = ops.index_keys(self._keys)
            self._index_per_key = index
        return index
