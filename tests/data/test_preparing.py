import collections
import itertools
import json
import os
import shutil
import tracemalloc

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from jagrec.data import generated
from jagrec.data.config import DataConfig
from jagrec.data.preparing import cache, fitting, splits, staging
from jagrec.data.preparing.prepared import Prepared
from jagrec.data.reading import streams
from jagrec.support.errors import InputError, PerformanceWarning
from tests.commands import jagrec, refusal, snapshot
from tests.systems import needs_unix
from tests.tables import clicks_table, dense_inputs, prepared, saved, to_csv, values_in

TABLE = clicks_table()


@pytest.fixture
def _small_pieces(monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 1500)
    monkeypatch.setattr(splits, "RUN_ROWS", 64)
    monkeypatch.setattr(staging, "BLOCKS_BETWEEN_SAVES", 2)


def numbered(table):
    """With the row's number as a column, to tell where each row went."""
    return [{**row, "n": i} for i, row in enumerate(table)]


@pytest.mark.parametrize("split", ["tail", "random", "time"])
@pytest.mark.usefixtures("_small_pieces")
def test_rows_are_split_and_nothing_is_fitted_on_those_for_validation(tmp_path, split):
    table = [
        {**row, "when": row["when"].replace(day=1, hour=0, minute=0)} for row in numbered(TABLE)
    ]
    settings = {"split": split, "valid_fraction": 0.25, "categorical": "n", "min_count": 1}
    data = prepared(saved(tmp_path / "a.csv", table), **settings)
    trained = list(map(int, values_in(data, "n")))
    by_time = sorted(sorted(range(200), key=lambda i: table[i]["when"])[:150])
    assert (trained == list(range(150)), trained == by_time) == (split == "tail", split == "time")
    assert (len(trained), values_in(data, "n", "valid")) == (150, [None] * 50)
    assert values_in(data, "tags") == [table[i]["tags"] for i in trained]

    other = {"user": 39, "city": "Elsewhere", "price": 1e9, "tags": ["z", "f"], "clicked": 1}
    changed = [row if row["n"] in trained else row | other for row in table]
    again = prepared(saved(tmp_path / "b.csv", changed), **settings)
    for ours, theirs in [
        (data.features.to_stored()[1], again.features.to_stored()[1]),
        (data.parts["train"], again.parts["train"]),
    ]:
        np.testing.assert_equal(ours, theirs)
    reseeded = prepared(tmp_path / "a.csv", **settings, seed=1)
    assert (reseeded.fingerprint == data.fingerprint) == (split != "random")


def test_a_file_that_is_sorted_by_an_id_or_the_label_is_split_at_random(tmp_path):
    assert prepared(saved(tmp_path / "a.csv", TABLE), ignore="when").settings.split == "tail"
    for name in "user", "clicked":
        table = sorted(TABLE, key=lambda row: row[name])
        data = prepared(saved(tmp_path / "a.csv", table), ignore="when")
        assert data.settings.split == "random"
        assert f"grouped by '{name}'" in data.metadata["notices"][-1]


def test_files_for_validation_are_read_with_the_training_files_features(tmp_path):
    paths = saved(tmp_path / "a.csv", TABLE[:180]), saved(tmp_path / "b.csv", TABLE[180:])
    whole = prepared(saved(tmp_path / "c.csv", TABLE), split="tail")
    assert prepared(paths[0], valid=paths[1]).fingerprint == whole.fingerprint
    with pytest.raises(InputError, match=r"b\.csv cannot serve for both"):
        prepared(tmp_path, valid=paths[1])


def test_a_vocabulary_has_the_most_frequent_values_that_are_frequent_enough(tmp_path):
    path = saved(tmp_path / "a.csv", TABLE)
    users = [str(row["user"]) for row in TABLE[:180]]
    counts = collections.Counter(users)
    for settings, known in [
        ({"min_count": 7}, {user for user in counts if counts[user] >= 7}),
        ({"table_rows": 12, "unknown_rows": 2}, dict(counts.most_common(10))),
    ]:
        data = prepared(path, split="tail", **settings)
        assert values_in(data, "user") == [user if user in known else None for user in users]
        share = np.mean([user not in known for user in users])
        assert data.metadata["unknown_shares"]["train"][2] == pytest.approx(share)


def test_the_least_count_follows_how_many_values_are_seen_once(tmp_path, clicks, monkeypatch):
    assert prepared(clicks).settings.min_count == 1
    monkeypatch.setattr(fitting, "_FEW_ROWS", 100)
    assert prepared(saved(tmp_path / "a.csv", TABLE)).settings.min_count == 1
    assert prepared(clicks).settings.min_count == 3


def test_hashing_keeps_no_values_and_gives_each_one_row(tmp_path):
    data = prepared(saved(tmp_path / "a.csv", TABLE), id_map="hash", table_rows=1000, split="tail")
    assert [(len(v), len(v.values)) for v in data.features.vocabularies] == [(1000, 0)] * 4
    rows = np.concatenate([data.parts[part]["ids"][:, 1] for part in ("train", "valid")])
    pairs = set(zip((row["item"] for row in TABLE), rows.tolist(), strict=True))
    assert len(pairs) == 20 == len(set(rows))


def test_a_column_with_many_values_also_gives_their_popularity(tmp_path):
    items = np.random.default_rng(0).zipf(1.3, 2000) % 300
    data = prepared(
        saved(tmp_path / "a.csv", [{"item": n, "few_id": n % 7, "y": n % 2} for n in items])
    )
    logs = np.log(np.bincount(items[:1800])[items[:1800]])
    expected = (logs - logs.mean()) / logs.std()
    np.testing.assert_allclose(dense_inputs(data), expected[:, None], atol=1e-5)


@pytest.mark.usefixtures("_small_pieces")
def test_preparation_resumes_after_any_interruption_and_gives_the_same_bytes(tmp_path):
    lines = to_csv(TABLE, {"when": lambda when: when.strftime("%d/%m/%Y")}).splitlines(True)
    first = saved(tmp_path / "a.csv", "".join([*lines[:40], "bad\n", *lines[40:120]]))
    second = saved(tmp_path / "b.csv", "".join([lines[0], *lines[120:], "bad\n"]))
    settings = {"data": [first, second], "skip_bad_rows": True, "split": "random"}
    prepared(out=tmp_path / "unbroken", **settings)
    repeated = []
    for doomed in itertools.count():
        out, calls, stages = tmp_path / str(doomed), itertools.count(), []

        def stop(*_, calls=calls, doomed=doomed):
            if next(calls) == doomed:
                raise KeyboardInterrupt

        try:
            prepared(out=out, report=stop, **settings)
            break
        except KeyboardInterrupt:
            with pytest.raises(InputError, match="not fully prepared"):
                Prepared.open(out)
        for path in out.glob("unfinished/*.bin"):  # As a kill in the middle of a write leaves.
            path.write_bytes(path.read_bytes() + b"\xff")
        prepared(out=out, report=lambda stage, _, stages=stages: stages.append(stage), **settings)
        assert snapshot(out) == snapshot(tmp_path / "unbroken")
        repeated.append(stages.count("Reading"))
    assert repeated == sorted(repeated, reverse=True)
    assert repeated[-1] == 0
    assert len(set(repeated)) > 4


@pytest.mark.parametrize("change", ["source", "scratch"])
@pytest.mark.usefixtures("_small_pieces")
def test_it_starts_afresh_if_the_source_or_its_own_files_changed_meanwhile(tmp_path, change):
    def stop(stage, _):
        if stage == "Counting":
            raise KeyboardInterrupt

    path, out = saved(tmp_path / "a.csv", TABLE), tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        prepared(path, out, stop)
    if change == "source":
        saved(path, TABLE[::-1])
    else:
        saved(out / "unfinished/labels.bin", bytes(800))
    assert prepared(path, out).fingerprint == prepared(path).fingerprint


def test_validation_rows_with_no_weight_are_refused(tmp_path):
    table = [{**row, "w": int(i < 180)} for i, row in enumerate(TABLE)]
    with pytest.raises(InputError, match="'w' is 0 in all validation rows"):
        prepared(saved(tmp_path / "a.csv", table), weight="w", split="tail")


def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(splits, "RUN_ROWS", 1024)
    monkeypatch.setattr("jagrec.data.reading.readers.csv_splitter._MOST_CELLS", 1 << 14)
    header, body = to_csv(clicks_table(1000)).split("\n", 1)
    peaks = []
    for repeats in 2, 20, 100:  # The first loads the kernels.
        path = saved(tmp_path / "a.csv", f"{header}\n{body * repeats}")
        tracemalloc.start()
        prepared(path, split="time")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 4 * 80_000  # One more int32 a row would show.


def test_train_reuses_what_it_prepared_and_notices_a_changed_source(tmp_path):
    def train(*flags):
        result = jagrec("train", *flags, "--out", tmp_path / "run", "--overwrite", "--epochs", 1)
        assert result.status == 0, result.err
        return "Reusing" in result.err, snapshot(tmp_path / "run/model")

    path = saved(tmp_path / "a.csv", TABLE)
    reused, model = train(path)
    assert not reused
    assert train(path) == (True, model)
    assert train("--config", shutil.copy(tmp_path / "run/config.yaml", tmp_path)) == (True, model)
    assert train(path, "--seed", 1)[0]
    assert not train(path, "--ignore", "city")[0]

    before = path.stat()
    saved(path, [{**row, "clicked": 1 - row["clicked"]} for row in TABLE])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    reused, other = train(path)
    assert (reused, other == model) == (False, False)


def test_the_cache_mends_itself_stays_small_and_may_be_read_only(tmp_path, monkeypatch):
    def load(path, **settings):
        return cache.load_prepared(DataConfig(data=[str(path)], **settings), lambda *_: None)[0]

    monkeypatch.setenv("JAGREC_CACHE_DIR", str(tmp_path / "cache"))
    first, second = saved(tmp_path / "a.csv", TABLE), saved(tmp_path / "b.csv", TABLE)
    labels = load(first).parts["train"]["labels"].tolist()
    saved(next(tmp_path.rglob("train-labels.bin")), bytes(720))
    with pytest.warns(UserWarning, match="checksum is wrong. It is prepared anew"):
        assert load(first).parts["train"]["labels"].tolist() == labels
    for count in range(2, 7):
        load(first, min_count=count)
        with pytest.raises(InputError):
            load(first, label=f"typo {count}")
    assert len(list(tmp_path.rglob("data.json"))) == 3
    assert len(list(tmp_path.rglob(".jagrec-data"))) == 4
    first.unlink()
    load(second)
    assert len(list(tmp_path.rglob("data.json"))) == 1

    monkeypatch.setenv("JAGREC_CACHE_DIR", str(second))
    with pytest.warns(PerformanceWarning, match="prepared at every start"):
        assert load(second).parts["train"]["labels"].tolist() == labels


@needs_unix("overwriting of mapped files")
def test_a_prepared_folder_trains_like_its_source_and_keeps_its_settings(tmp_path):
    path, out = saved(tmp_path / "a.csv", TABLE), tmp_path / "prepared"
    flags, train = ["--label", "clicked", "--split", "time"], ["train", "--epochs", 1, "--out"]
    prepare = ["data", "prepare", path, "--out", out, "--json"]
    assert [json.loads(jagrec(*prepare, *flags).out)["status"] for _ in "12"] == [
        "prepared",
        "reused",
    ]
    assert "--overwrite" in refusal(*prepare)
    assert "is not prepared data" in refusal("data", "prepare", path, "--out", tmp_path)
    assert "prepared with split time" in refusal(*train, tmp_path / "no", out, "--split", "tail")
    jagrec(*train, tmp_path / "direct", path, *flags)
    saved(path, TABLE[:50])
    assert "has changed since" in jagrec(*train, tmp_path / "run", out, "--label", "Clicked").err
    assert snapshot(tmp_path / "run/model") == snapshot(tmp_path / "direct/model")
    assert jagrec("train", "--out", tmp_path / "run", "--resume", "--epochs", 2).status == 0
    assert "Only 'train' takes that" in refusal("predict", tmp_path / "run", out)

    saved(out / "valid-ids.bin", (out / "valid-ids.bin").read_bytes()[:-1])
    assert "valid-ids.bin is damaged" in refusal(*train, tmp_path / "no", out)
    saved(out / "data.json", (out / "data.json").read_text().replace('version": ', 'version": 9'))
    assert "Upgrade jagrec" in refusal(*train, tmp_path / "no", out)


def test_the_generated_log_is_skewed_and_its_signal_needs_interactions():
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    (labels, _, categories), truth = next(generated.generate(30_000, seed=0))
    counts = np.sort(np.unique(categories[:, 2], return_counts=True)[1])
    assert counts[-len(counts) // 100 :].sum() > 0.3 * len(labels)
    assert labels.mean() == pytest.approx(truth.mean(), abs=0.01)
    train, test = slice(25_000), slice(25_000, None)
    additive = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LogisticRegression(C=0.1))
    scores = additive.fit(categories[train], labels[train]).decision_function(categories[test])
    assert (
        0.6 < roc_auc_score(labels[test], scores) < roc_auc_score(labels[test], truth[test]) - 0.1
    )
