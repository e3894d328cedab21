import json

import pytest

from tests.commands import jagrec, refusal
from tests.logs import shop, write


@pytest.mark.extended
def test_quality_has_the_model_the_baselines_and_the_peers(tmp_path):
    pytest.importorskip("implicit")
    log, flags = write(tmp_path / "log.csv", shop(800)), ["--user", "who", "--item", "what"]
    result = jagrec("bench", "retrieval", log, *flags, "--time", "when", "--epochs", 1, "--json")
    found = {c["name"].partition(":")[0]: c["ndcg@10"] for c in json.loads(result.out)["cases"]}
    assert len(found) == 7
    assert min(found["jagrec, sasrec"], found["ALS"], found["EASE"]) > found["popular"]


@pytest.mark.slow
@pytest.mark.parametrize(("suite", "size"), [("lists", 200), ("prepare", 2000)])
def test_costs_are_timed(suite, size):
    result = jagrec("bench", "retrieval", "--suite", suite, "--size", size, "--rounds", 1, "--json")
    assert min(case["seconds"]["median"] for case in json.loads(result.out)["cases"]) > 0


def test_quality_needs_a_log():
    assert "needs a log" in refusal("bench", "retrieval", "--suite", "quality")
