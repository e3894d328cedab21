"""Criteo and MovieLens."""

import gzip
import re

import numpy as np
import pytest

from jagrec.data.reading.layouts import CRITEO_COLUMNS
from jagrec.support.errors import InputError
from tests.commands import ROOT, jagrec, refusal
from tests.tables import (
    assert_same_examples,
    clicks_table,
    dense_inputs,
    prepared,
    saved,
    values_in,
)

KAGGLE_HEADER = ["Label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]


def assert_is_read_as_by_hand(path, text):
    data = prepared(path, min_count=1, split="tail")
    rows = [line.split("\t") for line in text.splitlines()][: data.rows("train")]
    assert data.parts["train"]["labels"].tolist() == [int(row[0]) for row in rows]
    for i in range(26):
        assert values_in(data, f"cat_{i}") == [row[14 + i] for row in rows]
    numbers = np.array([[float(cell or "nan") for cell in row[1:14]] for row in rows])
    logs = np.sign(numbers) * np.log1p(abs(numbers))
    expected = np.nan_to_num((logs - np.nanmean(logs, 0)) / np.nanstd(logs, 0))
    flags = np.isnan(numbers)[:, np.isnan(numbers).any(0)]
    dense = dense_inputs(data)[:, : 13 + flags.shape[1]]
    np.testing.assert_allclose(dense, np.hstack([expected, flags]), atol=1e-4)


def test_criteos_text_is_read_as_by_hand(clicks):
    assert_is_read_as_by_hand(clicks, clicks.read_text())


def test_the_public_samples_are_too(real_data):
    path = real_data / "criteo-terabyte/day_0_head1000.gz"
    assert_is_read_as_by_hand(path, gzip.decompress(path.read_bytes()).decode())


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: "\t".join(CRITEO_COLUMNS) + "\n" + text,
        lambda text: ("\t".join(KAGGLE_HEADER) + "\n" + text).replace("\t", ","),
        lambda text: text.replace("\n", "\t\n"),
        lambda text: text.replace("\t\t", "\tNA\t").replace("\t", " ; "),
    ],
)
def test_criteos_layout_is_known_in_other_spellings(tmp_path, clicks, finished_run, respell):
    other = saved(tmp_path / "other", respell(clicks.read_text()))
    assert_same_examples(prepared(other), prepared(clicks))
    assert jagrec("predict", finished_run, other).out == jagrec("predict", finished_run, clicks).out


def test_criteos_rows_without_labels_do_not_train(tmp_path, clicks):
    lines = clicks.read_text().splitlines(keepends=True)
    with pytest.raises(InputError, match="pass --label"):
        prepared(saved(tmp_path / "test.txt", "".join(line[2:] for line in lines)))


def test_torchrecs_npy_files(tmp_path, finished_run):
    random = np.random.default_rng(0)
    dense = np.log(random.integers(3, 99, (60, 13))).astype(np.float32)
    sparse, labels = random.integers(-3, 3, (60, 26)) * 10**8, random.integers(2, size=(60, 1))
    for day, rows, kind in (2, slice(25), np.int32), (10, slice(25, 60), np.int64):
        np.save(tmp_path / f"day_{day}_dense.npy", dense[rows])
        np.save(tmp_path / f"day_{day}_sparse.npy", sparse[rows].astype(kind))
        np.save(tmp_path / f"day_{day}_labels.npy", labels[rows].astype(np.int32))
    data = prepared(tmp_path)
    assert data.parts["train"]["labels"].tolist() == labels[:54, 0].tolist()
    assert values_in(data, "sparse_25") == list(map(str, sparse[:54, 25]))
    expected = (dense[:54] - dense[:54].mean(0)) / dense[:54].std(0)  # With no second log.
    np.testing.assert_allclose(dense_inputs(data), expected, atol=1e-5)
    assert_same_examples(prepared(tmp_path / "*.npy"), data)
    assert prepared(tmp_path / "day_10_dense.npy").rows("train") == 31
    assert "has no column 'int_0'" in refusal("predict", finished_run, tmp_path)

    np.save(tmp_path / "day_2_labels.npy", labels)
    with pytest.raises(InputError, match=r"differ in their rows: day_2_labels\.npy 60"):
        prepared(tmp_path)
    (tmp_path / "day_2_labels.npy").unlink()
    with pytest.raises(InputError, match=r"needs day_2_labels\.npy beside it"):
        prepared(tmp_path)


RATINGS = [(1 + i % 3, 1 + i % 4, 1 + i % 5, 10**9 + 999 * i) for i in range(40)]
GENRES = {1: "Action|Comedy", 2: "Western", 3: "Children's"}  # Movie 4 is not listed.
USERS = {1: ("F", 25, "writer", "01234"), 2: ("M", 50, "4", "T8H1N"), 3: ("M", 7, "none", "55")}


def lines(rows, separator):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows).encode("latin-1")


def write_movielens(folder, layout):
    movies = [(movie, '"Léon" (1994): a title', genres) for movie, genres in GENRES.items()]
    if layout == "100k":
        flags = {1: (1, 5), 2: (18,), 3: (4,)}
        items = [
            (m, t, "", "", "url", *(int(i in flags[m]) for i in range(19))) for m, t, _ in movies
        ]
        saved(folder / "u.item", lines(items, "|"))
        saved(folder / "u.user", lines([(u, a, g, o, z) for u, (g, a, o, z) in USERS.items()], "|"))
        saved(folder / "u.genre", "unknown|0\n")
        return saved(folder / "u.data", lines(RATINGS, "\t"))
    if layout == "csv":
        saved(folder / "movies.csv", lines([("movieId", "title", "genres"), *movies], ","))
        saved(folder / "tags.csv", "userId,movieId,tag,timestamp\n")
        header = ("userId", "movieId", "rating", "timestamp")
        return saved(folder / "ratings.csv", lines([header, *RATINGS], ","))
    saved(folder / "movies.dat", lines(movies, "::"))
    if layout == "1m":
        saved(
            folder / "users.dat", lines([(user, *fields) for user, fields in USERS.items()], "::")
        )
    return saved(folder / "ratings.dat", lines(RATINGS, "::"))


@pytest.mark.parametrize("layout", ["100k", "1m", "10m", "csv"])
def test_movielens_is_joined_in_every_layout(tmp_path, layout):
    ratings, rows = write_movielens(tmp_path, layout), RATINGS[:36]
    data = prepared(tmp_path, threshold=4)
    assert_same_examples(prepared(ratings, threshold=4), data)
    assert data.parts["train"]["labels"].tolist() == [row[2] >= 4 for row in rows]
    assert list(map("|".join, values_in(data, "genres"))) == [GENRES.get(r[1], "") for r in rows]
    assert data.features.schema.names("time") == ["timestamp"]
    if layout in ("100k", "1m"):
        assert data.features.schema.names("numeric") == ["age"]
        for name, field in ("gender", 0), ("occupation", 2), ("zip", 3):
            assert values_in(data, name) == [USERS[row[0]][field] for row in rows]


def test_a_model_joins_by_itself_when_it_is_given_only_ids(tmp_path):
    ratings, run = write_movielens(tmp_path / "ml", "1m"), tmp_path / "run"
    assert "--threshold" in refusal("train", tmp_path / "ml", "--task", "binary", "--out", run)
    assert (
        jagrec("train", tmp_path / "ml", "--threshold", 4, "--out", run, "--epochs", 1).status == 0
    )
    rows = [("movieId", "userId", "timestamp"), *((m, u, t) for u, m, _, t in RATINGS)]
    elsewhere = jagrec("predict", run, saved(tmp_path / "pairs.csv", lines(rows, ","))).out
    assert elsewhere == jagrec("predict", run, ratings).out
    assert len(elsewhere.split()) == 41


def test_the_sample_in_the_docs_runs(tmp_path, monkeypatch):
    sample, *_ = re.findall(r"```py\n(.*?)```", (ROOT / "docs/data.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "train.csv", clicks_table())
    saved(tmp_path / "test.csv", clicks_table(36, seed=1))
    exec(f"import jagrec\n{sample}", names := {})
    batch = next(iter(names["test"]))
    assert names["model"](batch.dense_features, batch.sparse_features).shape == (36, 1)


@pytest.mark.parametrize(
    "line", ["{}\t{}\t{}\t{}\t", "{}.0\t{}.0\t{}.0\t{}.0", "{:.18e} " * 3 + "{:.18e}"]
)
def test_ratings_with_no_header_are_known_as_pandas_and_numpy_write_them(tmp_path, line):
    def read(line):
        rows = [(n % 7 + 1, n % 5 + 10, n % 4 + 2, 978_300_000 + 977 * n) for n in range(40)]
        text = "".join(line.replace(" ", "\t").format(*row) + "\n" for row in rows)
        return prepared(saved(tmp_path / "ratings", text), threshold=4)

    assert_same_examples(read(line), read("{}\t{}\t{}\t{}"))
