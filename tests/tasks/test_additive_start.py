import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge

from jagrec import TrainConfig, Trainer
from jagrec.tasks.ranking import additive_start
from jagrec.tasks.ranking.dataset import Dataset
from jagrec.tasks.ranking.task import RankingTask
from tests.tables import dense_inputs, prepared, saved


@pytest.mark.parametrize("task", ["binary", "regression"])
@pytest.mark.parametrize("layers", [[], [16, 8]])
def test_the_untrained_network_is_the_linear_model_of_the_numbers(
    tmp_path, monkeypatch, task, layers
):
    random = np.random.default_rng(0)
    rows = [
        {"a": a, "b": b, "w": w, "y": int(a - 2 * b + noise > 0.5)}
        for (a, b, noise), w in zip(random.normal(size=(300, 3)), random.random(300), strict=True)
    ]
    data = prepared(saved(tmp_path / "a.csv", rows), task=task, weight="w")
    monkeypatch.setattr(additive_start, "_PENALTY", 1e-6)
    config = TrainConfig(bottom_layers=layers, top_layers=[*layers, 8])
    ranking = RankingTask(Dataset(data, ["a.csv"]))
    model = Trainer(ranking, config).model
    with torch.no_grad():
        found = ranking.predict(model, ranking.batch("train", np.arange(270)))

    train, inputs = data.parts["train"], dense_inputs(data)
    oracle = LogisticRegression(C=1e6, tol=1e-8) if task == "binary" else Ridge(1e-6)
    oracle.fit(inputs, train["labels"], train["weights"])
    expected = oracle.predict_proba(inputs)[:, 1] if task == "binary" else oracle.predict(inputs)
    np.testing.assert_allclose(found, expected, atol=0.01)
