"""What all benchmarks share. No test asserts a speed."""

import itertools

import pytest
import torch

from jagrec.bench import harness, timing, workloads
from jagrec.bench.report import Report
from tests.commands import refusal


def cells(report):
    return {column.header: list(column.cells) for column in report.table().columns}


def test_contenders_take_turns_in_changing_order():
    numbers = itertools.count()
    assert harness.alternate("ab", 3, lambda _: next(numbers)) == {"a": [0, 3, 4], "b": [1, 2, 5]}


def test_contenders_on_a_stream_get_the_same_batches_once():
    seen = {"a": [], "b": []}
    steps = {name: batches.append for name, batches in seen.items()}
    times = timing.time_on_stream(steps, itertools.count(), warm_up=1, batches=2, rounds=3)
    assert seen["a"] == seen["b"] == list(range(7))
    assert list(map(len, times.values())) == [3, 3]


def test_a_ratio_pairs_the_rounds():
    assert harness.ratio([2, 30, 8], [1, 10, 8]) == {"median": 2, "min": 1, "max": 3}


def test_a_report_has_a_row_for_each_case_or_contender(tmp_path):
    times = harness.spreads({"ours": [1, 2, 4], "TorchRec": [5]})
    cases = [
        {"name": "$a$", "step_ms": times, "fused_bytes_per_second": 3e9, "table_bytes": 1},
        {"name": "b", "step_ms": {}, "figures": {"share": times["ours"]}},
    ]
    wide = Report("Speed", harness.new_result("suite", 3, cases, threads=2))
    assert cells(wide) == {
        "Case": ["$a$", "b"],
        "ours, ms": ["2.00", ""],
        "TorchRec, ms": ["5.00", ""],
        "fused, GB/s": ["3", ""],
        "share": ["", "2.00 (1.00-4.00)"],
    }
    wide.plot(tmp_path / "plot.svg")
    drawn = (tmp_path / "plot.svg").read_text()
    assert all(text in drawn for text in ("$a$", "TorchRec", "threads: 2"))
    cases = [{"name": "a", "contenders": {name: {"step_ms": t} for name, t in times.items()}}]
    assert cells(Report("Speed", harness.new_result("suite", 3, cases))) == {
        "Case": ["a", "a"],
        "Contender": ["ours", "TorchRec"],
        "ms a step": ["2.00 (1.00-4.00)", "5.00 (5.00-5.00)"],
    }


def test_batches_fit_their_tables():
    for workload in workloads.shapes_suite()[5:9]:
        ids, lengths = workload.batches()[0]
        rows = torch.tensor(workload.rows).repeat_interleave(workload.batch_size)
        assert ((ids >= 0) & (ids < rows.repeat_interleave(lengths))).all(), workload.name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("embeddings --only zzz", "has 'zzz' in its name"),
        ("embeddings --suite dlrm --full", "--full belongs"),
        ("embeddings --plot plot.xyz", "no known format"),
        ("train --profile trace.json", "Choose one --preset"),
        ("train --precision int8", "must be 'fp32'"),
        ("train --label y", "no DATA was given"),
        ("zch --suite speed --ttl 0", "has its own cases"),
        ("data --suite growth log.txt", "has its own size"),
        ("inference model", "needs a file of its rows"),
    ],
)
def test_mistakes_are_named_before_anything_runs(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal("bench", *arguments.split())
