"""The cores and the memory that this process may use, by NUMA node."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

from jagrec.machine.cgroups import cpu_quota
from jagrec.machine.proc import read_text, system_fact

Core = tuple[int, ...]  # The CPUs that are its hardware threads.


class Node(NamedTuple):
    cores: list[Core]
    memory: int  # Bytes. 0 if it has none, or none for this process.


class Host(NamedTuple):
    nodes: dict[int, Node]  # By number, with those that have no core for this process.
    quota: int | None  # How many cores' time a container allows.


def read_host(root: Path = Path("/")) -> Host:
    """Read the NUMA nodes from sysfs. Where it tells nothing, all CPUs are cores of node 0."""
    system = root / "sys/devices/system"
    cpus = set(parse_list(system_fact("self/status", "Cpus_allowed_list", root) or ""))
    cpus = cpus or set(range(os.cpu_count() or 1))
    cpus = cpus & set(parse_list(read_text(system / "cpu/online"))) or cpus
    memories = parse_list(system_fact("self/status", "Mems_allowed_list", root) or "")

    def cores_among(some: set[int]) -> list[Core]:
        siblings = (
            {cpu, *parse_list(read_text(system / f"cpu/cpu{cpu}/topology/thread_siblings_list"))}
            for cpu in some
        )
        return sorted({tuple(sorted(core & some)) for core in siblings})

    nodes = {}
    for number in sorted(int(path.name[4:]) for path in system.glob("node/node[0-9]*")):
        folder = system / f"node/node{number}"
        total = re.search(r"MemTotal:\s*(\d+)", read_text(folder / "meminfo"))
        memory = int(total[1]) * 1024 if total and number in (memories or [number]) else 0
        nodes[number] = Node(
            cores_among(cpus & {*parse_list(read_text(folder / "cpulist"))}), memory
        )
    if not any(node.cores for node in nodes.values()):
        nodes = {0: Node(cores_among(cpus), 0)}
    # Without sysfs, hardware threads look like cores. Their number is known, and is the limit.
    cores = None if system.is_dir() else psutil.cpu_count(logical=False)
    return Host(nodes, cpu_quota(root) or cores)


def parse_list(text: str) -> list[int]:
    """Parse a list in Linux's form: "0-2,8" is [0, 1, 2, 8]."""
    runs = [part.partition("-") for part in text.split(",") if part.strip()]
    return [n for first, _, last in runs for n in range(int(first), int(last or first) + 1)]


def format_list(numbers: Iterable[int]) -> str:
    ordered = sorted(known := set(numbers))
    firsts, lasts = ([n for n in ordered if n + step not in known] for step in (-1, 1))
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
