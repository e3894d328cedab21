"""The paths that macOS and Windows take. On Linux, `bare/sitecustomize.py` forces them."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

import jagrec
from jagrec.cli import main
from jagrec.launch.local import run_on_ranks
from jagrec.training import trainer
from tests import commands

SETTINGS = {"label": "y", "epochs": 2, "batch_size": 64, "patience": 0}
USERS = ["Zoë", "李", "Ωmega", "ann", "bob"]


def train_until_interrupted(comm):
    """On a rank. After step 5 it asks for Ctrl-C, and waits for the launcher to pass that on."""

    def step(self, train_step=trainer.Trainer.train_step):
        train_step(self)
        if self.progress.step == 5:
            arrived, handler = [], signal.getsignal(signal.SIGINT)
            signal.signal(signal.SIGINT, lambda *given: arrived.append(handler(*given)))
            comm.sync("waiting for Ctrl-C")
            Path("waiting").touch()
            while not arrived:
                time.sleep(0.01)

    with mock.patch.object(trainer.Trainer, "train_step", step):
        jagrec.train("log.csv", out="run", **SETTINGS)


def press_ctrl_c():
    while not Path("waiting").exists():
        time.sleep(0.01)
    signal.raise_signal(signal.SIGINT)


def a_days_work(folder):
    """In a process of its own. It prints only the predictions."""
    os.chdir(folder)
    trainer.render_report = lambda *_, **__: ""  # A mock would keep the mapped data alive.
    found = {"tuning": jagrec.tune_process()}
    threading.Thread(target=press_ctrl_c, daemon=True).start()
    with pytest.raises(KeyboardInterrupt, match="saved after step 5"):
        run_on_ranks(train_until_interrupted, 2)
    resumed = jagrec.train(out="run", resume=True, nproc=1)
    frame = csv.read_csv("log.csv")
    found["resumed"] = resumed.predictor.predict(frame).tolist()
    # The first model is still in use while this one takes its place.
    place = {"sharding_type": "table_wise", "location": "managed_caching", "ranks": [0]}
    Path("plan.json").write_text(json.dumps({"plan": {"": {"item": place, "user": place}}}))
    run = jagrec.train(frame, out="run", overwrite=True, sharding="plan.json", **SETTINGS)
    found["metrics"] = run.metrics
    export = ["export", "run", "--format", "parquet", "--out", "out", "--overwrite"]
    predict = ["predict", "run", "log.csv", "--out", "scores.csv"]
    for command in export, export, predict, predict, ["data", "cache", "--clear"]:
        result = commands.jagrec(*command)
        assert result.status == 0, result.err
    Path("found.json").write_text(json.dumps(found))
    sys.argv[1:] = ["predict", "run", "log.csv", "--keep", "user"]
    main()


@pytest.mark.extended
def test_two_ranks_ctrl_c_resuming_offloading_predicting_and_exporting(tmp_path):
    folder, temporary, cache = (tmp_path / name for name in ("données 数据", "temp", "cache"))
    folder.mkdir()
    temporary.mkdir()
    rng = np.random.default_rng(0)
    users, items = rng.integers(5, size=600), rng.integers(40, size=600)
    columns = {"user": np.array(USERS)[users], "item": [f"i{item}" for item in items]}
    frame = pa.table({**columns, "y": 1 * (rng.random(600) < (users + items % 2) / 6)})
    csv.write_csv(frame, folder / "log.csv")
    search = [str(Path(__file__).with_name("bare")), *filter(None, [os.getenv("PYTHONPATH")])]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(search),
        "PYTHONIOENCODING": "cp1252",
        "PYTHONUTF8": "0",
        "PYTHONWARNDEFAULTENCODING": "1",
        "TMPDIR": str(temporary),
        "JAGREC_CACHE_DIR": str(cache),
    }
    code = f"import sys; from {__name__} import a_days_work; a_days_work(sys.argv[1])"
    program = [sys.executable, "-c", f"import sys; sys.path[0] = {str(commands.ROOT)!r}; {code}"]
    done = subprocess.run([*program, folder], env=environment, capture_output=True, timeout=600)
    errors = done.stderr.decode(errors="replace")
    assert done.returncode == 0, errors

    expected = jagrec.train(frame, **SETTINGS).predictor.predict(frame)
    found = json.loads((folder / "found.json").read_text())
    np.testing.assert_allclose(found["resumed"], expected, atol=1e-4)
    printed = csv.read_csv(pa.BufferReader(done.stdout))
    assert b"\r" not in done.stdout
    assert printed["user"] == frame["user"]
    np.testing.assert_allclose(printed.columns[-1], expected, atol=1e-4)
    ids = parquet.read_table(folder / "out/vectors-user.parquet")["id"]
    assert sorted(ids.to_pylist()) == sorted(USERS)
    assert not [*temporary.glob("jagrec-*"), *cache.glob("prepared/*")]
    # The portable paths were taken.
    assert found["metrics"]["caches"]["misses"]
    assert found["tuning"]["left_to"]["cores"] == "the system"
    assert "cannot share memory here" in errors
    assert (folder / ".scores.csv.jagrec").exists()
