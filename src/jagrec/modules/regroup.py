"""From several collections' outputs to the inputs of a model's parts."""

import torch
from torch import Tensor

from jagrec.jagged import KeyedTensor
from jagrec.modules.leaves import Leaf
from jagrec.tables.configs import BITS, TORCH_DTYPES, DataType


class KTRegroupAsDict(Leaf):
    """For each of `keys`, one tensor with the blocks of its group, cast to any `emb_dtype`.

    Nothing is kept on a device, so inputs may move between devices whatever `multi_device` says.
    """

    def __init__(
        self,
        groups: list[list[str]],
        keys: list[str],
        emb_dtype: DataType | None = None,
        multi_device: bool = False,
    ) -> None:
        super().__init__()
        if len(keys) != len(groups):
            raise ValueError(f"there are {len(groups)} groups, but {len(keys)} keys to name them.")
        if emb_dtype is not None and (emb_dtype not in TORCH_DTYPES or emb_dtype in BITS):
            raise ValueError(f"emb_dtype is {emb_dtype!r}. Use DataType.FP32, FP16 or BF16.")
        self._groups, self._keys = [list(group) for group in groups], list(keys)
        self._dtype = None if emb_dtype is None else TORCH_DTYPES[emb_dtype]

    def forward(self, keyed_tensors: list[KeyedTensor]) -> dict[str, Tensor]:
        if not torch.jit.is_scripting():  # noqa: SIM102, since TorchScript skips only this form.
            if self._is_traced(keyed_tensors):
                return self._recorded(keyed_tensors)
        found = KeyedTensor.regroup_as_dict(keyed_tensors, self._groups, self._keys)
        if self._dtype is not None:
            return {key: tensor.to(self._dtype) for key, tensor in found.items()}
        return found
