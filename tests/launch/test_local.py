"""`run_on_ranks`, and `job.connected` in a program's own process group."""

import os
import signal
import subprocess
import sys
import threading
from unittest import mock

import pytest
from torch import distributed as dist

from jagrec.comm.communicator import Communicator
from jagrec.launch import job
from jagrec.launch.local import run_on_ranks
from jagrec.support.errors import InputError, RankError
from tests import ranks
from tests.commands import finish
from tests.systems import SIGKILL, needs_unix

# It has no main guard, and imports a module that only its own folder has.
SCRIPT = """
import os, signal, sys, time
from beside import Saved
from jagrec.launch.local import run_on_ranks

def work(comm):
    received = []
    signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    comm.sync("starting")
    if comm.rank == 0:
        print("started", flush=True)
    while not received:
        time.sleep(0.01)
    time.sleep(0.5)
    raise Saved(received[0], "saved")

try:
    run_on_ranks(work, 2)
except Saved as error:
    print(error, error.number, signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""
BESIDE = """
class Saved(Exception):
    def __init__(self, number, message):
        super().__init__(message)
        self.number = number
"""


def test_a_closure_runs_on_ranks_that_listen_on_loopback_and_write_to_a_notebook(capsys):
    offset = 10

    def work(comm):
        print(f"hello from {comm.rank}", file=sys.stderr)
        return comm.all_gather_object(
            (comm.rank + offset, os.environ["GLOO_SOCKET_IFNAME"][:2].lower())
        )

    assert run_on_ranks(work, 2) == [(10, "lo"), (11, "lo")]
    lines = sorted(capsys.readouterr().err.splitlines())
    if sys.platform != "linux":  # There they also warn that they cannot share memory.
        lines = [line for line in lines if line.startswith("hello")]
    assert lines == ["hello from 0", "hello from 1"]


def test_work_that_cannot_be_pickled_is_refused():
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"cannot be sent to 2 processes: .*lock"):
        run_on_ranks(lambda comm: lock, 2)


@pytest.mark.extended
def test_an_error_on_one_rank_is_raised_with_its_class_and_traceback():
    class OwnError(KeyError):
        pass

    def work(comm):
        with comm.fail_together("working"):
            if comm.rank == 1:
                raise OwnError("no such user")

    with pytest.raises(OwnError) as raised:
        run_on_ranks(work, 2)
    assert raised.value.args == ("no such user",)
    assert "on rank 1:\nTraceback" in str(raised.value.__cause__)
    assert "in work" in str(raised.value.__cause__)


@needs_unix("signals")
@pytest.mark.slow
def test_a_dead_rank_is_a_rank_error():
    def work(comm):
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        comm.sync("waiting")

    with pytest.raises(RankError, match="rank 1 died by SIGKILL"):
        run_on_ranks(work, 2)


@needs_unix("signals")
@pytest.mark.parametrize(
    ("number", "status", "out"),
    [
        pytest.param(signal.SIGINT, 0, "saved 2 True\n", marks=pytest.mark.extended),
        pytest.param(SIGKILL, -SIGKILL, "", marks=pytest.mark.slow),
    ],
)
def test_a_script_waits_for_interrupted_ranks_and_none_outlives_it(tmp_path, number, status, out):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "beside.py").write_text(BESIDE)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    script = subprocess.Popen([sys.executable, tmp_path / "script.py"], env=environment, **pipes)
    assert script.stdout.readline() == "started\n"
    script.send_signal(number)
    assert finish(script) == (status, out, "")  # The ranks hold its pipes until they end.


@ranks.on_ranks(2)
def test_a_programs_own_process_group_is_used_and_left_open():
    assert job.is_in_a_job()
    with job.connected("cpu", 60) as comm:
        assert comm.all_gather_object(comm.rank) == [0, 1]
    assert dist.is_initialized()
    assert ranks.gather(ranks.rank()) == [0, 1]


@ranks.on_ranks(2)
def test_a_network_that_gloo_cannot_use_is_not_taken_for_a_dead_rank():
    cause = "could not connect to the other 1: .*no-such-link.* GLOO_SOCKET_IFNAME"
    unusable = mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="no-such-link")
    with unusable, pytest.raises(RankError, match=cause):
        Communicator(timeout=123)
