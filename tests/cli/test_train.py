import json
import re
import shutil

import numpy as np
import pytest
import yaml
from filelock import FileLock
from sklearn.metrics import roc_auc_score

from jagrec.training.resolve_config import resolve_config
from jagrec.training.run_folder import RunFolder
from tests.commands import jagrec, refusal, snapshot


def read_metrics(run):
    return json.loads((run / "metrics.json").read_text())


def test_defaults_beat_the_bar_on_real_clicks(tmp_path, real_data):
    lines = (real_data / "criteo-kaggle/train.txt").read_text().splitlines(keepends=True)
    cut = len(lines) * 8 // 10
    (tmp_path / "train").write_text("".join(lines[:cut]))
    (tmp_path / "test").write_text("".join(line[2:] for line in lines[cut:]))
    assert jagrec("train", tmp_path / "train", "--out", tmp_path / "run").status == 0
    scores = jagrec("predict", tmp_path / "run/model", tmp_path / "test").out.split()[1:]
    assert roc_auc_score([int(line[0]) for line in lines[cut:]], np.float64(scores)) >= 0.755
    assert read_metrics(tmp_path / "run")["kernel_backend"] == "numba"


@pytest.mark.extended
def test_the_built_in_log_is_learned_and_labelled_as_generated(tmp_path, clicks):
    result = jagrec("train", "--out", tmp_path, "--epochs", 1)
    metrics = read_metrics(tmp_path)
    # A model without interactions stays near 0.70.
    assert 0.76 < metrics["auc"] < metrics["best_reachable_auc"]
    assert metrics["data"] == "generated"
    for shown in result.out, (tmp_path / "report.html").read_text():
        assert (
            f"best reachable on this generated data: {metrics['best_reachable_auc']:.4f}" in shown
        )
    assert re.search(r"generated rows(?s:.*)samples/s, at most \d:\d\d:\d\d left", result.err)
    assert "generated" in jagrec("evaluate", tmp_path, clicks).out
    assert "generated" in jagrec("predict", tmp_path, clicks).err


def test_the_kept_model_is_the_best_by_validation_loss(tmp_path, clicks):
    lines = clicks.read_text().splitlines(keepends=True)
    (tmp_path / "train").write_text("".join(lines[:2500]))
    (tmp_path / "valid").write_text("".join(lines[2500:]))
    run, valid = tmp_path / "run", tmp_path / "valid"
    result = jagrec("train", tmp_path / "train", "--valid", valid, "--out", run, "--json")
    metrics = json.loads(result.out)
    assert metrics == read_metrics(run)
    assert (metrics["train_rows"], metrics["valid_rows"]) == (2500, 500)
    losses = [record["log_loss"] for record in metrics["history"]]
    assert metrics["log_loss"] == min(losses) < min(losses[-3:])
    assert result.err.count("to train the tables alone") == 1
    assert metrics["epochs"] < 10
    evaluated = json.loads(jagrec("evaluate", run / "model", valid, "--json").out)
    for name in "auc", "log_loss", "ne", "calibration":
        assert evaluated[name] == pytest.approx(metrics[name], abs=1e-5)


def test_the_resolved_config_repeats_the_run_and_flags_win(tmp_path, finished_run):
    config = finished_run / "config.yaml"
    unset = {name for name, value in yaml.safe_load(config.read_text()).items() if value is None}
    assert not unset & {"label", "split", "valid_fraction", "min_count", "batch_size", "table_lr"}
    jagrec("train", "--config", config, "--out", tmp_path / "same")
    jagrec("train", "--config", config, "--out", tmp_path / "other", "--seed", 1)
    assert snapshot(tmp_path / "same/model") == snapshot(finished_run / "model")
    assert snapshot(tmp_path / "other/model") != snapshot(finished_run / "model")


def test_the_report_stands_alone_and_keeps_file_names_as_text(tmp_path, clicks):
    data = shutil.copy(clicks, tmp_path / "<b>[red]x.txt")
    result = jagrec("train", data, "--out", tmp_path / "run", "--epochs", 1)
    report = (tmp_path / "run/report.html").read_text()
    assert "<b>[red]x.txt" in result.out
    assert "&lt;b&gt;[red]x.txt" in report
    assert report.count("<svg") == 4
    assert "cat_25" in report
    assert not re.search(r'<b>|<script|src=|href="[^#]', report)


@pytest.mark.parametrize("rows", [5, 40])
def test_a_tiny_file_trains_and_undefined_metrics_are_null(tmp_path, clicks, rows):
    lines = clicks.read_text().splitlines(keepends=True)[:rows]
    (tmp_path / "tiny").write_text("".join(str(int(i < 2)) + x[1:] for i, x in enumerate(lines)))
    result = jagrec("train", tmp_path / "tiny", "--out", tmp_path / "run", "--epochs", 1)
    assert "AUC and NE are undefined" in result.err
    assert read_metrics(tmp_path / "run")["auc"] is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--epochs", 0], "--epochs is '0', and must be greater than or equal to 1"),
        (["--lr", "nan"], "--lr is 'nan', and must be a finite"),
        (["--valid-fraction", 1], "less than 1"),
        (["--valid-fraction", 0.9999], "leaves 0 to train on"),
        (["--split", "head"], "'tail', 'random', 'time' or 'last'"),
        (["--model", "wide"], "must be 'cross_stats', 'dlrm'"),
        (["--device", "toaster"], "--device toaster cannot be used"),
        (["--valid", "nowhere"], "nowhere: there is no such file"),
        (["--valid", "x", "--split", "random"], "--split has nothing to split"),
        (["--config", "nowhere"], "nowhere cannot be read"),
        (["--resume", "--overwrite"], "Pass only one"),
    ],
)
def test_a_bad_flag_gets_one_message_and_leaves_no_folder(tmp_path, clicks, flags, message):
    assert message in refusal("train", clicks, "--out", tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epoch: 2", "no setting 'epoch'. Did you mean 'epochs'?"),
        ("epochs: two", "epochs is 'two'"),
        ("epochs: 1\ntop_layers: []", "at least 1 item."),
        ("epochs: 1\n lr: 2", "line 2: this is not YAML"),
        ("- epochs", "expected settings"),
    ],
)
def test_a_bad_config_file_gets_one_message(tmp_path, content, message):
    (tmp_path / "c.yaml").write_text(content)
    assert message in refusal("train", "--config", tmp_path / "c.yaml", "--out", tmp_path / "run")


def test_a_flag_takes_back_only_the_settings_that_it_leaves_without_a_use(tmp_path):
    (file := tmp_path / "c.yaml").write_text("min_count: 5\nthreshold: 4")
    for id_map, task, kept in (
        ("vocabulary", "binary", (5, 4)),
        ("hash", "regression", (None, None)),
    ):
        config = resolve_config(RunFolder(tmp_path), file, {"id_map": id_map, "task": task}, False)
        assert (config.min_count, config.threshold) == kept


def test_labels_of_one_class_are_refused(tmp_path, clicks):
    (tmp_path / "zeros").write_text(re.sub("(?m)^1", "0", clicks.read_text()))
    assert "have the label 0" in refusal("train", tmp_path / "zeros", "--out", tmp_path / "run")


def test_no_failed_command_damages_an_earlier_run(tmp_path, clicks, finished_run):
    run = shutil.copytree(finished_run, tmp_path / "run")
    before = snapshot(run)
    (tmp_path / "empty").touch()
    (tmp_path / "cut").write_text(clicks.read_text()[:-100])
    assert "already holds a run" in refusal("train", clicks, "--out", run)
    for name, cause in ("gone", "no such file"), ("empty", "empty"), ("cut", "line 3000: found"):
        message = refusal("train", tmp_path / name, "--out", run, "--overwrite")
        assert str(tmp_path / name) in message
        assert cause in message
    with FileLock(run / ".lock"):
        assert "another process" in refusal("train", clicks, "--out", run, "--overwrite")
    assert snapshot(run) == before

    for _ in range(2):
        assert "diverged" in refusal("train", clicks, "--out", run, "--overwrite", "--lr", 1e30)
        assert snapshot(run / "model") == snapshot(finished_run / "model")
    (run / "notes.txt").write_text("mine")
    assert jagrec("train", clicks, "--out", run, "--overwrite", "--epochs", 1).status == 0
    assert read_metrics(run)["epochs"] == 1
    assert (run / "notes.txt").exists()
    assert not (run / ".next").exists()


def test_a_folder_that_is_no_run_is_not_written_over(tmp_path, clicks):
    (tmp_path / "notes.txt").touch()
    assert "is not empty" in refusal("train", clicks, "--out", tmp_path)
    assert "is a file" in refusal("train", clicks, "--out", tmp_path / "notes.txt")
    (tmp_path / "config.yaml").write_text("mine: 1")
    assert "not part of a jagrec run" in refusal("train", clicks, "--out", tmp_path, "--overwrite")


def test_a_users_own_files_survive_whatever_they_are_named(tmp_path, clicks, finished_run):
    project, run = tmp_path / "project", tmp_path / "run"
    (project / "model").mkdir(parents=True)
    shutil.copy(finished_run / "config.yaml", project)
    assert "not part of a jagrec run" in refusal("train", clicks, "--out", project, "--overwrite")

    shutil.copytree(finished_run, run)
    shutil.copytree(finished_run, run / "replaced")
    (run / "model/notes.txt").write_text("mine")
    assert "Nothing is left to train" in jagrec("train", "--out", run, "--resume").err
    assert (run / "model/notes.txt").read_text() == "mine"
    assert snapshot(run / "replaced") == snapshot(finished_run)


def test_lr_moves_the_tables_rate_of_a_resolved_config(tmp_path, finished_run):
    jagrec("train", "--config", finished_run / "config.yaml", "--out", tmp_path, "--lr", 0.0002)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["table_lr"] == pytest.approx(
        0.004
    )
