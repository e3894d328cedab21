"""What jagrec needs of a GPU beside operators: Triton, graphs, pinning, and collectives."""

import contextlib
import ctypes
import functools
import threading
import types

import numpy as np
import torch
from torch import distributed as dist

from tests.pretend import NAME, operators
from tests.pretend.operators import is_ours, on_host


@contextlib.contextmanager
def capture():
    """As torch.cuda.graph: nothing runs within it. It yields the function that replays the work."""
    torch.accelerator.synchronize()
    operators.recording = work = []
    try:
        yield lambda: [step() for step in work]
    finally:
        operators.recording = None


def _run_kernel(kernel, programs, arguments, constants):
    devices = {argument.device for argument in arguments if torch.is_tensor(argument)}
    if len(devices) > 1:
        raise ValueError(f"a kernel cannot read all of {devices}")
    operators.note("launches", "a kernel")
    hosted = list(map(on_host, arguments))

    def work():
        with _interpreter, np.errstate(all="ignore"):
            kernel[(programs,)](*hosted, **constants)

    operators.run(work)


def _as_nccl(collective):
    """gloo does the work. A group takes the pretend device's tensors unless it was made as gloo."""

    @functools.wraps(collective)
    def call(*arguments, **options):
        given = [*arguments, *options.values()]
        if any(map(is_ours, given)):
            assert all(is_ours(value) for value in given if torch.is_tensor(value))
            assert not any(value is group for value in given for group in _host_groups)
        return collective(*map(on_host, arguments), **options)

    return call


def _new_group(*arguments, make=dist.new_group, **options):
    group = make(*arguments, **options)
    if options.get("backend") == "gloo":
        _host_groups.append(group)
    return group


_host_groups = []
_interpreter = threading.Lock()  # It patches triton.language while it runs.


def register(native):
    from jagrec.kernels.gpu import launching
    from jagrec.support import devices

    def pin(address, size=0, _flags=0):
        native.pin(ctypes.c_void_p(address), ctypes.c_size_t(size))
        return 0

    devices.GPU_TYPES.add(NAME)
    launching.run = _run_kernel
    torch.pretend.is_current_stream_capturing = lambda: operators.recording is not None
    torch.cuda.cudart = lambda: types.SimpleNamespace(cudaHostRegister=pin, cudaHostUnregister=pin)
    dist.new_group = _new_group
    for name in "all_to_all_single", "all_reduce", "broadcast":
        setattr(dist, name, _as_nccl(getattr(dist, name)))
