"""A pretend accelerator, with two devices: PyTorch's PrivateUse1 back end over host memory.

It is as strict as CUDA about mixing devices, and records each time that the host would wait for a
GPU. What is copied to the host without waiting arrives only at the next wait. Triton's kernels run
on it in the interpreter. Installing it changes the whole process, so test_pretend.py starts others.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import torch
from filelock import FileLock

NAME = "pretend"
IS_ON = os.environ.get("JAGREC_TEST_DEVICE") == NAME
_native = None


def build():
    """Compile device.cpp, once for each version of it and of PyTorch."""
    source, home = Path(__file__).with_name("device.cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + f"{home} {torch.__version__}".encode()).hexdigest()
    library = Path(__file__).with_name("__pycache__") / f"device-{key[:16]}.so"
    library.parent.mkdir(exist_ok=True)
    with FileLock(f"{library}.lock"), tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        if not library.exists():
            flags = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{home}/include", f"-L{home}/lib"]
            made = ["-o", f"{scratch}/device.so", "-lc10", "-ltorch_cpu"]
            subprocess.run(["c++", *flags, source, *made], check=True)
            os.replace(f"{scratch}/device.so", library)
    return library


def install():
    global _native
    if _native is not None:
        return
    from tests.pretend import operators, services

    _native = ctypes.CDLL(str(build()))
    _native.callback = ctypes.CFUNCTYPE(None)(lambda: operators.wait("synchronize"))
    _native.call_on_wait(_native.callback)
    torch.utils.rename_privateuse1_backend(NAME)
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 2,
        current_device=lambda: torch.accelerator.current_device_index(),
        device=lambda d: torch.accelerator.device_index(getattr(d, "index", d)),
        synchronize=torch.accelerator.synchronize,
        _is_in_bad_fork=lambda: False,
        _lazy_init=lambda: None,  # Or PyTorch 2.11 skips synchronize().
        manual_seed_all=lambda _: None,
        manual_seed=lambda _: None,
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda *_: None,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    torch._register_device_module(NAME, module)
    sys.modules[module.__name__] = module
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.autograd.set_multithreading_enabled(False)
    operators.register()
    services.register(_native)


@contextlib.contextmanager
def watching():
    """Yield the `waits`, `copies` and `launches` within the block, and the bytes `allocated`."""
    from tests.pretend import operators

    seen = types.SimpleNamespace(waits=[], copies=[], launches=[], allocated=0)
    counter = ctypes.c_int64.in_dll(_native, "bytes_allocated")
    operators.watchers.append(seen)
    before = counter.value
    try:
        yield seen
    finally:
        operators.watchers.remove(seen)
        seen.allocated = counter.value - before
