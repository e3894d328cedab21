import json

import pytest

from tests.commands import jagrec, refusal
from tests.tables import clicks_table, saved


@pytest.mark.slow
def test_each_contender_is_scored_on_the_same_unseen_rows(tmp_path):
    rows = [{"shop": f"s{n % 9}", "x": n / 7, "won": "ab"[n % 9 < 4]} for n in range(400)]
    case = f"data: {saved(tmp_path / 'a.csv', rows)}\nlabel: won\npositive: b\nsplit: random"
    result = jagrec("bench", "quality", saved(tmp_path / "a.yaml", case), "--json")
    (found,) = json.loads(result.out)["cases"]
    assert found["rows"] == 320
    assert {"jagrec", "logistic regression"} <= set(found["contenders"])
    assert all(one["auc"]["median"] > 0.99 for one in found["contenders"].values())


def test_a_label_that_has_no_auc_is_refused(tmp_path):
    data = saved(tmp_path / "a.csv", clicks_table())
    assert "two classes" in refusal("bench", "quality", data, "--task", "regression")
