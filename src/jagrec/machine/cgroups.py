"""The limits that a container or a batch system puts on this process, through control groups.

Both versions are read. A group is also held to the limits of the groups above it.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jagrec.machine.proc import read_text


class Memory(NamedTuple):
    """A control group's memory, in bytes. Both are infinite if there is no limit."""

    limit: float
    free: float  # Cached files count as free, since the kernel drops them before it kills.


def cpu_quota(root: Path = Path("/")) -> int | None:
    """How many cores' time the process may use."""
    limits = []
    for folder in _groups("cpu", root):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        words = " ".join(read_text(folder / name) for name in names).split()
        if len(words) == 2 and words[0].isdecimal():
            limits.append(math.ceil(int(words[0]) / int(words[1])))
    return min(limits, default=None)


def memory(root: Path = Path("/")) -> Memory:
    limit = free = math.inf
    for folder in _groups("memory", root):
        stat = dict(line.split()[:2] for line in read_text(folder / "memory.stat").splitlines())
        # Above memory.high the kernel does not kill, but slows the process to a crawl.
        caps = [read_text(folder / f"memory.{name}") for name in ("max", "high", "limit_in_bytes")]
        caps.append(stat.get("hierarchical_memory_limit", ""))  # Of groups that a container hides.
        cap = min((int(text) for text in caps if text.isdecimal()), default=math.inf)
        used = read_text(folder / "memory.current") or read_text(folder / "memory.usage_in_bytes")
        lists = "active_file", "inactive_file"
        cached = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in lists)
        limit, free = min(limit, cap), min(free, cap - max(int(used or 0) - cached, 0))
    return Memory(limit, max(free, 0))


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """The folder of this process's group, and those above it. A container shows only some."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            parts = Path(group).parts[1:]
            # Without a namespace of its own, a container's mount starts somewhere along the path.
            top = root / "sys/fs/cgroup" / controllers
            tails = (parts[first:] for first in range(len(parts) + 1))
            inner = Path(*next((tail for tail in tails if top.joinpath(*tail).is_dir()), ()))
            yield from (top / folder for folder in (inner, *inner.parents))
