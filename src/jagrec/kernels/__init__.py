"""Route, look up and update, behind one interface with a back end for each kind of device."""

import warnings
from collections.abc import Sequence
from typing import Literal, get_args

import torch

from jagrec.errors import PerformanceWarning, suggest
from jagrec.kernels.interface import Backend, Table
from jagrec.kernels.reference import ReferenceBackend
from jagrec.kernels.reference.probe import probe as reference_probe
from jagrec.kernels.slots import Probe

BackendName = Literal["auto", "numba", "reference"]


def bind_backend(name: BackendName, tables: Sequence[Table]) -> Backend:
    """The named back end, over these tables. "auto" warns if it has to take the slow one."""
    if check_backend_name(name) == "reference" or _must_fall_back(name, _obstacle_to_numba(tables)):
        return ReferenceBackend(tables)
    from jagrec.kernels.cpu import NumbaBackend

    return NumbaBackend(tables)


def choose_probe(name: BackendName, device: torch.device) -> Probe:
    obstacle = None if device.type == "cpu" else f"the id maps are on {device}"
    if name == "reference" or _must_fall_back(name, obstacle):
        return reference_probe
    from jagrec.kernels.cpu.probe import probe

    return probe


def check_backend_name(name: BackendName) -> BackendName:
    if name not in get_args(BackendName):
        raise ValueError(f"there is no backend '{name}'. {suggest(name, get_args(BackendName))}")
    return name


def _must_fall_back(name: BackendName, obstacle: str | None) -> bool:
    if obstacle is None:
        return False
    if name == "numba":
        raise ValueError(f"the Numba kernels cannot run: {obstacle}. Pass backend='reference'.")
    warnings.warn(
        f"using the slower reference back end, since {obstacle}. Pass backend='reference' to "
        "silence this.",
        PerformanceWarning,
        stacklevel=3,
    )
    return True


def _obstacle_to_numba(tables: Sequence[Table]) -> str | None:
    if (device := tables[0].weight.device).type != "cpu":
        return f"the tables are on {device}"
    dtypes = {table.weight.dtype for table in tables}
    if torch.float64 in dtypes:
        return "a table is float64"
    if torch.float16 in dtypes or torch.uint8 in dtypes:
        from jagrec.kernels.cpu.compiler import converts_float16

        if not converts_float16():
            return "this CPU has no float16 instructions"
    return None
