"""Ranks' places on hosts that are made up as sysfs trees."""

import itertools
import os

import psutil
import pytest

from jagrec.machine.numa import format_list, parse_list, read_host
from jagrec.machine.placement import default_ranks, places
from jagrec.support.errors import InputError

# Linux numbers the second hardware thread of core c as c + 16 here.
SOCKETS = {0: "0-7,16-23", 1: "8-15,24-31"}
CLUSTERS = {0: "0-3,16-19", 1: "4-7,20-23", 2: "8-11,24-27", 3: "12-15,28-31"}


@pytest.fixture
def host(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    def make(nodes, cpus="0-31", memories="0-9", empty=(), files=()):
        for number, own in nodes.items():
            write(f"sys/devices/system/node/node{number}/cpulist", own)
            size = 0 if number in empty else 1 << 26
            write(f"sys/devices/system/node/node{number}/meminfo", f"Node 0 MemTotal: {size} kB")
        for cpu in range(32):
            siblings = f"{cpu % 16},{cpu % 16 + 16}"
            write(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", siblings)
        write("sys/devices/system/cpu/online", "0-31")
        write("proc/self/status", f"Cpus_allowed_list:\t{cpus}\nMems_allowed_list:\t{memories}")
        for name, text in dict(files).items():
            write(name, text)
        return read_host(tmp_path)

    return make


def laid_out(host, ranks=None, wanted=None):
    found = places(host, ranks or default_ranks(host, wanted), wanted)
    return [(format_list(place.cpus), place.nodes, place.threads) for place in found]


def test_each_socket_gets_a_rank_with_a_thread_for_each_core(host):
    assert laid_out(host(SOCKETS)) == [(SOCKETS[0], [0], 8), (SOCKETS[1], [1], 8)]
    assert laid_out(host(SOCKETS), 1) == [("0-31", [], 16)]
    assert laid_out(host(SOCKETS), 4) == [(cpus, [n // 2], 4) for n, cpus in CLUSTERS.items()]


def test_sub_numa_clusters_are_nodes_and_can_be_chosen(host):
    assert laid_out(host(CLUSTERS)) == [(cpus, [n], 4) for n, cpus in CLUSTERS.items()]
    assert laid_out(host(CLUSTERS), 2) == [(SOCKETS[0], [0, 1], 8), (SOCKETS[1], [2, 3], 8)]
    assert laid_out(host(CLUSTERS), wanted=[3, 2]) == [(CLUSTERS[n], [n], 4) for n in (2, 3)]
    assert laid_out(host(CLUSTERS), 1, [2, 3]) == [(SOCKETS[1], [2, 3], 8)]


def test_a_cpuset_hides_cores_nodes_and_memory(host):
    restricted = host(CLUSTERS, cpus="2-5,18,200-255", memories="0")
    assert laid_out(restricted) == [("2-3,18", [0], 2), ("4-5", [], 2)]
    with pytest.raises(InputError, match=r"node 2 has no core for this process\. Choose from 0-1"):
        laid_out(restricted, wanted=[2])
    with pytest.raises(InputError, match="node 7 does not exist"):
        laid_out(restricted, wanted=[7])


def test_nodes_with_no_cores_or_no_memory(host):
    unusual = host({0: SOCKETS[0], 2: "", 10: SOCKETS[1]}, memories="0-10", empty=[10])
    assert laid_out(unusual) == [(SOCKETS[0], [0], 8), (SOCKETS[1], [], 8)]


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}
        | {"sys/fs/cgroup/a/cpu.max": "250000 100000"},
        {"proc/self/cgroup": "3:cpu,cpuacct:/elsewhere\n2:cpuset:/"}
        | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000"}
        | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000"},
    ],
)
def test_a_containers_quota_limits_ranks_and_threads(host, files):
    assert laid_out(host(SOCKETS, files=files)) == [("0-31", [], 3)]


def test_a_system_that_tells_nothing_is_one_node(tmp_path):
    ((cpus, nodes, threads),) = places(read_host(tmp_path), 1)
    assert (nodes, len(cpus), threads) == ([], os.cpu_count(), psutil.cpu_count(logical=False))


def test_any_number_of_ranks_shares_out_whole_cores(host):
    for nodes, ranks in itertools.product([SOCKETS, CLUSTERS], range(1, 20)):
        found = places(host(nodes), ranks)
        used = sorted(cpu for place in found for cpu in place.cpus)
        assert len(found) == ranks
        assert used == list(range(32)) or (ranks > 16 and set(used) == set(range(32)))
        for cpus, memory, threads in found:
            assert len(cpus) == 2 * threads == 2 * len({cpu % 16 for cpu in cpus})
            assert not memory or set(cpus) <= {c for n in memory for c in parse_list(nodes[n])}
