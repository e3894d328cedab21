"""Presets, schedules and runs to a target."""

import json

import pytest
import torch
import yaml
from safetensors.torch import load_file

from jagrec.training.resolve_config import resolve_config
from jagrec.training.run_folder import RunFolder
from jagrec.training.trainer import Trainer
from tests.commands import jagrec, refusal

MLPERF_LAYERS = [512, 256, 128], [1024, 1024, 512, 256, 1]


def settings_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.mark.parametrize(
    ("preset", "bottom", "top", "crosses"),
    [
        ("kaggle", [512, 256, 64, 16], [512, 256, 1], 0),
        pytest.param("mlperf-v1", *MLPERF_LAYERS, 0, marks=pytest.mark.extended),
        pytest.param("mlperf-dcnv2", *MLPERF_LAYERS, 3, marks=pytest.mark.extended),
    ],
)
def test_a_preset_trains_the_published_shape(tmp_path, preset, bottom, top, crosses):
    (tmp_path / "few.yaml").write_text("generated_rows: 200\ntop_layers: [3]")
    flags = ["--config", tmp_path / "few.yaml", "--preset", preset, "--table-rows", 5]
    result = jagrec("train", *flags, "--batch-size", 100, "--out", tmp_path / "run")
    assert result.status == 0, result.err
    shapes = {k: t.shape for k, t in load_file(tmp_path / "run/model/tensors.safetensors").items()}

    def sizes(part, ending):
        return [shapes[k][0] for k in sorted(shapes) if part in k and ending in k]

    assert (sizes("dense_arch", "weight"), sizes("over_arch", "bias")) == (
        [size for size in bottom for _ in range(2)],
        top,
    )
    assert sizes("crossnet", "V_kernels") == [512] * crosses
    assert max(sizes("embedding_bags", "weight")) == 5
    found = settings_of(tmp_path / "run")
    assert (found["batch_size"], found["multi_hot"]) == (100, "mlperf" if crosses else None)
    assert not crosses or (found["table_optimizer"], found["table_lr"]) == ("adagrad", 0.005)
    assert (found["warmup_steps"], found["decay_start"], found["decay_steps"]) == (1, 1, 1)


def test_a_cross_network_is_repeated_by_its_config_and_scores_files(tmp_path, clicks):
    flags = ["--model", "dlrm_dcn", "--optimizer", "adagrad", "--lr", 0.02, "--epochs", 1]
    assert jagrec("train", clicks, *flags, "--out", tmp_path / "a").status == 0
    jagrec("train", "--config", tmp_path / "a/config.yaml", "--out", tmp_path / "b")
    first, second = (jagrec("predict", tmp_path / name, clicks).out for name in "ab")
    assert first == second
    assert len(set(first.split())) > 1000


def test_rates_rise_in_a_line_and_fall_in_a_parabola(tmp_path, clicks, monkeypatch):
    rates, step = [], Trainer.train_step

    def noting(trainer):
        step(trainer)
        optimizers = trainer._step.optimizer, trainer._step.model.fused_optimizer
        rates.append([optimizer.param_groups[0]["lr"] for optimizer in optimizers])

    monkeypatch.setattr(Trainer, "train_step", noting)
    flags = ["--epochs", 1, "--batch-size", 300, "--warmup-steps", 4, "--decay-start", 5]
    jagrec("train", clicks, *flags, "--out", tmp_path / "run")
    shares = torch.tensor([0.25, 0.5, 0.75, 1, 1, 1, 9 / 16, 4 / 16, 1 / 16])
    torch.testing.assert_close(torch.tensor(rates), shares[:, None] * torch.tensor([0.002, 0.04]))
    longer = jagrec("train", "--resume", "--epochs", 2, "--out", tmp_path / "run")
    assert "the rates are nearly 0 from step 9 of 18" in longer.err
    jagrec("train", "--resume", "--epochs", 3, "--decay-steps", 0, "--out", tmp_path / "run")
    assert rates[-1] == [0.002, 0.04]


def test_a_run_stops_at_its_target_or_exits_with_3(tmp_path, clicks):
    train = ["train", clicks, "--epochs", 1, "--batch-size", 100, "--eval-every", 2, "--json"]
    missed = jagrec(*train, "--target-auc", 0.99, "--out", tmp_path / "a")
    whole = json.loads(missed.out)
    assert (missed.status, whole["target"]["reached"], whole["target"]["samples"]) == (3, 0, 2700)
    assert "AUC 0.99 was not reached" in missed.err
    assert [record["step"] for record in whole["history"]] == [*range(2, 27, 2), 27]

    target = sorted(record["auc"] for record in whole["history"])[7]
    first = next(record for record in whole["history"] if record["auc"] >= target)
    reached = jagrec(*train, "--target-auc", target, "--out", tmp_path / "b")
    found = json.loads(reached.out)
    assert (reached.status, found["steps"], found["auc"]) == (0, first["step"], first["auc"])
    assert found["target"]["samples"] == 100 * first["step"]
    assert 0 < found["target"]["training_seconds"] < found["target"]["seconds"]
    further = jagrec("train", "--resume", "--target-auc", 0.99, "--out", tmp_path / "b", "--json")
    assert (further.status, json.loads(further.out)["auc"]) == (3, whole["auc"])
    lower = refusal("train", "--resume", "--target-auc", target, "--out", tmp_path / "b")
    assert f"after step {first['step']} and" in lower


def test_flags_take_back_what_an_earlier_run_worked_out_for_other_ones(tmp_path, finished_run):
    def settled(**flags):
        return resolve_config(RunFolder(tmp_path), finished_run / "config.yaml", flags, False)

    assert settled(preset="kaggle").resolved(12_800).warmup_steps == 4
    assert settled(table_optimizer="sgd").resolved(12_800).table_lr == 0.002
    assert settled(optimizer="adam").table_lr == settings_of(finished_run)["table_lr"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--preset", "mlperf"], "must be 'kaggle', "),
        (["--precision", "fp8"], "must be 'fp32', "),
        (["--target-auc", 80], "less than 1"),
        (["--target-auc", 0.8, "--task", "regression"], "has no AUC"),
        (["--decay-start", 10**6], "the run has only"),
        (["--decay-start", 1, "--decay-steps", 0], "turns the decay off"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, clicks, flags, message):
    assert message in refusal("train", clicks, *flags, "--out", tmp_path / "run")
