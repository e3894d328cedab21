"""`jagrec train` on several ranks, started by itself or by torchrun."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import hosts
from tests.commands import finish, jagrec, refusal, start_python
from tests.systems import SIGKILL, SIGSTOP, needs_linux

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
SETTINGS = ["--epochs", 2, "--batch-size", 101, "--checkpoint-every", 9, "--patience", 0]
MAIN = "from jagrec.cli import main; main()"

# As sitecustomize, it makes rank 1 send itself a signal after step 14, once.
SIGNAL_AT_STEP = """
import os
if os.environ.get("RANK") == "1" and not os.path.exists(done := __file__ + ".done"):
    from jagrec.training.trainer import Trainer

    def step_then_signal(trainer, train_step=Trainer.train_step):
        train_step(trainer)
        if trainer.progress.step == 14:
            open(done, "w").write(str(os.getpid()))
            os.kill(os.getpid(), {number})

    Trainer.train_step = step_then_signal
"""


def doomed(folder, number):
    (folder / "sitecustomize.py").write_text(SIGNAL_AT_STEP.format(number=int(number)))
    return {"PYTHONPATH": str(folder)}


def predictions(run, data):
    return np.float64(jagrec("predict", run, data).out.split()[1:])


def assert_alike(run, other, data):
    np.testing.assert_allclose(predictions(run, data), predictions(other, data), atol=1e-4)
    found, expected = (json.loads((r / "metrics.json").read_text()) for r in (run, other))
    for name in "train_rows", "valid_rows", "steps", "best_step", "auc", "log_loss":
        assert found[name] == pytest.approx(expected[name], abs=1e-3)
    losses = [[record["train_loss"] for record in m["history"]] for m in (found, expected)]
    np.testing.assert_allclose(*losses, atol=1e-3)  # Overfitting magnifies the rounding.


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().split()[2] != "Z"


@pytest.fixture(scope="module")
def alone(tmp_path_factory, clicks):
    run = tmp_path_factory.mktemp("alone")
    assert jagrec("train", clicks, *SETTINGS, "--out", run).status == 0
    return run


@pytest.mark.slow
def test_one_and_two_ranks_give_the_same_predictions_on_criteo(tmp_path, real_data):
    # Few steps: after a hundred, a ReLU has turned rounding into a visible difference.
    lines = (real_data / "criteo-kaggle/train.txt").read_text().splitlines(keepends=True)
    (data := tmp_path / "train.txt").write_text("".join(lines[:3000]))
    train = ["train", data, "--epochs", 1, "--batch-size", 128]
    two = start_python(MAIN, *train, "--out", tmp_path / "two", "--nproc", 2, "--json")
    result = finish(two)
    assert json.loads(result.out)["ranks"] == 2, result.err
    assert result.err.count("Training on") == 1
    assert jagrec(*train, "--out", tmp_path / "one").status == 0
    assert_alike(tmp_path / "two", tmp_path / "one", data)


@needs_linux("/proc")
@pytest.mark.parametrize(
    ("number", "status", "message"),
    [
        pytest.param(signal.SIGINT, 130, "Stopped and saved after step 14", marks=pytest.mark.slow),
        pytest.param(SIGKILL, 1, "error: rank 1 died, or left the job", marks=pytest.mark.extended),
        pytest.param(
            SIGSTOP,
            1,
            "error: rank 1 froze or is too slow: it gave no answer within the timeout of 15 s",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_stopped_dead_or_frozen_rank_ends_the_job_and_one_process_resumes_it(
    tmp_path, clicks, alone, number, status, message
):
    run, job = tmp_path / "run", ["--nproc", 2, "--sharding", "column_wise"]
    if number == SIGSTOP:
        job += ["--timeout", 15]
    process = start_python(
        MAIN, "train", clicks, *SETTINGS, *job, "--out", run, **doomed(tmp_path, number)
    )
    stopped = finish(process)
    assert (stopped.status, stopped.err.count(message)) == (status, 1), stopped.err
    assert "Traceback" not in stopped.err
    assert not is_running((tmp_path / "sitecustomize.py.done").read_text())
    resumed = jagrec("train", "--out", run, "--resume", "--nproc", 1)
    assert f"Resuming after step {14 if number == signal.SIGINT else 9}." in resumed.err
    assert_alike(run, alone, clicks)


@needs_linux("loopback interface")
@pytest.mark.slow
def test_torchruns_restart_resumes_from_the_last_checkpoint(tmp_path, clicks, alone):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += ["--standalone", "--local-addr", "127.0.0.1", "--max-restarts", 1]
    command = [*torchrun, "-m", "jagrec", "train", clicks, *SETTINGS, "--out", tmp_path / "run"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **doomed(tmp_path, SIGKILL)}
    result = finish(subprocess.Popen(list(map(str, command)), env=environment, **PIPES))
    assert result.status == 0, result.err
    assert "Resuming after step 9." in result.err
    assert_alike(tmp_path / "run", alone, clicks)


@pytest.mark.slow
@pytest.mark.skipif(not hosts.are_possible(), reason="network namespaces need root and iproute2")
def test_two_hosts_of_two_ranks_train_like_one_process(tmp_path, clicks, alone):
    places = {"sharding_type": "row_wise", "returns": "sums"}, "grid_shard", "table_row_wise"
    plan = {"plan": {"": {f"cat_{i}": places[i % 3] for i in range(26)}}}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    arguments = ["train", clicks, *SETTINGS, "--sharding", tmp_path / "plan.json"]
    with hosts.two_hosts() as names:
        agents = hosts.start_on(names, 2, *arguments, "--out", tmp_path / "run", **PIPES)
        results = [finish(agent) for agent in agents]
    assert [result.status for result in results] == [0, 0], results
    assert_alike(tmp_path / "run", alone, clicks)


@pytest.mark.slow
def test_a_plan_with_sharding_groups_trains_like_one_process(tmp_path, clicks, alone):
    plan = tmp_path / "plan.json"
    jagrec("plan", alone, "--world-size", 4, "--sharding-group-size", 2, "--out", plan)
    arguments = ["train", clicks, *SETTINGS, "--sharding", plan, "--nproc", 4]
    result = finish(start_python(MAIN, *arguments, "--out", tmp_path / "run"))
    assert result.status == 0, result.err
    assert_alike(tmp_path / "run", alone, clicks)


def test_a_plan_that_would_leave_tables_untrained_is_refused(tmp_path, clicks):
    plan = {"plan": {"": {f"cat_{i}": {"ranks": [0], "dense": True} for i in range(26)}}}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    arguments = ["train", clicks, "--sharding", tmp_path / "plan.json", "--out", tmp_path / "run"]
    assert "no table can be dense" in refusal(*arguments)


@needs_linux("/dev/stdin and shared memory")
def test_a_mistake_gets_one_message_however_many_ranks_there_are(tmp_path, clicks):
    result = finish(
        start_python(MAIN, "train", tmp_path / "no", "--out", tmp_path / "run", "--nproc", 2)
    )
    assert (result.status, len(result.err.splitlines())) == (2, 1), result.err
    train = ["train", clicks, "--out", tmp_path / "run"]
    assert "Did you mean 'row_wise'" in refusal(*train, "--sharding", "rowwise")
    assert "every rank has to read it" in refusal(*train, "/dev/stdin", "--nproc", 2)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_doctor_trains_on_two_ranks():
    result = finish(start_python(MAIN, "doctor", "--nproc", 2, "--json"))
    findings = json.loads(result.out)
    assert (result.status, findings["ranks"], findings["kernel_backend"]) == (0, 2, "numba")
    assert findings["largest_difference"] < 1e-5


@pytest.mark.slow
def test_no_group_of_a_finished_job_is_left_to_abort_the_exit():
    code = """
        import atexit, weakref
        from jagrec.launch.local import run_on_ranks

        def work(comm):
            group = weakref.ref(comm._groups.control)
            atexit.register(lambda kept=comm: print(group() is None))

        run_on_ranks(work, 2)
    """
    assert finish(start_python(code)).out.count("True") == 2
