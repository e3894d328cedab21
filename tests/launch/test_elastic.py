"""Workers under torch.distributed.elastic, with shell commands for workers."""

import json
import os
import signal
import sys

import pytest

from jagrec.launch import elastic
from jagrec.launch.workers import Worker
from tests.commands import python
from tests.systems import needs_unix

pytestmark = needs_unix("shell and signals")


def shell(script, **variables):
    return Worker("a worker", ["sh", "-c", script], variables)


def test_after_a_failure_the_others_have_their_say_and_a_frozen_one_is_killed(monkeypatch, capsys):
    monkeypatch.setattr(elastic, "_GRACE_SECONDS", 1.5)
    late = shell("sleep 0.3; echo $WHY >&2; exit 2", WHY="a cause")
    assert elastic.run_workers([shell("exit 3"), late, shell("kill -STOP $$")]) == [3, 2, None]
    assert capsys.readouterr() == ("", "a cause\n")


def test_a_signal_is_passed_on_and_the_callers_handlers_stay():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)  # As under nohup.
    try:
        script = "sleep 0.3; kill -HUP $PPID; kill -TERM $PPID; exit $(od -An -j1 -N1 -tu1)"
        assert elastic.run_workers([shell(script)]) == [signal.SIGTERM]
    finally:
        assert signal.signal(signal.SIGHUP, before) == signal.SIG_IGN
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.extended
@pytest.mark.skipif(sys.platform != "linux", reason="it needs CPU affinity")
def test_importing_torch_does_not_pin_the_workers_to_the_launchers_core():
    code = """
        import sys
        from jagrec.launch import launcher, workers
        report = "import os; print(sorted(os.sched_getaffinity(0)))"
        launcher.run_workers([workers.Worker("rank 0", [sys.executable, "-c", report], {})])
    """
    assert json.loads(python(code, OMP_PROC_BIND="true").out) == sorted(os.sched_getaffinity(0))
