import json

import pytest

from tests.commands import jagrec, refusal


@pytest.mark.slow
def test_the_server_is_loaded_beside_its_peers():
    result = jagrec("bench", "serve", "--seconds", 0.3, "--rounds", 1, "--json")
    cases = json.loads(result.out)["cases"]
    assert min(case["requests_per_second"]["median"] for case in cases[:6]) > 0
    assert cases[-1]["refused_share"] == 0


def test_a_model_needs_its_rows(tmp_path):
    assert "together with a file" in refusal("bench", "serve", tmp_path)
