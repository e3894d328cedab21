"""The pretend device's operators: the CPU's, on the same memory, under CUDA's rules."""

import re
import sys
import threading

import numpy as np
import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_leaves, tree_map

from tests.pretend import NAME

aten = torch.ops.aten
_CAUSE = re.compile("/jagrec/(?!support/devices|kernels/gpu/launching)")
watchers, in_flight = [], []
recording = None  # The work of a graph that is being captured.
_libraries, _lock = [], threading.RLock()
_CPU, _SPARSE_CPU = DispatchKeySet(DispatchKey.CPU), DispatchKeySet(DispatchKey.SparseCPU)

# On CUDA these read a result's size or value back.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "histc"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "isin", "masked_scatter_"),
    *("_coalesce", "_to_sparse", "_embedding_bag_dense_backward", "_embedding_bag_sparse_backward"),
}
_INDEXING = {"index", "_index_put_impl_"}
# These change no value, so the CPU's kernel can take the tensor as it is.
_VIEWS = [
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("set_.source_Tensor", "set_.source_Storage", "set_.source_Storage_storage_offset"),
    "is_set_to",
]
_SPARSE_STRUCTURE = {
    *("_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "empty"),
    *("_indices", "_values", "indices", "values", "sparse_dim", "dense_dim", "_nnz", "_dimI"),
    *("_dimV", "is_coalesced", "_coalesced_", "sparse_resize_", "sparse_resize_and_clear_"),
    *("clone", "copy_", "copy_sparse_to_sparse_", "empty_like", "resize_as_sparse_", "zero_"),
}


def note(kind, what):
    """Record an event with the line of jagrec that caused it."""
    frame = sys._getframe()
    while watchers and frame.f_back and not _CAUSE.search(frame.f_code.co_filename):
        frame = frame.f_back
    for seen in watchers:
        place = f"{frame.f_code.co_filename.rpartition('/jagrec/')[2]}:{frame.f_lineno}"
        getattr(seen, kind).append(f"{what} at {place}")


def wait(cause):
    if recording is not None:
        raise RuntimeError(f"{cause} waits for the device, which is not possible in a capture")
    note("waits", cause)
    catch_up()


def catch_up():
    """Let the copies to the host arrive."""
    with _lock:
        while in_flight:
            target, values = in_flight.pop(0)
            target.copy_(values)


def run(work):
    """Do the device's work now, or keep it for the replays of a graph."""
    return work() if recording is None else recording.append(work)


def is_ours(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def on_host(value):
    """The same memory as a CPU tensor."""
    if isinstance(value, torch.device):
        return torch.device("cpu") if value.type == NAME else value
    if not isinstance(value, Tensor) or not (is_ours(value) or value.is_cpu):
        return value
    if value.is_sparse:
        parts = on_host(value._indices()), on_host(value._values()), value.shape
        return torch.sparse_coo_tensor(*parts, check_invariants=False)._coalesced_(
            value.is_coalesced()
        )
    with torch.inference_mode(False):
        owner = value.untyped_storage()
        storage = torch._C._construct_storage_from_data_pointer(
            owner.data_ptr(), torch.device("cpu"), owner.nbytes()
        )
        storage.owner = owner
        place = value.storage_offset(), value.shape, value.stride()
        return torch.empty(0, dtype=value.dtype, device="cpu").set_(storage, *place)


def _to_device(value, device):
    if not isinstance(value, Tensor):
        return value
    if value.is_sparse:
        parts = (_to_device(part, device) for part in (value._indices(), value._values()))
        made = torch.sparse_coo_tensor(*parts, value.shape, check_invariants=False)
        return made._coalesced_(value.is_coalesced())
    made = torch.empty_like(value, device=device)
    on_host(made).copy_(value)
    return made


def _copy(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu and target.numel():
        host = source if source.is_cpu else target
        way = "to the device" if source.is_cpu else "to the host"
        note("copies", f"{host.nbytes} bytes {way}")
        is_plain = host.is_contiguous() and source.dtype == target.dtype
        if not (non_blocking and host.is_pinned() and is_plain):
            wait(f"a copy {way}")
        elif target.is_cpu:
            into, values = on_host(target), on_host(source)
            run(lambda: in_flight.append((into, values.clone())))
            return target
        elif recording is not None:
            raise RuntimeError("a graph would copy from host memory that may be gone by its replay")
    into, values = on_host(target), on_host(source)
    run(lambda: into.copy_(values))
    return target


def _resize(tensor, size, memory_format=None):
    if torch.Size(size).numel() > tensor.numel():
        return tensor.set_(torch.empty(size, dtype=tensor.dtype, device=tensor.device))
    return aten.resize_.default.redispatch(_CPU, tensor, size)


def _check_devices(operator, name, arguments):
    tensors = [value for value in tree_leaves(arguments) if isinstance(value, Tensor)]
    if name in _INDEXING:
        indices = [index for index in arguments[0][1] if index is not None]
        if any(index.is_cpu or index.dtype == torch.bool for index in indices):
            wait(f"{name} by a mask or a host tensor")
        tensors = [tensor for tensor in tensors if not any(tensor is i for i in indices)]
        if not is_ours(arguments[0][0]):
            raise RuntimeError("indices should be either on cpu or on the same device")
    devices = {tensor.device for tensor in tensors if tensor.dim() or is_ours(tensor)}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device: {operator}, {devices}")
    return next(iter(devices), None)


def _compute(operator, *args, **kwargs):
    name = operator._schema.name.removeprefix("aten::")
    device = _check_devices(operator, name, (args, kwargs)) or kwargs["device"]
    if name in _WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        wait(name)
    names = [argument.name for argument in operator._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    hosted = tree_map(on_host, given)
    for argument in operator._schema.arguments:  # Python gets a wrapped number as a plain one.
        if str(argument.type) == "Tensor" and isinstance(given.get(argument.name), int | float):
            hosted[argument.name] = torch.as_tensor(np.array(given[argument.name]), device="cpu")
    written = [a.name for a in operator._schema.arguments if a.is_write and a.name in given]
    outputs = [a.name for a in operator._schema.arguments if a.is_out]

    def call(keeps_inputs):
        # An output may be resized, which memory of the device cannot.
        copied = tree_map(
            Tensor.clone, {n: hosted[n] for n in written if keeps_inputs or n in outputs}
        )
        values = hosted | copied
        result = operator(
            *(values[n] for n in names[: len(args)]), **{n: values[n] for n in kwargs}
        )
        return result, values

    result, values = call(keeps_inputs=recording is not None)  # A capture needs only the shapes.
    for n in written:
        for mine, found in zip(tree_leaves(given[n]), tree_leaves(values[n]), strict=True):
            if mine.is_sparse:
                mine.copy_(_to_device(found, device))
            elif n in outputs:
                into = on_host(mine if mine.shape == found.shape else _resize(mine, found.shape))
                hosted[n] = into
                is_in_place = sum(mine is value for value in given.values()) > 1
                into.copy_(into if is_in_place and recording is not None else found)
    returned = [given[n] for n in outputs or written][: len(operator._schema.returns)]
    if written and len(returned) == len(operator._schema.returns):
        result = tuple(returned) if returned[1:] else next(iter(returned), None)
        made = [hosted[n] for n in outputs]
    else:
        result = tree_map(lambda value: _to_device(value, device), result)
        made = tree_map(on_host, result)

    def replay():
        for into, found in zip(tree_leaves(made), tree_leaves(call(False)[0]), strict=False):
            if isinstance(into, Tensor):
                into.copy_(found)

    if recording is not None:
        recording.append(replay)
    return result


def _sparse(operator, *args, **kwargs):
    if operator._schema.name.removeprefix("aten::") in _SPARSE_STRUCTURE:
        device = kwargs.get("device") or args[0].device
        with torch.accelerator.device_index(device.index):
            return operator.redispatch(_SPARSE_CPU, *args, **kwargs)
    return _compute(operator, *args, **kwargs)


def _operator(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def register():
    own, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([own, others])
    for name in _VIEWS:
        kernel = lambda *a, _name=name, **k: _operator(_name).redispatch(_CPU, *a, **k)  # noqa: E731
        own.impl(name, kernel, "PrivateUse1")
    own.impl("_copy_from", _copy, "PrivateUse1")
    own.impl("resize_", _resize, "PrivateUse1")
    own.impl("record_stream", lambda *_: None, "PrivateUse1")
    others.fallback(_compute, "PrivateUse1")
    others.fallback(_sparse, "SparsePrivateUse1")
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("SparseCPU"):
        if name.startswith("aten::"):  # Or a kernel for dense tensors might get them.
            kernel = lambda *a, _name=name, **k: _sparse(_operator(_name), *a, **k)  # noqa: E731
            own.impl(name, kernel, "SparsePrivateUse1")
