import math
from unittest import mock

import psutil
import pytest

from jagrec.machine import binding, cgroups, system
from tests.crashes import fill

V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


def fake_host(root, group, contents):
    contents = {"proc/self/cgroup": group, **contents}
    fill(root, {name: str(text).encode() for name, text in contents.items()})
    return root


@pytest.mark.parametrize(
    ("group", "contents"),
    [
        (  # Version 2 in a container. Shared memory counts as `file`, but cannot be dropped.
            "0::/",
            {f"{V2}/memory.max": 9000, f"{V2}/memory.current": 5000}
            | {f"{V2}/memory.stat": "file 4000\nactive_file 1000\ninactive_file 2000"},
        ),
        (  # The group above has the lower limit, and the one below has less left.
            "0::/job/step",
            {f"{V2}/job/memory.max": "max", f"{V2}/job/memory.high": 9000}
            | {f"{V2}/job/step/memory.max": 9500, f"{V2}/job/step/memory.current": 2500},
        ),
        (  # Version 1, with the container's own group mounted as the top.
            "4:memory:/docker/abc/inner\n1:cpu:/\n0::/",
            {f"{V1}/memory.limit_in_bytes": 2**63 - 4096, f"{V1}/inner/memory.limit_in_bytes": 9000}
            | {f"{V1}/inner/memory.usage_in_bytes": 5000}
            | {f"{V1}/inner/memory.stat": "inactive_file 1\ntotal_inactive_file 3000"},
        ),
        (  # The limit is that of a group which the container does not see.
            "4:memory:/pod/abc",
            {f"{V1}/memory.stat": "hierarchical_memory_limit 9000"}
            | {f"{V1}/memory.usage_in_bytes": 2000},
        ),
    ],
)
def test_memory_is_held_to_the_tightest_group(tmp_path, group, contents):
    root = fake_host(tmp_path, group, contents)
    assert (system.total_bytes(root), system.available_bytes(root)) == (9000, 7000)


def test_without_a_limit_the_machine_decides(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: mock.Mock(available=1_024_000))
    root = fake_host(tmp_path, "0::/a", {f"{V2}/a/memory.max": "max", f"{V2}/a/cpu.max": "max 100"})
    assert cgroups.memory(root) == (math.inf, math.inf)
    assert system.available_bytes(root) == 1_024_000
    assert system.usable_cpus(root) == len(binding.allowed_cpus())


def test_budgets_and_cores_follow_the_limits(tmp_path, monkeypatch):
    root = fake_host(tmp_path, "0::/", {f"{V2}/memory.max": 9000, f"{V2}/cpu.max": "50 100"})
    monkeypatch.setattr(binding, "total_bytes", lambda: system.total_bytes(root))
    assert binding.memory_share(ranks=2) == 4500
    assert system.usable_cpus(root) == 1
