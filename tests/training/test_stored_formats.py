"""What an earlier release stored has to open. Add a fixture for each new format; change none."""

import json
import shutil

import numpy as np
import pytest

from tests.commands import ROOT, jagrec

FIXTURES = sorted((ROOT / "tests/fixtures").glob("format-*"))


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
@pytest.mark.parametrize("variant", ["", "-mpzch", "-mch", "-int4"])
def test_a_stored_model_gives_its_stored_predictions(fixture, variant):
    model = fixture / (f"model{variant}" if variant else "run/model")
    scores = jagrec("predict", model, fixture / "generated.csv.gz").out.split()[1:]
    expected = np.loadtxt(fixture / f"predictions{variant}.csv", skiprows=1)
    np.testing.assert_allclose(np.float64(scores), expected, atol=1e-5)


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_stored_checkpoint_resumes_to_its_stored_loss(tmp_path, fixture, form, monkeypatch):
    monkeypatch.setattr("jagrec.data.columns.format_1.installed_form", lambda: form)
    monkeypatch.setenv("JAGREC_CACHE_DIR", str(tmp_path / "cache"))
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    data = fixture / "generated.csv.gz"
    result = jagrec("train", data, "--out", run, "--resume", "--epochs", 2, "--json")
    losses = [record["log_loss"] for record in json.loads(result.out)["history"]]
    assert losses == pytest.approx(json.loads((fixture / "losses.json").read_text()), abs=1e-4)
    assert jagrec("train", "--out", run, "--resume", "--epochs", 3).status == 0


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_stored_prepared_data_trains_to_the_stored_loss(tmp_path, fixture):
    settings = ["--config", fixture / "run/config.yaml", "--epochs", 2, "--json"]
    result = jagrec("train", fixture / "prepared", "--out", tmp_path, *settings)
    losses = [record["log_loss"] for record in json.loads(result.out)["history"]]
    assert losses == pytest.approx(json.loads((fixture / "losses.json").read_text()), abs=1e-4)
