"""That the benchmark runs and reports. No test asserts a speed."""

import json

import pytest
import torch

from jagrec.bench import offload, timing, workloads
from tests.commands import jagrec, python, refusal


@pytest.mark.slow
def test_a_case_is_reported_as_json_and_plotted(tmp_path):
    arguments = ["bench", "embeddings", "--only", "10 tables of 4 x 4,", "--rounds", 2, "--json"]
    # In a process of its own, since the benchmark changes the allocator's settings.
    run = python("from jagrec.cli import main; main()", *arguments, "--plot", tmp_path / "p.png")
    result = json.loads(run.out)
    (case,) = result["cases"]
    assert case["ids_per_step"] == 10 * 64 * 64
    for spread in case["step_ms"]["fused"], case["step_ms"]["plain"], case["fused_over_plain"]:
        assert 0 < spread["min"] <= spread["median"] <= spread["max"]
    assert ("fused_over_torchrec" in case) == (result["versions"]["torchrec"] is not None)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")

    from jagrec.bench.results import tabulate

    assert next(iter(tabulate(result).columns[0].shards)) == "10 tables of 4 x 4, sgd"


def test_contenders_take_turns_in_changing_order(monkeypatch):
    monkeypatch.setattr(timing, "_LEAST_ROUND_SECONDS", 1e-12)
    calls = []
    steps = {name: lambda _, name=name: calls.append(name) for name in "ab"}
    assert len(timing.alternate(steps, batches=1, rounds=3)["a"]) == 3
    assert "".join(calls[-6:]) == "abbaab"


@pytest.mark.parametrize("workload", workloads.shapes_suite()[:9], ids=lambda w: w.name)
def test_batches_fit_their_tables(workload):
    ids, lengths = workload.batches()[0]
    rows = torch.tensor(workload.rows).repeat_interleave(workload.batch_size)
    assert ((ids >= 0) & (ids < rows.repeat_interleave(lengths))).all()


def test_bad_options_are_refused_before_anything_runs():
    assert "has 'zzz' in its name" in refusal("bench", "embeddings", "--only", "zzz")
    assert "--full belongs" in refusal("bench", "embeddings", "--suite", "dlrm", "--full")
    assert "no known format" in refusal("bench", "embeddings", "--plot", "plot.xyz")


@pytest.mark.slow
def test_the_offload_suite_reports_each_location(tmp_path, monkeypatch):
    monkeypatch.setattr(workloads, "DLRM_ROWS", [2 * 10**7, 30])
    monkeypatch.setattr(offload.allocator, "keep_freed_memory", lambda: None)
    small = {"_CACHE_BYTES": 1e7, "_ZIPF_DIVISOR": 1000, "_ZIPF_WARM_UP": 1, "_STEPS_A_ROUND": 1}
    for name, value in small.items():
        monkeypatch.setattr(offload, name, value)
    flags = ["--suite", "offload", "--rounds", 1, "--plot", tmp_path / "p.svg", "--json"]
    cases = json.loads(jagrec("bench", "embeddings", *flags).out)["cases"]
    assert [round(case["figures"]["tables, GB"]) for case in cases] == [5, 10, 10] + [0] * 6
    assert cases[-1]["figures"]["over memory"]["median"] > 0
    assert "MANAGED" in (tmp_path / "p.svg").read_text()
