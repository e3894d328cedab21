import json

import pytest

from jagrec.bench import sharding, workloads
from tests import ranks
from tests.systems import needs_linux


def _run_small(suite):
    """The suite's own code, on three small tables, with one pass a round."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            workloads, "DLRM_ROWS", [rows // 10**4 + 3 for rows in workloads.DLRM_ROWS[:3]]
        )
        patch.setattr("jagrec.bench.timing._LEAST_ROUND_SECONDS", 1e-6)
        patch.setattr("jagrec.bench.contenders.load_torchrec", lambda: None)
        patch.setattr("jagrec.machine.allocator.keep_freed_memory", lambda: False)
        return sharding.run(suite, 8, 1, None if suite == "pipeline" else "one id")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suite", "cases"),
    [
        ("strategies", 6),
        ("planner", 9),
        ("pipeline", 1),
        pytest.param("memory", 2, marks=needs_linux("/proc")),
    ],
)
def test_each_sharding_suite_gives_json_a_table_and_a_plot(tmp_path, suite, cases):
    report = ranks.run(2, _run_small, suite)[0]
    result = json.loads(json.dumps(report.result))
    assert len(result["cases"]) == report.table().row_count == cases
    assert all(time["min"] > 0 for case in result["cases"] for time in case["step_ms"].values())
    report.plot(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
