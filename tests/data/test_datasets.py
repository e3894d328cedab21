import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import jagrec
from jagrec.data import order
from jagrec.data.batching import MLPERF_BAGS
from tests import ranks
from tests.tables import clicks_table, prepared, saved

TABLE = [{**row, "n": i} for i, row in enumerate(clicks_table(103))]
# A sample's weight tells which row it is.
SETTINGS = {"label": "clicked", "weight": "n", "split": "tail"}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("data") / "a.csv", TABLE)


def rows_of(batches):
    return [batch.weights.int().tolist() for batch in batches]


@pytest.mark.parametrize("rows", [1, 100, 1000, 1003])
def test_an_epoch_has_each_row_once_and_can_start_anywhere(monkeypatch, rows):
    monkeypatch.setattr(order, "WINDOW_ROWS", 200)
    monkeypatch.setattr(order, "RUN_ROWS", 8)

    def epoch(seed, number=0, skipped=0):
        return [batch.tolist() for batch in order.batches_of(rows, 7, seed, number, skipped)]

    batches = epoch(0)
    assert sorted(np.concatenate(batches)) == list(range(rows))
    assert {len(batch) for batch in batches[:-1]} <= {7}
    for skipped in 0, 1, 29, 142:
        assert epoch(0, 0, skipped) == batches[skipped:]
    if rows > 1:
        assert epoch(1) != batches != epoch(0, 1)
        assert abs(np.corrcoef(np.concatenate(batches), range(rows))[0, 1]) < 0.25


def test_batches_hold_the_files_rows(path):
    dataset = jagrec.FileDataset(path, 16, **SETTINGS)
    vocabularies = prepared(path, **SETTINGS).features.vocabularies
    assert dataset.num_embeddings == dict(
        zip(["city", "item", "user", "tags"], map(len, vocabularies), strict=True)
    )
    tags = [None, *vocabularies[3].values.to_arrow().to_pylist()]
    for batch, rows in zip(dataset, rows_of(dataset), strict=True):
        assert batch.dense_features.shape == (len(rows), dataset.num_dense)
        assert batch.labels.tolist() == [TABLE[row]["clicked"] for row in rows]
        bags = batch.sparse_features["tags"].to_dense()
        assert [[tags[i] for i in bag] for bag in bags] == [TABLE[row]["tags"] for row in rows]
    assert rows_of(jagrec.FileDataset(path, 16, part="valid", **SETTINGS)) == [list(range(93, 103))]
    assert rows_of(pickle.loads(pickle.dumps(dataset))) == rows_of(dataset)
    with pytest.raises(ValueError, match=r"no setting 'lable'\. Did you mean 'label'"):
        jagrec.FileDataset(path, 16, lable="clicked")


@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_and_workers_share_each_epoch_out(path, drop_last):
    settings = {**SETTINGS, "world_size": 4, "drop_last": drop_last}
    datasets = [jagrec.FileDataset(path, 5, rank=rank, **settings) for rank in range(4)]
    shares = list(map(rows_of, datasets))
    assert set(map(len, shares)) == set(map(len, datasets)) == {4 if drop_last else 5}
    seen = [row for share in shares for batch in share for row in batch]
    assert len(seen) == len(set(seen)) == (80 if drop_last else 93)

    loader = DataLoader(datasets[1], batch_size=None, num_workers=2, persistent_workers=True)
    assert rows_of(loader) == shares[1]
    datasets[1].set_epoch(1)
    assert shares[1] != rows_of(loader) == rows_of(datasets[1])


def _rows_of_this_rank(path):
    return [row for batch in rows_of(jagrec.FileDataset(path, 5, **SETTINGS)) for row in batch]


def test_in_a_job_each_rank_takes_its_share_by_itself(tmp_path):
    first, second = ranks.run(2, _rows_of_this_rank, saved(tmp_path / "new.csv", TABLE))
    assert sorted(first + second) == list(range(93))


def test_criteo_is_expanded_to_mlperfs_bags(clicks):
    single, multiple = (jagrec.FileDataset(clicks, 2700, multi_hot=m) for m in (None, "mlperf"))
    ids, bags = (next(iter(dataset)).sparse_features for dataset in (single, multiple))
    for (key, rows), size in zip(multiple.num_embeddings.items(), MLPERF_BAGS, strict=True):
        expanded = bags[key].values().view(2700, size)
        assert bags[key].lengths().unique().tolist() == [size]
        assert torch.equal(expanded[:, 0], ids[key].values())
        assert len(expanded.unique(dim=0)) == len(ids[key].values().unique())
        assert 0 <= expanded.min() <= expanded.max() < rows
    drawn = bags["cat_20"].values().view(2700, 100).unique(dim=0)[:, 1:]
    assert drawn.float().mean() == pytest.approx(multiple.num_embeddings["cat_20"] / 2, rel=0.05)
    with pytest.raises(ValueError, match="2 sizes, and the data has 26"):
        jagrec.FileDataset(clicks, 8, multi_hot=[1, 2])


def test_another_file_gets_the_ids_and_scaling_of_the_training_file(path, tmp_path):
    train = jagrec.FileDataset(path, 200, shuffle=False, **SETTINGS)
    unseen = {**TABLE[0], "user": 99, "tags": ["zz"]}
    other = [saved(tmp_path / "b.csv", TABLE[92:40:-1]), saved(tmp_path / "c.csv", TABLE[40::-1])]
    features = pickle.loads(pickle.dumps(train.features))
    test = jagrec.FileDataset(other, 200, features=features, **SETTINGS)
    assert (test.num_embeddings, test.num_dense) == (train.num_embeddings, train.num_dense)
    (expected,), (found,) = train, pickle.loads(pickle.dumps(test))
    for name in "dense_features", "labels", "weights":
        assert torch.equal(getattr(found, name), getattr(expected, name).flip(0))
    for key in train.num_embeddings:
        ours, theirs = (batch.sparse_features[key].to_dense() for batch in (found, expected))
        assert [bag.tolist() for bag in ours] == [bag.tolist() for bag in theirs[::-1]]

    del unseen["clicked"], unseen["n"]
    (batch,) = jagrec.FileDataset(saved(tmp_path / "d.csv", [unseen]), 8, features=features)
    assert [batch.sparse_features[key].values().tolist() for key in ("user", "tags")] == [[0], [0]]
    assert batch.labels.isnan().all()
    with pytest.raises(ValueError, match="fitted with min_count=1"):
        jagrec.FileDataset(path, 8, features=features, min_count=5)
