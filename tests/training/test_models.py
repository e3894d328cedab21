import json

import pytest

from tests.commands import jagrec, refusal


@pytest.mark.parametrize("model", ["dlrm_projection", "deepfm"])
def test_a_model_learns_and_tensorboard_has_its_history(model, clicks, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    flags = ["--model", model, "--epochs", 3, "--tensorboard"]
    assert jagrec("train", clicks, *flags, "--out", tmp_path).status == 0
    history = json.loads((tmp_path / "metrics.json").read_text())["history"]
    assert json.loads(jagrec("evaluate", tmp_path, clicks, "--json").out)["auc"] > 0.7
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert {"train/loss", "train/samples_per_second"} < set(logged.Tags()["scalars"])
    assert [(point.step, point.value) for point in logged.Scalars("valid/auc")] == [
        (entry["step"], pytest.approx(entry["auc"])) for entry in history
    ]


def test_a_setting_of_another_model_is_refused(clicks, tmp_path):
    (tmp_path / "a.yaml").write_text("model: deepfm\nprojection_vectors: 2")
    flags = ["--config", tmp_path / "a.yaml", "--out", tmp_path / "run"]
    assert "projection_vectors" in refusal("train", clicks, *flags)
