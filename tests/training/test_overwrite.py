"""`train --overwrite` keeps the old run usable until the new one is whole, and the user's files."""

import shutil
import signal

import pytest

from jagrec.training.trainer import Trainer
from tests.commands import jagrec, python, refusal, snapshot
from tests.crashes import fill, visible
from tests.systems import needs_unix
from tests.tables import clicks_table, saved

MINE = {
    "notes.txt": b"1",
    "model/card.md": b"2",
    "checkpoints/why.txt": b"3",
    "checkpoints/step-000000001/kept.txt": b"4",
    "tensorboard/events.out.tfevents.1.mine": b"5",
    "replaced/old.txt": b"6",
}

# With stand-ins for a run's files, since a real run for each step would take minutes.
AT_EVERY_STEP = """
    import itertools, os, sys
    from pathlib import Path
    from jagrec.training.run_folder import RunFolder
    from tests.crashes import fill, stopped_at, visible

    os.fsync = lambda _: None

    def parts(text, step):
        names = ["config.yaml", "metrics.json", "model/model.json", "model/tensors.safetensors"]
        return dict.fromkeys([*names, f"checkpoints/step-00000000{step}/checkpoint.json"], text)

    def train(path, resume):
        folder = RunFolder(path)
        with folder.claimed(resume, not resume, [], "new"):
            fill(folder.model.parent, parts(b"new", 2))
            folder.finish()

    mine = {"model/card.md": b"mine"}
    old, new, seen = parts(b"old", 1) | mine, parts(b"new", 2) | mine, []
    for step in itertools.count():
        run = Path(sys.argv[1], str(step))
        fill(run, old | {".jagrec-run": b""})
        was_stopped = stopped_at(step, lambda: train(run, resume=False))
        seen.append([old, new].index(visible(run)))
        train(run, resume=RunFolder(run).config.read_bytes() != b"old")
        assert visible(run) == new, step
        assert {path.name for path in run.rglob(".*")} <= {".jagrec-run", ".lock"}, step
        if not was_stopped:
            break
    assert seen == sorted(seen) and min(seen.count(0), seen.count(1)) > 10, seen
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The command, an old run, and what overwriting it with another seed has to give."""
    folder = tmp_path_factory.mktemp("overwrite")
    train = ["train", saved(folder / "a.csv", clicks_table()), "--epochs", 2, "--out"]
    for name, seed in ("old", 0), ("new", 1):
        assert jagrec(*train, folder / name, "--seed", seed).status == 0
    return train, folder / "old", folder / "new"


@needs_unix("fork")
def test_a_kill_at_any_step_leaves_the_old_run_or_the_new_one(tmp_path):
    python(AT_EVERY_STEP, tmp_path)


def test_an_interrupted_overwrite_leaves_the_old_run_and_resumes(tmp_path, runs, monkeypatch):
    def step_and_stop(trainer, train_step=Trainer.train_step):
        train_step(trainer)
        signal.raise_signal(signal.SIGINT)

    train, old, new = runs
    run = shutil.copytree(old, tmp_path / "run")
    fill(run, MINE)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_step", step_and_stop)
        for seed in 2, 1:
            assert jagrec(*train, run, "--overwrite", "--seed", seed).status == 130
            assert visible(run) == visible(old) | MINE
    assert "Resuming after step 1." in jagrec("train", "--out", run, "--resume").err
    found = visible(run)
    assert found.keys() == visible(new).keys() | MINE.keys()
    assert found.items() >= MINE.items()
    assert found["model/tensors.safetensors"] == visible(new)["model/tensors.safetensors"]


def test_pruning_and_logging_leave_the_users_files(tmp_path, runs):
    pytest.importorskip("tensorboard")
    run = shutil.copytree(runs[1], tmp_path / "run")
    fill(run, mine := MINE | {f"checkpoints/{p.name}/x": b"" for p in run.glob("checkpoints/*")})
    for epochs in 3, 4:
        flags = ["--epochs", epochs, "--patience", 0, "--checkpoint-every", 4, "--tensorboard"]
        assert jagrec("train", "--out", run, "--resume", *flags).status == 0
    assert visible(run).items() >= mine.items()
    assert len(list(run.glob("tensorboard/*"))) == 2
    assert len(list(run.glob("checkpoints/*/checkpoint.json"))) <= 4


@pytest.mark.parametrize("moved", [0, 2, 4, 5])
def test_a_run_that_was_left_set_aside_comes_back(tmp_path, runs, moved):
    """Version 0.1.0 moved the parts in this order, and then began the new run."""
    run = shutil.copytree(runs[1], tmp_path / "run")
    fill(run, {"replaced/.set-aside": b"", "model/card.md": b"mine"})
    for part in ["checkpoints", "metrics.json", "report.html", "model", "config.yaml"][:moved]:
        (run / part).rename(run / "replaced" / part)
    assert "already holds a run" in refusal(*runs[0], run)
    assert "Nothing is left to train" in jagrec("train", "--out", run, "--resume").err
    assert visible(run / "model") == visible(runs[1] / "model") | {"card.md": b"mine"}
    assert not (run / "replaced").exists()


def test_a_run_that_was_set_aside_goes_only_when_another_has_finished(tmp_path, runs):
    train, old, new = runs
    shutil.copytree(old, tmp_path / "replaced", ignore=shutil.ignore_patterns(".*"))
    shutil.copy(new / "config.yaml", tmp_path)
    fill(tmp_path, {".jagrec-run": b"", "replaced/.set-aside": b"", "replaced/model/card.md": b"1"})
    before = snapshot(tmp_path / "replaced")
    assert "diverged" in refusal(*train, tmp_path, "--overwrite", "--lr", 1e30)
    assert snapshot(tmp_path / "replaced") == before
    assert jagrec(*train, tmp_path, "--overwrite", "--seed", 1).status == 0
    assert visible(tmp_path / "model") == visible(new / "model") | {"card.md": b"1"}
    assert not (tmp_path / "replaced").exists()


@needs_unix("symbolic links")
def test_what_a_link_leads_to_is_not_overwritten(tmp_path, runs):
    run = shutil.copytree(runs[1], tmp_path / "run")
    (run / "model").rename(tmp_path / "served")
    (run / "model").symlink_to(tmp_path / "served")
    assert "is a link" in refusal(*runs[0], run, "--overwrite")
