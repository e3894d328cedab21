"""Route, look up and update, behind one interface with a back end for each kind of device."""

import warnings
from collections.abc import Sequence
from typing import Literal, get_args

import torch

from jagrec.kernels.interface import Backend, Table
from jagrec.kernels.reference.backend import ReferenceBackend
from jagrec.kernels.reference.probe import probe as reference_probe
from jagrec.kernels.slots import Probe
from jagrec.support.devices import is_gpu
from jagrec.support.errors import PerformanceWarning, suggest

BackendName = Literal["auto", "numba", "triton", "reference"]


def bind_backend(name: BackendName, tables: Sequence[Table]) -> Backend:
    """The named back end, over these tables. "auto" warns if it has to take the slow one."""
    dtypes = {table.weight.dtype for table in tables}
    match _choose(name, tables[0].weight.device, dtypes, "tables"):
        case "numba":
            from jagrec.kernels.cpu.backend import NumbaBackend

            return NumbaBackend(tables)
        case "triton":
            from jagrec.kernels.gpu.backend import TritonBackend

            return TritonBackend(tables)
    return ReferenceBackend(tables)


def choose_probe(name: BackendName, device: torch.device) -> Probe:
    """The named back end's function for multi-probe id maps."""
    match _choose(name, device, set(), "id maps"):
        case "numba":
            from jagrec.kernels.cpu.probe import probe as on_cpu

            return on_cpu
        case "triton":
            from jagrec.kernels.gpu.probe import probe as on_gpu

            return on_gpu
    return reference_probe


def runs_triton(device: torch.device) -> bool:
    return is_gpu(device) and _obstacle_to_triton(device) is None


def check_backend_name(name: BackendName) -> BackendName:
    if name not in get_args(BackendName):
        raise ValueError(f"there is no backend '{name}'. {suggest(name, get_args(BackendName))}")
    return name


def _choose(name: BackendName, device: torch.device, dtypes: set[torch.dtype], what: str) -> str:
    if check_backend_name(name) == "reference":
        return name
    wanted = name if name != "auto" else "triton" if is_gpu(device) else "numba"
    if torch.float64 in dtypes:
        obstacle: str | None = "a table is float64"
    elif wanted == "numba":
        obstacle = _obstacle_to_numba(device, dtypes, what)
    else:
        obstacle = _obstacle_to_triton(device)
    if obstacle is None:
        return wanted
    if name != "auto":
        raise ValueError(
            f"the {name.title()} kernels cannot run: {obstacle}. Pass backend='reference'."
        )
    warnings.warn(
        f"using the slower reference back end, since {obstacle}. Pass backend='reference' to "
        "silence this.",
        PerformanceWarning,
        stacklevel=3,
    )
    return "reference"


def _obstacle_to_numba(device: torch.device, dtypes: set[torch.dtype], what: str) -> str | None:
    if device.type != "cpu":
        return f"the {what} are on {device}"
    if torch.float16 in dtypes or torch.uint8 in dtypes:
        from jagrec.kernels.cpu.compiler import converts_float16

        if not converts_float16():
            return "this CPU has no float16 instructions"
    return None


def _obstacle_to_triton(device: torch.device) -> str | None:
    try:
        from jagrec.kernels.gpu.launching import obstacle
    except (ImportError, AttributeError):
        return "Triton 3.6 or later is not installed (pip install triton)"
    return obstacle(device)
