"""Divide a host's cores and memory among its ranks."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from jagrec.machine.numa import Core, Host, format_list
from jagrec.support.errors import InputError

Item = TypeVar("Item")


class Place(NamedTuple):
    cpus: list[int]
    nodes: list[int]  # Where its memory comes from. Empty if it may come from anywhere.
    threads: int  # One for each core: a second hardware thread adds no arithmetic.


def default_ranks(host: Host, wanted: Sequence[int] | None = None) -> int:
    """The default number of ranks: one for each NUMA node that a container's quota can fill."""
    nodes = usable_nodes(host, wanted)
    if wanted or host.quota is None:
        return len(nodes)
    return min(len(nodes), -(-host.quota // max(len(host.nodes[n].cores) for n in nodes)))


def places(host: Host, ranks: int, wanted: Sequence[int] | None = None) -> list[Place]:
    """Each rank's place. None has parts of two nodes, unless neither count divides the other."""
    nodes = usable_nodes(host, wanted)
    cores = [[(n, core) for core in host.nodes[n].cores] for n in nodes]
    if ranks % len(nodes) == 0:
        shares = [share for own in cores for share in _divided(own, ranks // len(nodes))]
    elif len(nodes) % ranks == 0:
        shares = [[core for own in group for core in own] for group in _divided(cores, ranks)]
    else:
        shares = _divided([core for own in cores for core in own], ranks)
    return [_place(host, share, ranks, bool(wanted)) for share in shares]


def usable_nodes(host: Host, wanted: Sequence[int] | None) -> list[int]:
    usable = [number for number, node in host.nodes.items() if node.cores]
    for number in wanted or ():
        if number not in usable:
            fault = "has no core for this process" if number in host.nodes else "does not exist"
            raise InputError(f"NUMA node {number} {fault}. Choose from {format_list(usable)}.")
    return sorted(set(wanted or usable))


def _place(host: Host, share: Sequence[tuple[int, Core]], ranks: int, is_asked: bool) -> Place:
    nodes = sorted({number for number, _ in share})
    has_memory = all(host.nodes[number].memory for number in nodes)
    # One rank with all cores keeps all memory too, such as that of nodes with no cores.
    is_apart = is_asked or nodes != usable_nodes(host, None)
    threads = len(share) if host.quota is None else min(len(share), host.quota // ranks)
    cpus = sorted(cpu for _, core in share for cpu in core)
    return Place(cpus, nodes if has_memory and is_apart else [], max(threads, 1))


def _divided(items: Sequence[Item], parts: int) -> list[Sequence[Item]]:
    """Split `items` into even runs. With too few items, parts share them."""
    starts = [len(items) * i // parts for i in range(parts + 1)]
    return [items[starts[i] : max(starts[i + 1], starts[i] + 1)] for i in range(parts)]
