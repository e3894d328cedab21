"""`--join`, `--text` and `--vector`."""

import sys
import types

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from sklearn.metrics import roc_auc_score

import jagrec
from jagrec.data.columns import text
from jagrec.data.rows import RowEncoder
from jagrec.data.values.python_values import PythonValues
from jagrec.support import files
from jagrec.support.errors import InputError
from tests import shops
from tests.tables import assert_same_examples, prepared, saved, to_csv

ITEMS = shops.items(400)
SIDE = shops.without(ITEMS, "appeal")
LOG = shops.without(shops.visits(2500, ITEMS[:300]), "basket", "spend", "when")
KINDS = {"text": "about", "vector": "shape"}


def encode(data, rows):
    return RowEncoder(data.features, data.features.speller).encode(rows)


@pytest.fixture
def log(tmp_path):
    return saved(tmp_path / "log.csv", LOG)


def test_a_join_gives_the_examples_of_the_table_that_was_joined_by_hand(tmp_path, log):
    by_key = {row["item"]: row for row in SIDE[10:]}
    whole = [dict.fromkeys(SIDE[0]) | by_key.get(row["item"], {}) | row for row in LOG]
    expected = prepared(saved(tmp_path / "whole.csv", whole), **KINDS)
    typed = [row | {"shape": np.float32(row["shape"][1:-1].split(","))} for row in SIDE[10:]]
    parquet.write_table(pa.Table.from_pylist(typed), tmp_path / "a.parquet")
    commas = {"price": lambda price: str(price).replace(".", ",")}
    saved(tmp_path / "b.csv", to_csv(SIDE[10:], commas, delimiter=";").replace("item", "SKU", 1))
    for join in f"{tmp_path}/a.parquet:item", f"{tmp_path}/b.csv:sku=item":
        found = prepared(log, join=join, **KINDS)
        assert_same_examples(found, expected)
        unmatched = sum(row["item"] not in by_key for row in LOG)
        assert found.metadata["side_tables"][0]["unmatched_rows"] == unmatched > 0
        assert f"{unmatched} of 2,500 rows" in " ".join(found.metadata["notices"])


@pytest.mark.parametrize(
    ("side", "key", "cause"),
    [
        ([*SIDE, SIDE[7]], "item", r"items.csv, line 402: 'item' is 'i7' again"),
        ([row | {"item": "x" + row["item"]} for row in SIDE], "item", "no key there is a 'item'"),
        ([{"sku": row["item"], "price": row["price"]} for row in SIDE], "sku", "FILE:sku=NAME"),
        (SIDE, "user", "items.csv has no column 'user'"),
        (
            [*SIDE[:9], SIDE[9] | {"shape": "[1, 2]"}],
            "item",
            "items.csv, line 11: .* have 3 numbers",
        ),
        ([*SIDE[:9], SIDE[9] | {"shape": "[1 ... 2]"}], "item", "line 11: .* only finite numbers"),
    ],
)
def test_a_side_table_that_does_not_fit_is_refused(tmp_path, log, side, key, cause):
    with pytest.raises(InputError, match=cause):
        prepared(log, join=f"{saved(tmp_path / 'items.csv', side)}:{key}", vector="shape")


def test_rows_need_only_keys_in_any_spelling_and_their_own_values_win(tmp_path):
    log = [{"code": f"{n % 30:04d}", "price": n % 11 / 2, "y": n % 3 % 2} for n in range(200)]
    side = [
        {"code": f"{n:04d}", "price": n + 0.5, "since": f"{1960 + n}-01-02", "maker": f"m{n % 4}"}
        for n in range(30)
    ]
    makers = [{"maker": f"m{n}", "size": n + 0.25} for n in range(4)]
    joins = [
        f"{saved(tmp_path / 'items.csv', side)}:code",
        f"{saved(tmp_path / 'm.csv', makers)}:maker",
    ]
    data = prepared(saved(tmp_path / "log.csv", log), join=joins, ignore="code")
    assert data.metadata["split"] != "time"
    rows = [
        {"code": 7, "price": 1},
        {"code": "0007", "price": 1, "items.price": 99},
        {"code": "x", "price": 1},
    ]
    numbers = encode(data, rows)["numbers"]
    assert data.features.schema.numeric_names == ("items.price", "price", "size")
    expected = [[7.5, 1, 3.25], [99, 1, 3.25], [np.nan, 1, np.nan]]
    np.testing.assert_allclose(np.expm1(numbers[:, :3]), expected, rtol=1e-6)
    assert numbers[0, 3] == np.datetime64("1967-01-02", "s").astype(np.float32)
    with pytest.raises(InputError, match="no column 'code'"):
        encode(data, [{"price": 1}])


@pytest.mark.parametrize("kinds", [{"text": "about", "ignore": "shape"}, {"vector": "shape"}])
def test_text_and_vectors_score_items_that_have_no_rows(tmp_path, log, kinds):
    run = jagrec.train(log, join=f"{saved(tmp_path / 'a.csv', SIDE)}:item", epochs=3, **kinds)
    cold = shops.visits(1000, ITEMS[300:], seed=1)
    scores = run.predictor.predict([{"user": row["user"], "item": row["item"]} for row in cold])
    assert roc_auc_score([row["clicked"] for row in cold], scores) > 0.65


@pytest.mark.parametrize("kinds", [{"text": "about"}, {"vector": "shape"}])
def test_text_and_vectors_tie_an_item_with_no_events_to_its_like(tmp_path, kinds):
    side = [
        {
            "item": f"i{n}",
            "about": f"{'red' if n % 2 else 'blue'} no{n}",
            "shape": f"{n % 2 + n / 999} {n % 3 / 99}",
        }
        for n in range(42)
    ]
    random = np.random.default_rng(0)
    log = [{"user": n % 100, "item": f"i{2 * random.integers(20) + n % 2}"} for n in range(800)]
    join = f"{saved(tmp_path / 'items.csv', side)}:item"
    run = jagrec.train(
        saved(tmp_path / "log.csv", log), user="user", item="item", join=join, epochs=5, **kinds
    )
    similar = run.predictor.similar(["i41"], top=6)["similar"].to_pylist()
    assert [int(item[1:]) % 2 for item in similar] == [1] * 6


def test_a_vector_may_be_written_in_any_usual_way(tmp_path):
    log = [{"v": f"[{n}.5, -2, 1e-3]", "y": n % 2} for n in range(30)]
    data = prepared(saved(tmp_path / "a.csv", log), vector="v")
    ways = ["[ 1.5  -2.\n 0.001]", "1.5|-2|0.001", "1,5;-2;0,001", "{1.5,-2,1e-3}", "1.5 -2 .001"]
    typed = [[1.5, -2, 0.001], np.array([1.5, -2, 0.001])]
    for values in ways, typed, ways + typed:
        found = encode(
            data,
            [{"v": v} for v in (*values, None, "NA", "[]")[: None if values is not typed else -2]],
        )["numbers"]
        np.testing.assert_allclose(found[: len(values)], [[1.5, -2, 0.001]] * len(values))
        assert np.isnan(found[len(values) :]).all()


def test_words_do_not_depend_on_case_accents_or_punctuation():
    texts = ["Café au-lait", "CAFE\u0301, au  lait!", "東京タワー", "हिन्दी भाषा", None, "a " * 9999]
    lengths, words = text.hashed_words(PythonValues(texts))
    assert lengths.tolist() == [3, 3, 5, 2, 0, 512]
    assert words[:3].to_list() == words[3:6].to_list()


def test_an_encoders_vectors_of_a_side_table_are_stored_so_scoring_needs_no_encoder(
    tmp_path, log, monkeypatch
):
    class SentenceTransformer:
        def __init__(self, name, trust_remote_code):
            assert (name, trust_remote_code) == ("tiny", False)

        def encode(self, texts, **_):
            return np.float32([[len(one), one.count("d")] for one in texts])

    monkeypatch.setitem(
        sys.modules,
        "sentence_transformers",
        types.SimpleNamespace(SentenceTransformer=SentenceTransformer),
    )
    text.encoder_named.cache_clear()
    data = prepared(
        log, join=f"{saved(tmp_path / 'a.csv', SIDE)}:item", text="about", text_encoder="tiny"
    )
    own = encode(data, [{"user": "", "item": "i1", "about": "odd"}, {"user": "", "item": "i1"}])
    text.encoder_named.cache_clear()
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    stored = encode(data, [{"user": "", "item": "i1"}])["numbers"][0, -2:].tolist()
    assert stored == [len(SIDE[1]["about"]), SIDE[1]["about"].count("d")]
    assert own["numbers"][:, -2:].tolist() == [[3, 2], stored]
    with pytest.raises(InputError, match="pip install sentence-transformers"):
        encode(data, [{"user": "", "item": "i1", "about": "odd"}])


def test_a_side_table_in_the_prepared_folder_outlives_preparing_again(tmp_path, log):
    (out := tmp_path / "prepared").mkdir()
    (out / files.DATA_MARKER).touch()
    side = saved(out / "items.csv", SIDE)
    for rows in LOG, LOG[:500]:
        assert prepared(saved(log, rows), out, join=f"{side}:item").rows("valid") == len(rows) / 10
    assert side.exists()
