import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from jagrec.data import criteo, generated
from jagrec.data.features import FeatureEncoder, Vocabulary
from jagrec.training.config import TrainConfig
from jagrec.training.dataset import load_dataset


def test_rare_and_unseen_values_share_a_row_that_no_known_value_has():
    vocabulary = Vocabulary.fit(np.array([7, 7, 3, -1, -1, 9, 9]), min_count=2)
    assert vocabulary.rows(np.array([-1, 7, 9, 3, 0, 10**15])).tolist() == [1, 2, 3, 0, 0, 0]


def test_four_values_and_two_rows_for_unknown_ones():
    known = np.array([10, 11, 12, 13])
    vocabulary = Vocabulary.fit(known, min_count=1, unknown_rows=2)
    assert len(vocabulary) == 6
    assert vocabulary.rows(known).tolist() == [2, 3, 4, 5]
    assert set(vocabulary.rows(np.r_[-20:10, 14:40])) == {0, 1}


def test_numbers_are_standardised_and_odd_columns_stay_finite(clicks):
    log = criteo.read_all([clicks])
    log.numbers[:, 0], log.numbers[:, 1], log.numbers[:, 2] = np.nan, 0.1, np.arange(len(log)) - 99
    dense = FeatureEncoder.fit(log, min_count=10**6).encode(log).dense
    assert dense[:, [0, 1, 13, 14]].unique(dim=0).tolist() == [[0, 0, 1, 0]]
    assert (dense[:, 2].mean(), dense[:, 2].std()) == pytest.approx((0, 1), abs=1e-3)
    assert (dense[:, 2].diff() > 0).all()


@pytest.mark.parametrize("split", ["tail", "random"])
def test_nothing_is_fitted_on_validation_rows(tmp_path, split):
    log, _ = next(generated.generate(200, seed=0))
    log.categories[:, 0], log.numbers[:, 0] = np.arange(200), np.arange(200)
    (tmp_path / "log").write_bytes(criteo.to_text(log))
    data = load_dataset(TrainConfig(data=[str(tmp_path / "log")], split=split, min_count=1))
    known = data.encoder.vocabularies["cat_0"].values
    assert (len(known), len(data.valid)) == (180, 20)
    assert (known.max() == 179) == (split == "tail")
    assert torch.equal(data.valid.rows[:, 0], torch.zeros(20, dtype=torch.int32))
    assert data.encoder.mean[0] == pytest.approx(np.log1p(known).mean())


def test_the_generated_log_is_skewed_and_its_signal_needs_interactions():
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    log, truth = next(generated.generate(30_000, seed=0))
    counts = np.sort(np.unique(log.categories[:, 2], return_counts=True)[1])
    assert counts[-len(counts) // 100 :].sum() > 0.3 * len(log)
    assert log.labels.mean() == pytest.approx(truth.mean(), abs=0.01)
    train, test = log[:25_000], log[25_000:]
    additive = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LogisticRegression(C=0.1))
    scores = additive.fit(train.categories, train.labels).decision_function(test.categories)
    assert (
        0.6 < roc_auc_score(test.labels, scores) < roc_auc_score(test.labels, truth[25_000:]) - 0.1
    )
