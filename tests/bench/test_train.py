import json

import pytest

from jagrec.bench.train import driver
from tests.commands import jagrec
from tests.systems import needs_unix

pytestmark = needs_unix("sockets")


@pytest.mark.slow
def test_it_times_the_library_the_trainer_and_the_products_and_writes_a_trace(
    tmp_path, clicks, monkeypatch
):
    monkeypatch.setattr(driver, "_LEAST_ROUND_SECONDS", 0.01)
    files = ["--profile", tmp_path / "trace.json", "--plot", tmp_path / "plot.svg"]
    flags = ["--preset", "kaggle", "--batch-size", 64, "--rounds", 2, "--no-compare", "--json"]
    result = jagrec("bench", "train", clicks, *flags, *files)
    assert result.status == 0, result.err
    (case,) = json.loads(result.out)["cases"]
    assert {"jagrec", "jagrec train", "matrix products alone"} <= set(case["contenders"])
    assert all(found["samples_per_second"]["min"] > 0 for found in case["contenders"].values())
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "_InteractionBackward" for event in events) == 5
    assert "jagrec train" in (tmp_path / "plot.svg").read_text()
