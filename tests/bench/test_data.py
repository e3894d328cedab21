import json

import pytest

from jagrec.bench import contenders, data
from tests.commands import jagrec


@pytest.mark.slow
def test_a_conversion_is_reported_as_json_and_plotted(tmp_path, clicks, monkeypatch):
    monkeypatch.setattr(contenders, "load_torchrec", lambda: None)
    result = jagrec("bench", "data", clicks, "--rounds", 1, "--json", "--plot", tmp_path / "a.png")
    case, arrow = json.loads(result.out)["cases"]
    assert arrow["name"] == "Arrow's parse alone"
    assert round(case["rows_per_second"]["median"] * case["seconds"]["median"]) == 3000
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.extended
def test_the_wait_for_data_is_reported_for_each_batch_size(monkeypatch):
    monkeypatch.setattr(data, "_STEPS_A_ROUND", 2)
    result = jagrec("bench", "data", "--suite", "wait", "--rows", 300, "--rounds", 1)
    assert "waiting, % of a step" in result.out
    assert result.out.count("300 generated rows, batches of") == 2
