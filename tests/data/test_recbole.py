"""RecBole's typed headers declare the kinds of their columns."""

import numpy as np
import pytest

from jagrec import Predictor
from tests.commands import jagrec
from tests.tables import assert_same_examples, prepared, saved, to_csv, values_in

pytestmark = pytest.mark.filterwarnings("ignore:.*float_seq' is left out")

HISTORIES = [[f"i{(n + k) % 9}" for k in range(n % 4)] for n in range(100)]


def atomic_rows(between=" "):
    """By their names and cells alone, the first three columns would get other kinds."""
    return [
        {
            "age:token": n % 30,
            "code:float": n % 7,
            "seen:token_seq": between.join(HISTORIES[n]),
            "vector:float_seq": f"0.{n % 3} 0.5",
            "timestamp:float": 978_300_000 + 1000 * n,
            "label:float": f"{n % 2}.0",
        }
        for n in range(100)
    ]


def atomic_file(folder, between=" "):
    return saved(folder / "shop.inter", to_csv(atomic_rows(between), delimiter="\t"))


def test_the_header_gives_the_kinds_and_spaces_part_the_lists(tmp_path):
    data = prepared(atomic_file(tmp_path))
    kinds = [column.kind for column in data.features.schema.columns]
    assert kinds == ["categorical", "numeric", "label", "multi-valued", "time", "ignored"]
    assert values_in(data, "seen:token_seq") == HISTORIES[:90]
    for label in "label", "label:float":
        assert_same_examples(prepared(tmp_path, label=label), data)
    assert_same_examples(prepared(atomic_file(tmp_path, "|")), data)
    assert_same_examples(prepared(atomic_file(tmp_path, ","), list_separator=","), data)
    assert "age:token" in prepared(tmp_path, numeric="age").features.schema.names("numeric")


def test_rows_are_scored_with_or_without_the_types_in_their_names(tmp_path):
    run, path = tmp_path / "run", atomic_file(tmp_path)
    assert jagrec("train", path, "--out", run, "--epochs", 1).status == 0
    from_file = np.float32(jagrec("predict", run, path).out.split()[1:])
    plain = [
        {name.partition(":")[0]: value for name, value in row.items()} | {"seen": history}
        for row, history in zip(atomic_rows(), HISTORIES, strict=True)
    ]
    for rows in atomic_rows(), plain:
        np.testing.assert_allclose(Predictor.load(run).predict(rows), from_file, atol=1e-6)
