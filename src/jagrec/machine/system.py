"""What the system says of the processor and the memory."""

import functools
import mmap
import os
import platform
from pathlib import Path

import psutil

from jagrec.machine import cgroups
from jagrec.machine.proc import system_fact

_X86 = {"avx2": "AVX2", "avx512f": "AVX-512", "f16c": "F16C"}
_X86_HALVES = {"avx512_bf16": "bfloat16", "avx512_fp16": "float16", "amx_bf16": "AMX"}
_ARM = {"asimd": "NEON", "sve": "SVE", "bf16": "bfloat16", "asimdhp": "float16"}
_FEATURES = _X86 | _X86_HALVES | _ARM  # By their flags in /proc/cpuinfo.


def processor_name() -> str:
    return system_fact("cpuinfo", "model name") or platform.processor() or platform.machine()


def is_amd() -> bool:
    return "AuthenticAMD" in (system_fact("cpuinfo", "vendor_id") or platform.processor())


@functools.cache
def cpu_features() -> tuple[str, ...]:
    flags = (system_fact("cpuinfo", "flags") or system_fact("cpuinfo", "Features") or "").split()
    return tuple(name for flag, name in _FEATURES.items() if flag in flags)


@functools.cache
def usable_cpus(root: Path = Path("/")) -> int:
    """How many CPUs the job can keep busy on this host, given its cpuset and a container's quota.

    The first answer stands, so that binding a rank to its share of them does not change it.
    """
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(count or 1, cgroups.cpu_quota(root) or count or 1)


@functools.cache
def total_bytes(root: Path = Path("/")) -> float:
    """The machine's memory, or a container's limit."""
    return min(psutil.virtual_memory().total, cgroups.memory(root).limit)


def available_bytes(root: Path = Path("/")) -> float:
    """How much more this process can take, of the machine's memory and of a container's."""
    return min(psutil.virtual_memory().available, cgroups.memory(root).free)


def resident_bytes_of(pid: int) -> int:
    return psutil.Process(pid).memory_info().rss


def resident_bytes(peak: bool) -> int | None:
    """This process's resident memory, or its peak, which only Linux tells."""
    if not peak:
        return psutil.Process().memory_info().rss
    kibibytes = system_fact("self/status", "VmHWM")
    return int(kibibytes.split()[0]) * 1024 if kibibytes else None


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_bytes(b"5")


def mapped_share() -> float:
    """How much of `total_bytes` is files that this process has mapped and touched."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read(200).split()[2]) * mmap.PAGESIZE / total_bytes()
    except OSError:
        return 0
