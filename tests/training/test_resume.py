"""Whatever stops a run, resuming it ends with the weights of an unbroken one."""

import json
import shutil
import signal

import pytest
import torch

from jagrec.training.trainer import Trainer
from tests.commands import finish, generate, jagrec, python, refusal, snapshot, start_python
from tests.systems import SIGKILL, needs_unix

SETTINGS = ["--epochs", 2, "--batch-size", 128, "--checkpoint-every", 9, "--patience", 0]

# Forks one run for each call that changes the disk, and kills it just before that call.
KILL_AT_EVERY_WRITE = """
    import itertools, os, signal, sys, torch
    torch.set_num_threads(1)
    from tests.commands import jagrec

    root, *arguments = sys.argv[1:]
    assert jagrec("train", *arguments, "--out", f"{root}/unbroken").status == 0
    for doomed in itertools.count():
        if (child := os.fork()) == 0:
            calls = itertools.count()

            def watch(event, args):
                creates = event == "open" and args[2] & os.O_CREAT
                changes = creates or event in ("os.rename", "os.remove", "os.rmdir", "os.chmod")
                if changes and next(calls) == doomed:
                    os.kill(os.getpid(), signal.SIGKILL)

            sys.addaudithook(watch)
            os._exit(jagrec("train", *arguments, "--out", f"{root}/killed-{doomed}").status)
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
            break
        resumed = jagrec("train", *arguments, "--out", f"{root}/killed-{doomed}", "--resume")
        assert resumed.status == 0, resumed
"""

SIGNAL_AT_STEP = """
    import os, sys
    from jagrec.cli import main
    from jagrec.training.trainer import Trainer

    number, train_step = int(sys.argv.pop(1)), Trainer.train_step

    def step_then_signal(trainer):
        train_step(trainer)
        if trainer.progress.step == 14:
            os.kill(os.getpid(), number)

    Trainer.train_step = step_then_signal
    main()
"""


def outcome(run):
    """The model's bytes, the last checkpoint's, and the learning curve."""
    last = max((run / "checkpoints").glob("step-*"))
    history = json.loads((run / "metrics.json").read_text())["history"]
    curve = [(record["step"], record["train_loss"], record["log_loss"]) for record in history]
    return snapshot(run / "model"), (last / "rank-0.1.safetensors").read_bytes(), curve


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, clicks):
    run = tmp_path_factory.mktemp("unbroken")
    assert jagrec("train", clicks, *SETTINGS, "--out", run).status == 0
    return run


@needs_unix("fork")
@pytest.mark.slow
def test_sigkill_at_every_write_to_disk(tmp_path, clicks):
    fewer = ["--ignore", ",".join(f"cat_{i}" for i in range(2, 26)), "--checkpoint-every", 30]
    python(KILL_AT_EVERY_WRITE, tmp_path, clicks, *SETTINGS, *fewer)
    expected, runs = outcome(tmp_path / "unbroken"), list(tmp_path.glob("killed-*"))
    assert len(runs) > 25
    for run in runs:
        assert outcome(run) == expected, run
        assert not list(run.rglob(".unfinished-*"))


@needs_unix("signals")
@pytest.mark.parametrize(
    ("number", "status", "saved"),
    [
        pytest.param(signal.SIGINT, 130, 14, marks=pytest.mark.slow),
        (signal.SIGTERM, 143, 14),
        (SIGKILL, -9, 9),
    ],
)
@pytest.mark.extended
def test_a_signal_saves_if_it_can_and_resuming_needs_no_settings(
    tmp_path, clicks, unbroken, number, status, saved
):
    arguments = ["train", clicks, *SETTINGS, "--out", tmp_path]
    stopped = finish(start_python(SIGNAL_AT_STEP, int(number), *arguments))
    assert stopped.status == status
    assert "Traceback" not in stopped.err
    assert ("--resume" in stopped.err) == (status > 0)
    assert f"Resuming after step {saved}." in jagrec("train", "--out", tmp_path, "--resume").err
    assert outcome(tmp_path) == outcome(unbroken)


def test_a_finished_run_can_be_given_more_epochs(tmp_path, clicks, unbroken):
    assert jagrec("train", clicks, *SETTINGS, "--epochs", 1, "--out", tmp_path).status == 0
    assert jagrec("train", "--out", tmp_path, "--resume", "--epochs", 2).status == 0
    assert outcome(tmp_path) == outcome(unbroken)


def test_resuming_refuses_other_settings_other_data_and_a_damaged_checkpoint(tmp_path, unbroken):
    run = shutil.copytree(unbroken, tmp_path / "run")
    resume, before = ["train", "--out", run, "--resume"], snapshot(run)
    assert "started with lr 0.002" in refusal(*resume, "--lr", 0.1)
    assert "already past" in refusal(*resume, "--epochs", 1)
    assert "data is not what" in refusal(*resume, generate(tmp_path / "other", 3000, seed=1))
    assert snapshot(run) == before

    last = max((run / "checkpoints").glob("step-*"))
    (last / "rank-0.1.safetensors").write_bytes(b"")
    assert f"{last / 'rank-0.1.safetensors'} is damaged" in refusal(*resume)
    shutil.rmtree(last)
    assert jagrec(*resume).status == 0
    assert outcome(run) == outcome(unbroken)


def test_the_tables_go_on_alone_after_a_stall_and_that_resumes_too(tmp_path, clicks, monkeypatch):
    def signal_after(trainer, train_step=Trainer.train_step):
        train_step(trainer)
        if (frozen_at := trainer.progress.tables_alone_after) is not None:
            dense.append(torch.cat([weight.flatten() for weight in trainer._step.averaged.live]))
            if trainer.progress.step == frozen_at + 2:
                signal.raise_signal(signal.SIGTERM)

    train, dense = ["train", clicks, "--batch-size", 128, "--patience", 1, "--out"], []
    assert "to train the tables alone" in jagrec(*train, tmp_path / "unbroken").err
    monkeypatch.setattr(Trainer, "train_step", signal_after)
    assert jagrec(*train, tmp_path / "run").status == 143
    assert jagrec(*train, tmp_path / "run", "--resume").status == 0
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    assert len(dense) > 2
    assert all(torch.equal(weights, dense[0]) for weights in dense)


@pytest.mark.extended
def test_a_memory_budget_changes_no_bit_and_may_come_and_go(tmp_path, clicks):
    ignored = ",".join(f"cat_{i}" for i in range(3, 26))
    train = ["train", clicks, *SETTINGS, "--id-map", "hash", "--ignore", ignored]
    budget = ["--memory-budget", "8MB", "--offload-dir", tmp_path / "rows"]
    jagrec(*train, "--out", tmp_path / "whole")
    assert (
        "offloads 3 of the tables"
        in jagrec(*train, *budget, "--epochs", 1, "--out", tmp_path / "a").err
    )
    assert json.loads((tmp_path / "a/metrics.json").read_text())["caches"]["prefetched"] > 0
    sizes = [
        sum(map(len, snapshot(max(tmp_path.glob(f"{run}/checkpoints/step-*"))).values()))
        for run in ("a", "whole")
    ]
    assert sizes[0] < sizes[1] / 8
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    for run, size in ("a", "5MB"), ("b", "1GB"):
        jagrec("train", "--out", tmp_path / run, "--resume", "--epochs", 2, "--memory-budget", size)
        assert snapshot(tmp_path / run / "model") == snapshot(tmp_path / "whole/model")
    assert "such as 80GB" in refusal(*train, "--memory-budget", 8, "--out", tmp_path / "c")
