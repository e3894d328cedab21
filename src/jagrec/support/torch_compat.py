"""Every private name of PyTorch that jagrec uses. None has a public equivalent.

A new release of PyTorch may drop any of them. tests/test_torch_compat.py has a test of each, and
checks that no other module uses one.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.fx import _pytree as fx_pytree
from torch.nn.modules import module as all_modules
from torch.utils import _pytree
from torch.utils.data._utils.collate import default_collate_fn_map

Function = TypeVar("Function", bound=Callable[..., Any])
Subclass = TypeVar("Subclass", bound=Tensor)

# Tensors


def edit_count(tensor: Tensor) -> int:
    """How often the tensor, or a view of it, has been edited in place."""
    return tensor._version


def memory_is_its_values(tensor: Tensor) -> bool:
    """False for lazy zeros and negations, and for the batches of torch.autograd's vmap."""
    is_batched = torch._C._functorch.is_legacy_batchedtensor(tensor)
    return not (is_batched or tensor.is_neg() or tensor._is_zerotensor())


def sparse_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and values of a sparse tensor, which need not be coalesced."""
    return tensor._indices()[0], tensor._values()


def swap_contents(first: Tensor, second: Tensor) -> None:
    """torch.utils.swap_tensors, without its refusal of a tensor that has a weak reference."""
    torch._C._swap_tensor_impl(first, second)


def accumulate_hooks(parameter: Tensor) -> Any:
    """The hooks that run once its gradient is complete, or None."""
    return parameter._post_accumulate_grad_hooks


def set_accumulate_hooks(parameter: Tensor, hooks: Any) -> None:
    parameter._post_accumulate_grad_hooks = hooks


def optimizer_in_backward(parameter: Any) -> tuple[type, dict[str, Any]] | None:
    """The class and options that torch.distributed.optim last applied to it in backward."""
    if not (classes := getattr(parameter, "_optimizer_classes", None)):
        return None
    return classes[-1], dict(parameter._optimizer_kwargs[-1])


# Tensor subclasses and their operators

UNSCALE: Any = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_  # For a GradScaler.
TO_COPY, UNSAFE_VIEW = torch.ops.aten._to_copy, torch.ops.aten._unsafe_view
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def as_subclass(kind: type[Subclass], tensor: Tensor) -> Subclass:
    """Tensor.as_subclass, which takes no sparse tensor."""
    return Tensor._make_subclass(kind, tensor)


def wrapper_tensor(
    kind: type[Subclass], shape: Any, dtype: torch.dtype, device: torch.device
) -> Subclass:
    """A tensor with no memory, whose operators go to `kind.__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def schema_of(operator: Any) -> Any:
    """It has `is_mutable`, and `arguments` with `name`, `is_out` and `alias_info`."""
    return operator._schema


def foreach_name(operator: Any) -> str | None:
    """For an operator on lists of tensors, the name of the one that it applies to each."""
    name = operator.overloadpacket.__name__
    return name.removeprefix("_foreach_") if name.startswith("_foreach_") else None


# Containers of tensors

pytree = _pytree


def register_flatten_as(kind: type, flatten: Callable[[Any, Any], list[Any]]) -> None:
    """Tell torch.fx's graphs how to flatten an instance to the structure of their example."""
    fx_pytree.register_pytree_flatten_spec(kind, flatten)


def register_collate(kind: type, join: Callable[[list[Any]], Any]) -> None:
    """Make default_collate use `join` for samples of this class."""
    default_collate_fn_map[kind] = lambda samples, *, collate_fn_map=None: join(list(samples))


def epoch_marker(iterator: Iterator[Any]) -> object:
    """An object that is replaced when a DataLoader with persistent workers rewinds its iterator."""
    return getattr(iterator, "_sampler_iter", None)


# Autograd


def backward_pass_id() -> int:
    """The id of the backward pass that is running on this thread, or -1."""
    return torch._C._current_graph_task_id()


def backward_keeps_graph() -> bool:
    """Whether the running pass has retain_graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def backward_will_reach(node: Any) -> bool:
    return torch._C._will_engine_execute_node(node)


def running_node() -> Any:
    """The node of a backward pass that is running on this thread, or None."""
    return torch._C._current_autograd_node()


def after_backward(callback: Callable[[], Any]) -> None:
    """Call it when the running pass has ended without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def before_clipping(check: Callable[[list[Tensor]], None]) -> None:
    """Have torch.nn.utils show `check` the parameters that it is about to clip.

    This goes within the functions' decorator, since programs may have imported them by name.
    """

    def checked(clip: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        check(parameters)
        return clip(parameters, *args, **kwargs)

    for function in nn.utils.clip_grads_with_norm_, nn.utils.clip_grad_value_:
        for cell in function.__closure__ or ():
            if callable(cell.cell_contents):
                cell.cell_contents = functools.partial(checked, cell.cell_contents)


# Modules


class Module(nn.Module):
    """A module that can take over how its own tensors are converted, saved and loaded."""

    def _convert_tensors(self, convert: Callable[[Tensor], Tensor], recurse: bool) -> None:
        """What `to`, `half` and `to_empty` call."""
        super()._apply(convert, recurse)

    def _save_own_state(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_own_state(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """`arguments` are those of a load_state_dict pre-hook, from the metadata on."""
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _unnamed_steps(self) -> dict[str, str]:
        """For torch.distributed.checkpoint: the attribute that leads to each of these children."""
        return {}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._convert_tensors(fn, recurse)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._save_own_state(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        self._load_own_state(state_dict, prefix, *arguments)

    def _fqn_modifiers(self) -> dict[str, str]:
        return self._unnamed_steps()


def children_of(module: nn.Module) -> dict[str, Any]:
    """The module's own dict. Attributes are ten times slower, and refuse a name such as 'items'."""
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def weights_of_children(module: nn.Module) -> list[Any]:
    """Each child's parameter `weight`, or None."""
    return [child._parameters.get("weight") for child in module._modules.values()]  # type: ignore[union-attr]


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool) -> None:
    """Module.to with any function, and if not `recurse`, without the children."""
    if recurse:
        module._apply(convert)
    elif isinstance(module, Module):
        module._apply(convert, False)
    else:  # Others' overrides, such as torchmetrics', have no such argument.
        nn.Module._apply(module, convert, False)


def resetter_of(module: nn.Module) -> Any:
    """Its reset_parameters, or None. Attention and transformer layers keep theirs private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def awaits_first_call(lazy: Any) -> bool:
    """Whether a lazy module has yet to initialise its parameters."""
    return hasattr(lazy, "_initialize_hook")


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def runs_hooks(module: nn.Module) -> bool:
    """Whether calling it runs any hook, of its own or of all modules."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )


# Tracing and compiling

COMPILED_CHILD = "_orig_mod"  # What torch.compile puts into the keys of a state_dict.


def is_fx_tracing() -> bool:
    """Whether torch.fx.symbolic_trace is running."""
    return torch.fx._symbolic_trace.is_fx_symbolic_tracing()


def is_transformed() -> bool:
    """Whether torch.func or forward-mode autograd is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_any_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


def has_dispatch_mode() -> bool:
    """Whether a TorchDispatchMode, such as that of fake tensors, sees every operator."""
    return torch._C._len_torch_dispatch_stack() > 0


def require(conditions: Tensor, message: str) -> None:
    """A graph cannot read a tensor. This makes it raise a RuntimeError unless all are true."""
    torch._assert_async(conditions.all(), message)


def assume(condition: Any) -> None:
    """Tell torch.export a fact about a number that was read from a tensor."""
    torch._check(condition)


def example_value(size: Any) -> int | None:
    """What a symbolic size is in the example that is being exported."""
    return size.node.hint


def run_when_traced(function: Function) -> Function:
    """torch.compiler.assume_constant_result, which would import the compiler along with jagrec."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def compiler_failures() -> tuple[type[Exception], ...]:
    """What torch.compile raises if its back end fails. It imports the compiler."""
    from torch._dynamo.exc import BackendCompilerFailed
    from torch._inductor.exc import InductorError

    return BackendCompilerFailed, InductorError


# torch.distributed


def running_data_parallel() -> Any:
    """The DistributedDataParallel whose forward pass is running, or None."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def is_under_fsdp(module: nn.Module | None) -> bool:
    """Whether FSDP swaps its parameters in and out."""
    return "_is_fsdp_managed_module" in vars(module)


def timeout_of(group: Any) -> timedelta:
    return group._get_backend(group._device_types[0]).options._timeout


def connection_failure(error: RuntimeError) -> Literal["timeout", "closed"] | None:
    """Why a collective lost its peer, if it did. gloo has one class for all its errors."""
    text = str(error).lower()
    if "timed out" in text or "timeout" in text:
        return "timeout"
    return "closed" if any(word in text for word in ("connection", "pipe", "socket")) else None


def count_process_groups() -> int:
    return len(torch.distributed.distributed_c10d._world.pg_names)


def new_local_group(ranks: list[int], **options: Any) -> Any:
    """A process group that only its members make. They must be in equally many groups.

    Up to 2.13, PyTorch names it by that number. Later it does so by a counter that names global
    groups too, so the other ranks would be left behind, and the next global group would hang.

    If the default group has a `device_id`, NCCL would split it, and wait for all its ranks.
    """
    world = torch.distributed.distributed_c10d._world
    counter, world.group_count = world.group_count, -1 - count_process_groups()
    default: Any = torch.distributed.group.WORLD
    device, default.bound_device_id = default.bound_device_id, None
    try:
        return torch.distributed.new_group(ranks, use_local_synchronization=True, **options)
    finally:
        world.group_count, default.bound_device_id = counter, device


# Native code

CORE_LIBRARY = torch._C.__file__  # Loading it gives the symbols of libtorch and its OpenMP.


def onednn_takes(dtype: torch.dtype) -> bool:
    """Whether oneDNN may be called with bfloat16 or float16, be it on a slow path."""
    if dtype is torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


SHARDED_TENSORS = "torch.distributed._shard.sharded_tensor"  # Slow to import.
SHARDING_SPECS = "torch.distributed._shard.sharding_spec"


def is_sharded_tensor(value: object) -> bool:
    module = sys.modules.get(SHARDED_TENSORS)
    return module is not None and isinstance(value, module.ShardedTensor)


def make_sharded_tensor(
    like: Tensor, shards: list[tuple[list[int], list[int], str, Tensor | None]], group: Any
) -> Any:
    """A ShardedTensor of these offsets, sizes and placements, with this rank's tensors."""
    api = importlib.import_module(SHARDED_TENSORS)
    places = [api.ShardMetadata(*shard[:3]) for shard in shards]
    local = [api.Shard(s[3], p) for s, p in zip(shards, places, strict=True) if s[3] is not None]
    whole = api.ShardedTensorMetadata(places, like.shape, api.TensorProperties(like.dtype))
    return api.ShardedTensor._init_from_local_shards_and_global_metadata(local, whole, group)


def make_sharding_spec(shards: list[tuple[list[int], list[int], str]]) -> Any:
    api = importlib.import_module(SHARDING_SPECS)
    return api.EnumerableShardingSpec([api.ShardMetadata(*shard) for shard in shards])
