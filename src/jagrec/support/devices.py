"""Move data between the host and a GPU, with as few waits for the GPU as possible.

A plain `to`, `tolist` or index by a host tensor waits for all queued work, and so leaves the GPU
idle until the host has queued more. A step uses these functions instead.
"""

import threading
import weakref
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor

GPU_TYPES = {"cuda"}  # Which is AMD's too. They have streams and pinned memory, and run Triton.
_MOST_CONSTANTS = 256
_PORTABLE_AND_MAPPED = 3  # Flags of cudaHostRegister.
_constants: OrderedDict[tuple[Any, ...], tuple[Tensor, torch.Stream]] = OrderedDict()
_captured: dict[int, Tensor] = {}  # A CUDA graph has their addresses.
_lock = threading.Lock()


def is_gpu(device: torch.device) -> bool:
    return device.type in GPU_TYPES


def with_index(device: torch.device) -> torch.device:
    """Return "cuda" as the current GPU. That is what tensors report, and the two are unequal."""
    if not is_gpu(device) or device.index is not None:
        return device
    return torch.empty(0, device=device).device


def stream_of(device: torch.device) -> torch.Stream:
    return torch.accelerator.current_stream(device.index)


def is_capturing(device: torch.device) -> bool:
    """Return whether work is being recorded for a CUDA graph, and not run."""
    return is_gpu(device) and torch.get_device_module(device).is_current_stream_capturing()


def staging(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return uninitialised host memory, which `device` can copy without the host."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=is_gpu(device))


def pin_in_place(tensor: Tensor, device: torch.device) -> None:
    """Let GPUs address this host memory, for as long as its storage lives.

    PyTorch's pinned allocator rounds sizes up to a power of 2, which could double a table.
    """
    runtime, address = torch.cuda.cudart(), tensor.data_ptr()
    with torch.accelerator.device_index(device.index):
        status = int(runtime.cudaHostRegister(address, tensor.nbytes, _PORTABLE_AND_MAPPED))
    if status:
        raise MemoryError(
            f"cannot pin {tensor.nbytes / 2**30:,.1f} GiB of host memory (CUDA error {status}). "
            "MANAGED_CACHING needs none."
        )
    release = weakref.finalize(tensor.untyped_storage(), _unpin, runtime, address, device)
    release.atexit = False


def _unpin(runtime: Any, address: int, device: torch.device) -> None:
    torch.accelerator.synchronize(device.index)  # Kernels may still be using it.
    runtime.cudaHostUnregister(address)


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Return the values on `device`, without waiting. It copies only if they are elsewhere."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if not (tensor.is_cpu and is_gpu(device)):
        return tensor.to(device)
    _refuse_capture(device)
    return staging(tensor.shape, tensor.dtype, device).copy_(tensor).to(device, non_blocking=True)


def constant(values: np.ndarray, device: torch.device) -> Tensor:
    """`upload`, for a small array that later steps are likely to need again. Do not edit it."""
    if not is_gpu(device):
        return upload(np.ascontiguousarray(values), device)
    key, stream = (device, values.dtype, values.shape, values.tobytes()), stream_of(device)
    with _lock, torch.inference_mode(False):
        known = _constants.pop(key, None)
        if known and is_capturing(device):
            _captured[id(known[0])] = known[0]
        elif not known or known[1] != stream:  # Another stream's copy may not have arrived.
            known = upload(np.ascontiguousarray(values), device), stream
        _constants[key] = known
        if len(_constants) > _MOST_CONSTANTS:
            _constants.popitem(last=False)
    return known[0]


def fetch(*tensors: Tensor) -> list[Tensor]:
    """Return the tensors on the host, after at most one wait. Any others are on one device."""
    device = next((t.device for t in tensors if not t.is_cpu and t.numel()), None)
    if device is None or not is_gpu(device):
        return [tensor.cpu() for tensor in tensors]
    _refuse_capture(device)
    copies = [
        t if t.is_cpu else staging(t.shape, t.dtype, device).copy_(t.detach(), non_blocking=True)
        for t in tensors
    ]
    stream_of(device).synchronize()
    return copies


def _refuse_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise RuntimeError(
            "this call needs the host, so it cannot be captured in a CUDA graph. Capture a step "
            "that has no waits (docs/gpu.md), after two steps with the same shapes and options."
        )
