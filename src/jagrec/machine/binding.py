"""Hold this process to its share of the host: cores, threads and memory."""

import contextlib
import ctypes
import os
import platform
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jagrec.machine.numa import format_list, read_host
from jagrec.machine.placement import places
from jagrec.machine.proc import read_text
from jagrec.machine.system import total_bytes, usable_cpus
from jagrec.support.errors import PerformanceWarning

_PINNING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY", "KMP_HW_SUBSET")
# set_mempolicy and get_mempolicy, which glibc does not wrap.
_SYSTEM_CALLS = {"x86_64": (238, 239), "aarch64": (237, 236), "ppc64le": (261, 260)}
_SET_POLICY, _GET_POLICY = 0, 1
_MPOL_BIND, _MOST_NODES = 2, 1024


def bind_rank(rank: int, ranks: int, wanted: Sequence[int] | None) -> dict[str, str]:
    """Bind this process as `rank` of the host's `ranks`, which share the `wanted` NUMA nodes.

    Returns who decided each of "threads", "cores" and "memory": jagrec, or a setting of the user's.
    """
    host, pinning = read_host(), [name for name in _PINNING if os.environ.get(name)]
    if not _cpus_of(0):  # Only Linux binds. Alone, PyTorch knows which cores are the fast ones.
        share = places(host, ranks, wanted)[rank].threads
        threads = _set_threads(share) if ranks > 1 else "PyTorch"
        return {"threads": threads, "cores": "the system", "memory": "the system"}
    is_placed = ranks > 1 and _cpus_of(0) != _cpus_of(os.getppid())  # By Slurm or numactl.
    if pinning and "torch" in sys.modules:
        # OpenMP has pinned this thread to one core, so the process's own cannot be seen.
        return dict.fromkeys(("threads", "cores", "memory"), f"your {pinning[0]}")
    if is_placed and not wanted:
        rank, ranks = 0, 1
    place = places(host, ranks, wanted)[rank]
    chosen = {"threads": _set_threads(place.threads), "cores": "jagrec", "memory": "jagrec"}
    if pinning or (is_placed and not wanted):
        chosen["cores"] = chosen["memory"] = f"your {[*pinning, 'launcher'][0]}"
        if not wanted:
            return chosen
    # Ranks that outnumber the cores do best where the scheduler finds room.
    if wanted or 1 < ranks <= sum(len(node.cores) for node in host.nodes.values()):
        _set_cpus(place.cpus)
    if _memory_policy()[0] and not wanted:
        chosen["memory"] = "your memory policy"
    elif place.nodes and not _bind_memory(place.nodes):
        warnings.warn(
            f"memory cannot be bound to NUMA node {format_list(place.nodes)}, so it comes from "
            "there only while there is room. In a container, allow set_mempolicy.",
            PerformanceWarning,
            stacklevel=1,
        )
    return chosen


def allowed_cpus() -> list[int]:
    return sorted(_cpus_of(0) or range(os.cpu_count() or 1))


@contextlib.contextmanager
def keeping_affinity() -> Iterator[None]:
    """Undo what the block does to the CPUs that this thread, and so its children, may use."""
    cpus = _cpus_of(0)
    yield
    if _cpus_of(0) != cpus:
        os.sched_setaffinity(0, cpus)


def bound_nodes() -> list[int]:
    """The NUMA nodes that this process's memory is bound to. Empty if it is not bound."""
    mode, nodes = _memory_policy()
    return nodes if mode == _MPOL_BIND else []


def memory_share(ranks: int) -> int:
    """The bytes that each of this host's `ranks` can count on."""
    share = int(total_bytes()) // ranks
    if bound := bound_nodes():
        nodes = read_host().nodes
        share = min(share, sum(nodes[n].memory for n in bound if n in nodes) or share)
    return share


def _set_threads(count: int) -> str:
    """Set the number of threads, unless the user has. Returns who decided it."""
    if os.environ.get("MKL_NUM_THREADS"):
        return "your MKL_NUM_THREADS"
    if os.environ.get("OMP_NUM_THREADS") and not _torchrun_chose_threads():
        return "your OMP_NUM_THREADS"
    os.environ["OMP_NUM_THREADS"] = str(count)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(count)
    return "jagrec"


def _torchrun_chose_threads() -> bool:
    """Whether OMP_NUM_THREADS=1 is only the default that torchrun gives its ranks."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["OMP_NUM_THREADS"] != "1":
        return False
    its = read_text(Path(f"/proc/{os.getppid()}/environ"))
    return bool(its) and "\0OMP_NUM_THREADS=" not in f"\0{its}"


def _cpus_of(process: int) -> set[int]:
    try:
        return os.sched_getaffinity(process)
    except (AttributeError, OSError):
        return set()


def _set_cpus(cpus: Sequence[int]) -> None:
    """Bind every thread of this process, since Linux binds them one by one."""
    usable_cpus()  # It has to count them before they are narrowed.
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cpus)


def _bind_memory(nodes: Sequence[int]) -> bool:
    mask = sum(1 << node for node in nodes).to_bytes(_MOST_NODES // 8, "little")
    return _system_call(_SET_POLICY, _MPOL_BIND, mask, _MOST_NODES)


def _memory_policy() -> tuple[int, list[int]]:
    mode, mask = ctypes.c_int(), ctypes.create_string_buffer(_MOST_NODES // 8)
    _system_call(_GET_POLICY, ctypes.byref(mode), mask, _MOST_NODES, 0, 0)
    bits = int.from_bytes(mask.raw, "little")
    return mode.value & 0xFF, [node for node in range(bits.bit_length()) if bits >> node & 1]


def _system_call(which: int, *arguments: Any) -> bool:
    if sys.platform != "linux" or platform.machine() not in _SYSTEM_CALLS:
        return False
    words = (_SYSTEM_CALLS[platform.machine()][which], *arguments)
    syscall = ctypes.CDLL(None).syscall
    return syscall(*(ctypes.c_long(w) if isinstance(w, int) else w for w in words)) == 0
