import json

import pytest

from tests.commands import jagrec, refusal
from tests.logs import shop, write


@pytest.mark.slow
def test_updates_are_scored_beside_the_first_model_and_a_new_one(tmp_path):
    log, flags = write(tmp_path / "log.csv", shop(3000)), ["--user", "who", "--item", "what"]
    result = jagrec("bench", "updates", log, *flags, "--time", "when", "--json")
    found = {case["name"]: case["ndcg@10"] for case in json.loads(result.out)["cases"]}
    assert list(found) == ["never updated", "10 updates", "trained anew"]
    assert min(found.values()) > 0


@pytest.mark.slow
def test_a_deltas_size_does_not_follow_the_table():
    result = jagrec("bench", "updates", "--rows", 20_000, "--rounds", 1, "--json")
    sizes = [case["delta_bytes"]["median"] for case in json.loads(result.out)["cases"][:4]]
    assert max(sizes) < 1.2 * min(sizes)


def test_flags_need_a_log():
    assert "Name its files" in refusal("bench", "updates", "--user", "who")
