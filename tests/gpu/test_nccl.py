"""Collectives over NCCL. With no GPU, the test of one rank runs over gloo."""

import json
import socket

import numpy as np
import pytest
import torch
from torch import distributed as dist

from jagrec.comm.process_groups import ProcessGroups
from jagrec.support.torch_compat import new_local_group
from tests.commands import finish, python, start_python
from tests.kinds import HAS_GPU
from tests.systems import needs_linux


def use_one_rank():
    device = torch.device("cuda:0" if HAS_GPU else "cpu")
    options = {"backend": "nccl", "device_id": device} if HAS_GPU else {"backend": "gloo"}
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1, **options)
    for group in dist.group.WORLD, new_local_group([0], backend=options["backend"]):
        groups = ProcessGroups(group, 60, has_data=True)
        for dtype in torch.int32, torch.float32, torch.bfloat16, torch.uint8:
            sent, found = (
                torch.arange(5, device=device).to(dtype),
                torch.zeros(5, device=device).to(dtype),
            )
            groups.all_to_all(groups.data, sent, np.array([5]), found, np.array([5]), True)
            dist.all_reduce(found, group=groups.data, async_op=True).wait()
            assert found.equal(sent)
        assert groups.all_gather_object("here") == ["here"]
    print(dist.get_backend(groups.data))
    dist.destroy_process_group()


@pytest.mark.extended
@needs_linux("loopback interface")
def test_the_groups_of_one_rank_open_and_exchange():
    code = "from tests.gpu.test_nccl import use_one_rank; use_one_rank()"
    result = python(code, NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    assert result.out.strip().endswith("nccl" if HAS_GPU else "gloo")


@pytest.mark.skipif(not HAS_GPU, reason="NCCL needs a GPU")
@pytest.mark.parametrize("command", ["doctor", "train"])
def test_a_pipelined_dlrm_trains_on_two_ranks_over_nccl(command, tmp_path, clicks):
    """NCCL lets ranks share a GPU if it takes them for two hosts. They talk over loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": 2}
    job |= {"LOCAL_WORLD_SIZE": 1, "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    given = [clicks, "--out", tmp_path / "run", "--epochs", 1] * (command == "train")
    processes = [
        start_python(
            *("from jagrec.cli import main; main()", command, *given, "--device", "cuda", "--json"),
            **job,
            RANK=rank,
            LOCAL_RANK=rank % torch.cuda.device_count(),
            NCCL_HOSTID=f"rank-{rank}",
        )
        for rank in range(2)
    ]
    results = list(map(finish, processes))
    assert [result.status for result in results] == [0, 0], results
    found = json.loads(results[0].out)
    assert (found["kernel_backend"], found["ranks"]) == ("triton", 2)
    assert found["distributed_backend"] == "nccl" if command == "doctor" else found["auc"] > 0.6
