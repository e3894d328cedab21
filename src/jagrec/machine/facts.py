"""What Linux says of the processor and the memory."""

import functools
import math
import os
import platform
from pathlib import Path

_FEATURES = {
    **{"avx2": "AVX2", "avx512f": "AVX-512", "f16c": "F16C", "avx512_bf16": "bfloat16"},
    **{"avx512_fp16": "float16", "amx_bf16": "AMX"},
    **{"asimd": "NEON", "sve": "SVE", "bf16": "bfloat16", "asimdhp": "float16"},
}


def processor_name() -> str:
    return system_fact("cpuinfo", "model name") or platform.processor() or platform.machine()


@functools.cache
def cpu_features() -> tuple[str, ...]:
    flags = (system_fact("cpuinfo", "flags") or system_fact("cpuinfo", "Features") or "").split()
    return tuple(name for flag, name in _FEATURES.items() if flag in flags)


def available_bytes() -> float:
    kibibytes = system_fact("meminfo", "MemAvailable")
    return int(kibibytes.split()[0]) * 1024 if kibibytes else math.inf


def resident_bytes(peak: bool) -> int | None:
    kibibytes = system_fact("self/status", "VmHWM" if peak else "VmRSS")
    return int(kibibytes.split()[0]) * 1024 if kibibytes else None


def mapped_share() -> float:
    """How much of the machine's memory is files that this process has mapped and touched."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read(200).split()[2]) / os.sysconf("SC_PHYS_PAGES")
    except OSError:
        return 0


def system_fact(file: str, name: str, root: Path = Path("/")) -> str | None:
    lines = text_of(root / "proc" / file).splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), None)


def text_of(path: Path) -> str:
    """Empty if the system has no such file, or hides it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
