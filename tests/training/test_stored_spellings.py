"""What jagrec 0.1 stored keeps its ids, whichever pyarrow it ran with.

The rows have accents, a typed "NA", 16-byte ids, and times and fractions as categories.
"""

import contextlib
import json
import shutil
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from jagrec import Predictor
from jagrec.data.columns import format_1
from tests.commands import ROOT, jagrec, refusal

FIXTURES = ROOT / "tests/fixtures/spellings-0.1"
ROWS = FIXTURES / "rows.parquet"
FORMS = ["NFC", "NFD"]


def stored_predictions(form, id_map):
    return np.loadtxt(FIXTURES / form / f"{id_map}.csv", skiprows=1)


@pytest.mark.parametrize("installed", FORMS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("id_map", ["vocabulary", "mpzch", "mch", "hash"])
def test_a_model_gives_its_old_predictions(monkeypatch, id_map, form, installed):
    monkeypatch.setattr(format_1, "installed_form", lambda: installed)
    predictor, expected = Predictor.load(FIXTURES / form / id_map), stored_predictions(form, id_map)
    is_hashed = id_map == "hash"  # Nothing in such a model tells its form.
    with pytest.warns(match="depended on pyarrow") if is_hashed else contextlib.nullcontext():
        found = predictor.predict(parquet.read_table(ROWS))
    assert np.allclose(found, expected, atol=1e-5) == (not is_hashed or form == installed)


def test_an_old_model_takes_new_spellings_and_survives_export(tmp_path):
    assert jagrec("export", FIXTURES / "NFD/vocabulary", "--out", tmp_path / "new").status == 0
    table = parquet.read_table(ROWS)
    cities = [unicodedata.normalize("NFC", city) for city in table["city"].to_pylist()]
    table = table.drop_columns(["city", "account"]).append_column("city", pa.array(cities))
    table = table.append_column("account", parquet.read_table(ROWS)["account"].cast(pa.int64()))
    for model in FIXTURES / "NFD/vocabulary", tmp_path / "new":
        found = Predictor.load(model).predict(table)
        np.testing.assert_allclose(found, stored_predictions("NFD", "vocabulary"), atol=1e-5)


def test_a_model_of_old_prepared_data_reads_rows_as_that_data_was_read(tmp_path):
    flags = "--epochs", 1, "--no-refit", "--json"
    result = jagrec("train", FIXTURES / "NFD/prepared", "--out", tmp_path / "run", *flags)
    parquet.write_table(parquet.read_table(ROWS).slice(144), tmp_path / "held-out.parquet")
    measured = jagrec("evaluate", tmp_path / "run", tmp_path / "held-out.parquet", "--json")
    losses = [json.loads(one.out)["log_loss"] for one in (result, measured)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)


def test_an_old_run_resumes_on_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(format_1, "installed_form", lambda: "NFC")
    run = shutil.copytree(FIXTURES / "NFC/vocabulary", tmp_path / "run")
    result = jagrec("train", ROWS, "--out", run, "--resume", "--epochs", 2, "--json")
    assert result.status == 0, result.err
    assert json.loads(result.out)["history"][-1]["step"] == 18


def test_an_old_run_on_named_partitions_gains_no_column(tmp_path, monkeypatch):
    monkeypatch.setattr(format_1, "installed_form", lambda: "NFC")
    run, table = (
        shutil.copytree(FIXTURES / "NFC/vocabulary", tmp_path / "run"),
        parquet.read_table(ROWS),
    )
    days = [tmp_path / "dt=2024-03-01", tmp_path / "dt=2024-03-02"]
    for day, rows in zip(days, [table[:80], table[80:]], strict=True):
        day.mkdir()
        parquet.write_table(rows, day / "rows.parquet")
    result = jagrec("train", *days, "--out", run, "--resume")
    assert result.status == 0, result.err


def test_an_old_run_whose_data_was_prepared_again_is_sent_to_the_files(tmp_path):
    run = shutil.copytree(FIXTURES / "NFC/vocabulary", tmp_path / "run")
    prepare = "data", "prepare", ROWS, "--config", run / "config.yaml", "--out", tmp_path / "new"
    assert jagrec(*prepare).status == 0
    assert f"as DATA instead: {ROWS}" in refusal(
        "train", tmp_path / "new", "--out", run, "--resume"
    )
