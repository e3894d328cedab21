"""Compile a kernel to object code. Only a miss of the cache imports this, and so Numba."""

import functools
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import numba
from llvmlite import binding as llvm
from numba.core.registry import cpu_target

from jagrec.support.jit.marks import Deferred, is_inlined, names_in
from jagrec.support.jit.target import target

_OPTIONS = {"error_model": "numpy", "_nrt": False}  # Kernels allocate nothing.


def compile_object(
    function: Callable[..., bool], parameters: str, type_named: Deferred, name: str
) -> tuple[list[str], bytes]:
    """Return the symbols that the code needs, and the code. It exports only `name`."""
    signature = numba.types.boolean(*map(type_named, parameters.split()))
    compiled = numba.cfunc(signature, **_OPTIONS)(_resolved(function))
    module = llvm.parse_assembly(compiled.inspect_llvm())
    for value in _symbols(module):
        # Unoptimized code keeps the unused addresses of the functions that were inlined.
        is_address = value.name.startswith("numba.dynamic") and numba.config.OPT > 0
        assert not is_address, "it holds an address of this process, and so cannot be cached"
        if value.name == compiled.native_name:
            value.name = name
        elif not value.is_declaration:  # Other kernels have the same names.
            value.linkage = "internal"
    machine = target().machine(int(numba.config.OPT))
    _drop_unused_error_paths(module, machine)
    needed = [value.name for value in _symbols(module) if value.is_declaration]
    return needed, machine.emit_object(module)


def start_numba() -> None:
    """Make the helpers of Numba's runtime known to LLVM."""
    cpu_target.target_context.refresh()


def _symbols(module: llvm.ModuleRef) -> list[llvm.ValueRef]:
    values = *module.functions, *module.global_variables
    return [value for value in values if not value.name.startswith("llvm.")]


def _drop_unused_error_paths(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """A kernel that cannot raise then needs nothing of Numba's runtime."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


def _resolved(function: Any) -> Any:
    """A copy of a function that sees Numba's versions of what it calls."""
    namespace = dict(function.__globals__)
    for name in namespace.keys() & names_in(function.__code__)[0]:
        namespace[name] = _for_numba(namespace[name])
    closure = tuple(CellType(_for_numba(c.cell_contents)) for c in function.__closure__ or ())
    return FunctionType(function.__code__, namespace, None, function.__defaults__, closure)


def _for_numba(value: Any) -> Any:
    if isinstance(value, Deferred):
        return value.resolve()
    return _jitted(value) if is_inlined(value) else value


@functools.cache
def _jitted(function: Callable[..., Any]) -> Any:
    # Numba cannot inline a call with *arguments, which is how an array kernel is entered.
    inline = "never" if "is_entered" in vars(function) else "always"
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(inline=inline, **wrappers, **_OPTIONS)(_resolved(function))
