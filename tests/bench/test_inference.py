import json

import pytest

from jagrec.bench import inference
from tests.commands import jagrec


@pytest.mark.parametrize(
    "suite",
    [
        pytest.param("lookup", marks=pytest.mark.slow),
        pytest.param("model", marks=pytest.mark.extended),
    ],
)
def test_it_gives_latencies_for_every_dtype(suite, finished_run, clicks, tmp_path, monkeypatch):
    small = {"_ROWS": 50, "_DIM": 16, "_BATCHES": 10, "_ROUND_SECONDS": 0.001, "_BATCH_SIZES": [2]}
    for name, value in small.items():
        monkeypatch.setattr(inference, name, value)
    given = [finished_run, clicks] * (suite == "model")
    flags = ["--suite", suite, "--rounds", 2, "--plot", tmp_path / "plot.svg", "--json"]
    result = jagrec("bench", "inference", *given, *flags)
    assert result.status == 0, result.err
    for case in json.loads(result.out)["cases"]:
        assert {"fp32", "fp16", "int8", "int4", "int2"} <= set(case["contenders"])
        assert all(0 < f["median_ms"] <= f["p99_ms"] for f in case["contenders"].values())
    assert "int4" in (tmp_path / "plot.svg").read_text()
