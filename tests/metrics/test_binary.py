import math

import numpy as np
import pytest
import torch
from sklearn.calibration import calibration_curve
from sklearn.metrics import log_loss, roc_auc_score

from jagrec import Metrics
from jagrec.metrics.score_counts import ScoreCounts


def streamed(predictions, labels):
    metrics = Metrics()
    for p, y in zip(predictions.split(97), labels.split(97), strict=True):
        metrics.update(p, y)
    return metrics


@pytest.mark.parametrize(
    "shape",
    [lambda p: p, lambda p: p.round(decimals=1), lambda p: 0.3 + p * 1e-5, lambda p: p**20],
    ids=["smooth", "ties and certainty", "narrow", "tiny"],
)
def test_streamed_metrics_equal_scikit_learns(shape):
    truth = torch.rand(5000)
    labels, predictions = torch.bernoulli(truth * 0.6), shape(truth)
    y, p = labels.double().numpy(), predictions.double().numpy()
    expected = {
        "auc": roc_auc_score(y, p),
        "log_loss": log_loss(y, p),
        "ne": log_loss(y, p) / log_loss(y, np.full_like(p, y.mean())),
        "calibration": p.mean() / y.mean(),
    }
    assert streamed(predictions, labels).compute() == pytest.approx(expected, rel=1e-9)


def test_the_calibration_curve_equals_scikit_learns():
    predictions = torch.rand(1000)
    labels = torch.bernoulli(predictions**2)
    observed, predicted = calibration_curve(labels, predictions, n_bins=10, strategy="quantile")
    curve = streamed(predictions, labels).calibration_curve()
    np.testing.assert_allclose(curve, np.stack([predicted, observed], 1), rtol=1e-5)


def test_beyond_its_memory_auc_stays_close_and_ignores_the_order():
    random = np.random.default_rng(0)
    scores = random.normal(size=100_000).astype(np.float32)
    labels = (scores + random.normal(size=len(scores)) > 1).astype(float)
    results = []
    for order in np.arange(len(scores)), np.argsort(scores):
        counts = ScoreCounts(most_scores=5000)
        for part in np.array_split(order, 50):
            counts.add(scores[part], labels[part])
        assert len(counts.table()[0]) <= 5000
        results.append(counts.auc())
    assert results[0] == results[1] == pytest.approx(roc_auc_score(labels, scores), abs=1e-4)


def test_what_is_undefined_is_nan():
    assert all(map(math.isnan, Metrics().compute().values()))
    one_class = streamed(torch.tensor([0.5, 0.5]), torch.zeros(2)).compute()
    assert one_class.pop("log_loss") == pytest.approx(math.log(2))
    assert all(map(math.isnan, one_class.values()))


@pytest.mark.parametrize(
    ("predictions", "labels", "message"),
    [
        ([-2.0], [1], "sigmoid"),
        ([math.nan], [1], "nan"),
        ([0.5], [2], "label 2"),
        ([], [1], "0 pre"),
    ],
)
def test_bad_input_raises(predictions, labels, message):
    with pytest.raises(ValueError, match=message):
        Metrics().update(torch.tensor(predictions), torch.tensor(labels))
