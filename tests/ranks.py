"""Jobs of several ranks whose processes stay alive, and run one test's function after another."""

import datetime
import functools
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
import warnings

import torch
from torch import distributed as dist

from jagrec.machine.network import LOOPBACK, interface_towards
from tests import pretend

PER_HOST = {2: 2, 3: 3, 4: 2}  # Four ranks are two hosts.
# The ranks of all jobs are forked from one process, which imports these once.
_SLOW_IMPORTS = ["torch._dynamo", "jagrec.checkpoint.full", "jagrec.kernels.cpu", "pytest"]
_jobs = {}


def run(size, function, *arguments):
    """Call `function` on every rank, and return the results."""
    if size not in _jobs:
        _jobs[size] = _Job(size)
    try:
        return _jobs[size].run(function, arguments)
    except BaseException:
        _jobs.pop(size).stop()  # The other ranks may be waiting for the one that failed.
        raise


def on_ranks(*sizes):
    """Make a test's body run on every rank of a job of each of these sizes."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            for size in sizes:
                run(size, _call_body, body.__module__, body.__name__, arguments)

        return test

    return decorate


def stop_all():
    while _jobs:
        _jobs.popitem()[1].stop()


def rank():
    return dist.get_rank()


def size():
    return dist.get_world_size()


def gather(value):
    values = [None] * size()
    dist.all_gather_object(values, value)
    return values


def _call_body(module, name, arguments):
    getattr(__import__(module, fromlist=[name]), name).__wrapped__(**arguments)


class _Job:
    def __init__(self, size):
        context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
        if sys.platform == "linux":
            context.set_forkserver_preload(_SLOW_IMPORTS)
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, self._folder.name, theirs)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)

    def run(self, function, arguments):
        for pipe in self._pipes:
            pipe.send((function, arguments))
        results = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, timeout=300)
            assert ready, "the ranks hang"
            for pipe in ready:
                failure, results[pipe] = pipe.recv()
                assert failure is None, f"on rank {self._pipes.index(pipe)}:\n{failure}"
        return [results[pipe] for pipe in self._pipes]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def _serve(rank, size, folder, pipe):
    os.environ.update(
        GLOO_SOCKET_IFNAME=interface_towards(LOOPBACK), LOCAL_WORLD_SIZE=str(PER_HOST[size])
    )
    torch.set_num_threads(1)
    if pretend.IS_ON:
        pretend.install()
    store, timeout = dist.FileStore(f"{folder}/store", size), datetime.timedelta(seconds=240)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    while True:
        function, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            with warnings.catch_warnings():
                pipe.send((None, function(*arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
