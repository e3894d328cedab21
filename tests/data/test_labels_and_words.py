"""Labels with two texts, a second label, and numbers among words."""

import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from jagrec.data.reading import streams
from jagrec.support.errors import InputError
from tests.commands import jagrec, refusal
from tests.tables import prepared, saved, values_in

INCOMES = [{"job": f"j{i % 4}", "income": ">50K" if i % 4 == 0 else "<=50K"} for i in range(80)]


def test_a_model_remembers_its_positive_value(tmp_path):
    path, run = saved(tmp_path / "a.csv", INCOMES), tmp_path / "run"
    train = "train", path, "--label", "income", "--out", run
    assert "'<=50K' and '>50K'. Name the one that counts as 1 with --positive" in refusal(*train)
    assert "are '<=50K', '>50K'." in refusal(*train, "--positive", "rich")
    assert jagrec(*train, "--positive", ">50K").status == 0
    scores = np.float64(jagrec("predict", run, path).out.split()[1:])
    auc = roc_auc_score([row["income"] == ">50K" for row in INCOMES], scores)
    assert json.loads(jagrec("evaluate", run, path, "--json").out)["auc"] == pytest.approx(auc) == 1
    dotted = saved(tmp_path / "b.csv", [*INCOMES[:2], {"job": "j0", "income": ">50K."}])
    message = refusal("evaluate", run, dotted)
    assert "line 4: column 'income' is '>50K.', but the label is '<=50K' or '>50K'" in message


@pytest.mark.parametrize(
    ("other", "one", "positive"),
    [("2", "1.0", 1), ("yes", "No", "no"), ("None", "Click", "Click"), ("-1", "1", "1")],
)
def test_any_two_values_make_a_label(tmp_path, monkeypatch, other, one, positive):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 100)  # The second value comes in a late block.
    labels = [other] * 60 + [one] * 40
    path = saved(tmp_path / "a.csv", [{"x": i % 3, "y": label} for i, label in enumerate(labels)])
    data = prepared(path, label="y", categorical="x", positive=positive, split="tail")
    assert data.parts["train"]["labels"].tolist() == [0] * 60 + [1] * 30


def test_both_values_are_listed_of_a_file_that_is_sorted_by_them(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 100)
    path = saved(tmp_path / "a.csv", sorted(INCOMES, key=lambda row: row["income"]))
    with pytest.raises(InputError, match="'<=50K' and '>50K'"):
        prepared(path, label="income", categorical="job")


@pytest.mark.parametrize(
    ("flags", "config", "named"),
    [
        (["--label", "income,job"], "seed: 0", "--label"),
        ([], "label: job\nlabel: income", "--label"),
        (["--weight", "job", "--weight", "income"], "seed: 0", "--weight"),
        (["--threshold", 1, "--threshold", 2], "seed: 0", "--threshold"),
        (["--positive", "a", "--threshold", 2], "seed: 0", "--positive"),
    ],
)
def test_a_second_weight_or_the_like_is_refused(tmp_path, flags, config, named):
    path, config = saved(tmp_path / "a.csv", INCOMES), saved(tmp_path / "c.yaml", config)
    assert named in refusal("data", "inspect", path, "--config", config, *flags)


@pytest.mark.parametrize("words", [2, 150])
def test_numbers_among_words_lose_neither(tmp_path, words):
    ages = [["50plus", "?"][i % 2] for i in range(words)] + [*range(70), None, *range(30)]
    path = saved(tmp_path / "a.csv", [{"age": age, "y": i % 2} for i, age in enumerate(ages)])
    data = prepared(path, split="tail")
    trained = ages[: data.rows("train")]
    assert values_in(data, "age") == [age if isinstance(age, str) else "" for age in trained]
    numbers = [np.log1p(age) if isinstance(age, int) else np.nan for age in trained]
    np.testing.assert_allclose(data.parts["train"]["numbers"][:, 0], numbers, rtol=1e-6)
    assert "words such as '50plus', '?'" in data.metadata["notices"][0]
    with pytest.raises(InputError, match="line 2: column 'age' is '50plus', which is no number"):
        prepared(path, numeric="age")


def test_a_number_with_the_other_decimal_mark_is_no_word(tmp_path):
    path = saved(tmp_path / "a.csv", "price;y\n" + "1.5;0\n2.5;1\n" * 200 + "free;0\n3,5;1\n")
    with pytest.raises(InputError, match="line 403: column 'price' is '3,5', which has another"):
        prepared(path)
