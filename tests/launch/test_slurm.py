"""Under the variables that srun's manual says it sets."""

import os
import socket
from unittest import mock

import pytest

from jagrec.launch import hosts, slurm
from tests.commands import finish, start_python

TRAIN_TWICE = """
    import sys, jagrec
    from unittest import mock

    mock.patch("jagrec.training.trainer.render_report", return_value="").start()
    for size in 1350, 900:
        run = jagrec.train(sys.argv[1], out=sys.argv[2], overwrite=True, epochs=1, batch_size=size)
        print(run.metrics["ranks"], run.metrics["steps"], run.metrics["log_loss"])
"""


def task(rank=0, node=0, local=0, size=2, nodes="gpu1", tasks="2"):
    values = {"PROCID": rank, "NODEID": node, "LOCALID": local, "JOB_ID": 5120, "STEP_ID": 0}
    values |= {"STEP_NUM_TASKS": size, "STEP_NODELIST": nodes, "STEP_TASKS_PER_NODE": tasks}
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def added_to(given):
    """The interface is named after the host that it leads to, and no name is looked up."""
    with mock.patch.dict(os.environ, given, clear=True):
        with mock.patch.object(hosts, "interface_towards", "to {}".format):
            slurm.adopt_step()
        return {name: value for name, value in os.environ.items() if given.get(name) != value}


@pytest.mark.parametrize(
    ("nodes", "first", "last"),
    [
        ("gpu[08-11]", "gpu08", "gpu11"),
        ("a1,gpu[7,9],b-2", "a1", "b-2"),
        ("r[1,3]n[01-02]", "r1n01", "r3n02"),
        ("a[1,2],b[3,14]-ib", "a1", "b14-ib"),
    ],
)
def test_tasks_become_ranks_that_meet_on_the_first_node(nodes, first, last):
    step = {"size": 7, "nodes": nodes, "tasks": "2(x3),1"}
    one, six = added_to(task(1, 0, 1, **step)), added_to(task(6, 3, 0, **step))
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR"
    assert [one[name] for name in names] == ["1", "7", "1", "2", "0", first]
    assert [six[name] for name in names] == ["6", "7", "0", "1", "3", first]
    assert [rank["GLOO_SOCKET_IFNAME"] for rank in (one, six)] == [f"to {last}", f"to {first}"]
    next_step = added_to(task(**step) | {"SLURM_STEP_ID": "1"})
    assert one["MASTER_PORT"] == six["MASTER_PORT"] != next_step["MASTER_PORT"]


def test_the_users_own_variables_win():
    own = {"MASTER_ADDR": "a", "MASTER_PORT": "1", "GLOO_SOCKET_IFNAME": "ib0", "WORLD_SIZE": "2"}
    assert set(added_to(task() | own)) == {"RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"}


@pytest.mark.parametrize(
    "given",
    [
        pytest.param({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, id="a batch script"),
        pytest.param(task(size=1), id="one task"),
        pytest.param(task() | {"SLURM_PTY_PORT": "4000"}, id="a terminal"),
        pytest.param(task() | {"RANK": "3", "WORLD_SIZE": "8"}, id="torchrun under srun"),
        pytest.param(task() | {"WORLD_SIZE": "1"}, id="a sweep"),
    ],
)
def test_other_processes_under_slurm_are_left_alone(given):
    assert added_to(given) == {}


@pytest.mark.slow
def test_two_tasks_train_together_more_than_once(tmp_path, clicks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    tasks = [
        start_python(TRAIN_TWICE, clicks, tmp_path, **task(rank, 0, rank), MASTER_PORT=port)
        for rank in (0, 1)
    ]
    first, second = map(finish, tasks)
    assert (first.status, second.status) == (0, 0), first.err + second.err
    assert first.out == second.out
    assert [line.split()[:2] for line in first.out.splitlines()] == [["2", "2"], ["2", "3"]]
