"""The quick way for a few rows, against the general one."""

import random

import numpy as np
import pytest

from jagrec import Predictor
from tests.commands import jagrec
from tests.tables import saved

IDS = [
    "a",
    " a ",
    "12",
    12,
    12.0,
    "12.0",
    True,
    "true",
    None,
    "NA",
    "",
    "é",
    "e\u0301",
    "1e+3",
    2**70,
]
IDS += ["a long id, of over 8 bytes", "a long id, of over 8 bytez", -5]
NUMBERS = [0, -3.5, "7", " 1,234.5 ", None, "", float("nan"), 1e30]


def make_rows(dice, count):
    return [
        {
            "Price": dice.choice(NUMBERS),
            "user": dice.choice(IDS),
            "shop": dice.randrange(count),
            "y": i % 2,
        }
        for i in range(count)
    ]


@pytest.mark.parametrize(
    "flags",
    [
        ["--unknown-rows", 3],
        ["--id-map", "hash", "--table-rows", 7, "--task", "regression"],
        ["--id-map", "mpzch", "--table-rows", 16, "--model", "dlrm_dcn"],
        ["--model", "dlrm_projection"],
        ["--model", "deepfm"],
    ],
)
def test_any_spelling_scores_as_on_the_general_path_and_bad_cells_raise(tmp_path, flags):
    dice = random.Random(0)
    table = [
        {
            "price": i % 7 or "",
            "user": str(dice.choice(IDS[:3] + IDS[11:12] + IDS[15:16])),
            "shop": i % 20,
            "y": i % 2,
        }
        for i in range(200)
    ]
    kinds = ["--numeric", "price", "--categorical", "user,shop", "--epochs", 1, *flags]
    assert (
        jagrec("train", saved(tmp_path / "a.csv", table), *kinds, "--out", tmp_path / "run").status
        == 0
    )
    predictor = Predictor.load(tmp_path / "run")
    predictor.predict(make_rows(dice, 1))
    for count in [1] * 30 + [8, 48]:
        rows = make_rows(dice, count)
        found = predictor._few.predict(rows)
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, predictor.predict(tuple(rows)), atol=1e-6)
    for column, value in (
        ("Price", "cheap"),
        ("Price", "1,5"),
        ("user", [1]),
        ("user", "1.00001E+18"),
    ):
        with pytest.raises(ValueError, match=f"row 1: column '{column.lower()}'"):
            predictor.predict([rows[0], rows[1] | {column: value}])
