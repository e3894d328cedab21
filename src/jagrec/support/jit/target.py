"""The processor that kernels are compiled for."""

import contextlib
import functools
import os
from typing import NamedTuple

from llvmlite import binding as llvm


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    def machine(self, optimization: int = 3) -> llvm.TargetMachine:
        """Return a code generator with the settings of Numba's own."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        relocation = "static" if self.triple.startswith("x86") else "default"
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features, optimization, relocation, "jitdefault", jit=True
        )


@functools.cache
def target() -> Target:
    """Return this one, unless NUMBA_CPU_NAME or NUMBA_CPU_FEATURES names another."""
    cpu, features = os.environ.get("NUMBA_CPU_NAME", llvm.get_host_cpu_name()), ""
    if cpu != "generic":
        with contextlib.suppress(RuntimeError):  # LLVM cannot list them on every system.
            features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), cpu, os.environ.get("NUMBA_CPU_FEATURES", features))
