"""From a log to lists. The oracles are plain Python, and one process."""

import csv
import io
import json
import random
from collections import Counter
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import jagrec as library
from jagrec.tasks.retrieval.blend import OF_NEAR
from jagrec.tasks.retrieval.reporting import verdict
from jagrec.training.report import render_report
from tests import ranks
from tests.commands import jagrec, refusal
from tests.logs import COLUMNS, SMALL, by_user, frame, lists_in, metrics_of, shop, write

ROWS = shop(2000)
PAST, NEXT = ROWS[:1800], [*ROWS[1800:], ("u1", "new", 1.8e9), ("stranger", "i1", 1.8e9)]
FLAGS = [
    word
    for name, value in (COLUMNS | SMALL).items()
    for word in (f"--{name.replace('_', '-')}", value)
]


def train(rows=PAST, **settings):
    return library.train(frame(rows), **COLUMNS | SMALL | {"eval_every": 1000} | settings)


def assert_same_lists(found, expected, tolerance=1e-4):
    """Near-ties may change places, and so the scores count."""
    assert found.column(0).equals(expected.column(0))
    np.testing.assert_allclose(found["score"], expected["score"], atol=tolerance)
    assert np.mean(np.array(found.column(2)) == np.array(expected.column(2))) > 0.95


@pytest.fixture(scope="module")
def run():
    return train()


def test_evaluate_scores_the_lists_of_recommend_beside_true_baselines(run):
    had, following = by_user(PAST), by_user(NEXT[:-1])
    lists, found = lists_in(run.predictor.recommend()), run.predictor.evaluate(frame(NEXT))
    assert (found["scored_users"], found["unknown_users"]) == (len(following), 1)
    for name, value in metrics_of(lists, following).items():
        assert found[name] == pytest.approx(value)
    listed = {item for user in following for item in lists[user]}
    assert found["coverage@10"] == len(listed) / len({item for _, item, _ in PAST})

    def favourites(user):
        return sorted(counts, key=lambda i: (had[user].count(i), recent[i], counts[i]))[::-1][:10]

    counts, recent = (Counter(item for _, item, _ in rows) for rows in (PAST, PAST[-180:]))
    popular = {user: [item for item, _ in counts.most_common(10)] for user in following}
    own = {user: favourites(user) for user in following}
    for name, theirs in ("popular", popular), ("own_favourites", own):
        expected = metrics_of(theirs, following)["ndcg@10"]
        assert found["baselines"][name]["ndcg@10"] == pytest.approx(expected, abs=0.01)
    assert (
        found["baselines"]["item_neighbours"]["ndcg@10"] > found["baselines"]["popular"]["ndcg@10"]
    )
    assert found["ndcg@10"] > 1.5 * found["baselines"]["popular"]["ndcg@10"]
    with pytest.raises(ValueError, match="it has these events already"):
        run.predictor.evaluate(frame(PAST))
    with pytest.warns(UserWarning, match="1 of the events to score are no later"):
        run.predictor.evaluate(frame([("u1", "i1", 1.6e9), *NEXT]))


def test_filters_are_exact_and_a_list_is_short_only_if_items_run_out(run):
    had, allowed = by_user(PAST), [f"i{n}" for n in range(0, 100, 9)]
    everything = lists_in(run.predictor.recommend(top=1000))
    assert run.metrics["seen"] == "allow"
    assert all(set(had[user]) < set(items) for user, items in everything.items())
    with pytest.warns(UserWarning, match="does not know 1 of the 13 allowed items, such as 'x'"):
        found = lists_in(run.predictor.recommend(items=[*allowed, "x"], seen="exclude"))
    for user, items in everything.items():
        assert found[user] == [i for i in items if i in allowed and i not in had[user]][:10]
    assert {len(items) for items in found.values()} > {10}
    assert len(run.predictor.recommend([])) == len(run.predictor.recommend(histories=[])) == 0


def test_fresh_events_count_and_unknown_users_get_what_is_popular_now(run):
    predictor, burst = run.predictor, [(f"n{n}", "i77", 1.8e9) for n in range(200)]
    before = predictor.recommend(["nobody", "u1"], top=1).to_pydict()
    assert (before["source"], before["rank"]) == (["popular", "history"], [1, 1])
    assert before["what"][0] != "i77"
    after = predictor.recommend(["nobody", "n3", "u1"], events=frame(burst), top=1).to_pydict()
    assert (after["what"][0], after["source"]) == ("i77", ["popular", "history", "history"])
    more = frame([("u1", before["what"][1], 1.8e9)])
    found = lists_in(predictor.recommend(events=more, seen="exclude", top=1000))
    assert set(found) == {"u1"}
    assert set(found["u1"]) == {i for _, i, _ in PAST} - {*by_user(PAST)["u1"], before["what"][1]}
    users = list(by_user(PAST))
    assert_same_lists(predictor.recommend(users, events=frame(PAST)), predictor.recommend(users))
    assert predictor.recommend(pa.table({"x": users, "who": users})).equals(
        predictor.recommend(users)
    )
    own = predictor.recommend(histories=[["i4", "i8"], []], seen="exclude", top=1000)
    assert len(lists_in(own)[0]) == len(lists_in(own)[1]) - 2
    with pytest.raises(TypeError, match="list of lists"):
        predictor.recommend(histories=["i4"])


def test_exported_vectors_give_the_scores_and_the_similar_items(run, tmp_path, monkeypatch):
    for name in OF_NEAR:
        monkeypatch.setitem(run.predictor._model.blend.weights, name, 0)
    run.export(tmp_path, format="parquet")
    items, users = (
        parquet.read_table(tmp_path / f"vectors-{n}.parquet").to_pydict()
        for n in ("items", "users")
    )
    vectors, place = np.array(items["vector"]), items["id"].index
    scores = np.array(users["vector"]) @ vectors.T + items["bias"]
    for row in run.predictor.recommend(seen="exclude").to_pylist():
        assert row["score"] == pytest.approx(
            scores[users["id"].index(row["who"]), place(row["what"])], abs=1e-4
        )
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    nearest = np.argsort(-unit @ unit[place("i5")])[1:4]
    assert lists_in(run.predictor.similar("i5", top=3)) == {"i5": [items["id"][n] for n in nearest]}
    assert len(run.predictor.similar(top=2)) == 2 * len(vectors)
    with pytest.raises(ValueError, match="no item 'x'"):
        run.predictor.similar(["i5", "x"])


def test_a_quantized_model_with_an_index_has_the_recall_that_it_reports(run, tmp_path):
    pytest.importorskip("faiss")
    result = run.export(tmp_path / "a", dtype="int8", index=0.5)
    assert result["lists_in_common"] > 0.95
    predictor = library.Predictor.load(tmp_path / "a")
    found, exact = (lists_in(predictor.recommend(exact=e)) for e in (False, True))
    recall = np.mean([len({*found[user]} & {*exact[user]}) for user in exact]) / 10
    assert result["index"]["recall@10"] == pytest.approx(recall, abs=0.05)
    assert (result["index"]["probes"], result["index"]["clusters"]) == (1, 2)
    had = by_user(PAST)
    for top in 10, 60:  # One cluster does not have so many.
        for user, items in lists_in(predictor.recommend(seen="exclude", top=top)).items():
            assert len(set(items) - set(had[user])) == len(items) == top


def test_the_commands_give_ids_back_as_they_were_spelt(tmp_path):
    rows = [(f"{u[1:]}.0", "=1+1" if i == "i0" else f"00{i[1:]}"[-3:], t) for u, i, t in PAST]
    log, run = write(tmp_path / "log.csv", [*rows, ("", "001", 1.8e9)]), tmp_path / "run"
    assert jagrec("data", "prepare", log, *FLAGS[:6], "--out", tmp_path / "ready").status == 0
    trained = jagrec(
        "train", tmp_path / "ready", *FLAGS[6:], "--epochs", 1, "--eval-every", 99, "--out", run
    )
    assert "1 row has no 'who'" in trained.err
    assert all(
        words in trained.out for words in ("Baseline: own favourites", "Verdict", "1 with no user")
    )
    metrics = json.loads((run / "metrics.json").read_text())
    assert len(metrics["baselines"]) == 4
    assert all(
        set(found) < set(metrics) and len(found) == 5 for found in metrics["baselines"].values()
    )

    assert jagrec("recommend", run, "--top", 100, "--out", tmp_path / "lists.parquet").status == 0
    table = parquet.read_table(tmp_path / "lists.parquet")
    assert table.column_names == ["who", "rank", "what", "score", "source"]
    assert [set(table[name].to_pylist()) for name in ("who", "what")] == [
        {r[k] for r in rows} for k in (0, 1)
    ]
    (tmp_path / "users").write_text("7\n\n7\nnobody\n")
    items = write(tmp_path / "items.csv", [("x", 5), ("y", "=1+1")], "name,what")
    result = jagrec("recommend", run, "--users", tmp_path / "users", "--items", items)
    printed = list(csv.reader(io.StringIO(result.out)))[1:]
    assert {(r[0], r[2], r[4]) for r in printed} == {
        (user, item, source)
        for user, source in [("7", "history"), ("nobody", "popular")]
        for item in ("005", "'=1+1")
    }
    assert "1 of the 2 users have no history" in result.err
    assert json.loads(jagrec("similar", run, "--item", "005", "--json").out)["rank"] == [
        *range(1, 11)
    ]
    assert "Verdict" in jagrec("evaluate", run, write(tmp_path / "next.csv", [(7, 5, 1.8e9)])).out
    assert "is an input" in refusal("recommend", run, log, "--out", log, "--overwrite")
    assert "use recommend" in refusal("predict", run, log)
    assert "not as onnx" in refusal("export", run, "--format", "onnx", "--out", tmp_path / "x")
    assert "top is 0" in refusal("recommend", run, "--top", 0)
    assert "is for ranking" in refusal(
        "train", log, *FLAGS[:6], "--model", "dlrm", "--out", tmp_path / "y"
    )


@pytest.mark.parametrize(
    "setting", [{"top_layers": [3]}, {"target_auc": 0.7}, {"precision": "bf16"}]
)
def test_rankings_settings_are_refused(setting):
    with pytest.raises(ValueError, match="is for ranking, and this is retrieval"):
        train(**setting)


def test_a_ranking_model_makes_no_lists(finished_run, clicks, tmp_path):
    assert "makes no lists" in refusal("recommend", finished_run)
    assert "is for retrieval" in refusal(
        "train", clicks, "--model", "hstu", "--out", tmp_path / "a"
    )


@pytest.mark.extended
@pytest.mark.parametrize("model", ["sasrec", "hstu", "two_tower"])
def test_each_network_learns_an_order_that_no_baseline_can(model):
    draw = random.Random(0)
    starts = {user: draw.randrange(60) for user in range(300)}
    walks = {user: [(start + k) % 60 for k in range(6)] for user, start in starts.items()}
    log = pa.table({"u": list(walks), "i": [walk[:-1] for walk in walks.values()]})
    settings = {"model": model, "embedding_dim": 16, "dropout": 0.1, "epochs": 4, "lr": 0.01}
    run = library.train(log, user="u", item="i", eval_every=1000, **settings)
    assert (run.metrics["split"], run.metrics["seen"]) == ("last", "exclude")
    assert "beats every baseline" in run.metrics["verdict"]
    lists = run.predictor.recommend(top=1)
    assert lists["i"].type == lists["u"].type == pa.int64()
    assert np.mean([items == walks[user][-1:] for user, items in lists_in(lists).items()]) > 0.9
    # A user's whole history, with one more item, continues it.
    assert (
        run.predictor.evaluate(pa.table({"u": list(walks), "i": list(walks.values())}))["rows"]
        == 300
    )


@pytest.mark.extended
def test_an_item_with_no_events_is_recommended_by_its_features(tmp_path):
    items = [(f"i{n}", f"group {n % 4}") for n in range(104)]
    side = write(tmp_path / "items.csv", items, "what,group")
    lists = lists_in(
        train(join=f"{side}:what", epochs=8, lr=0.01).predictor.recommend(
            items=["i100", "i101", "i102", "i103"], top=1
        )
    )
    assert (
        np.mean([int(items[0][1:]) % 4 == int(user[1:]) % 4 for user, items in lists.items()]) > 0.9
    )


@pytest.mark.extended
def test_a_resumed_run_is_an_unbroken_one_and_validation_files_stay_unknown(tmp_path):
    settings = {
        "valid": frame(NEXT),
        "model": "hstu",
        "eval_every": 30,
        "patience": 0,
        "batch_size": 10,
    }
    train(out=tmp_path / "run", **settings | {"epochs": 1, "eval_every": 10**6})
    resumed = train(out=tmp_path / "run", resume=True, **settings | {"eval_every": 10**6})
    whole = train(**settings | {"eval_every": resumed.metrics["history"][0]["step"]})
    assert resumed.predictor.recommend().equals(whole.predictor.recommend())
    for name, found in whole.predictor.evaluate(frame(NEXT))["baselines"].items():
        assert found == pytest.approx(whole.metrics["baselines"][name])


def lists_after_training(options):
    return train(**options).predictor.recommend()


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"sharding": "row_wise"}, marks=pytest.mark.extended),
        pytest.param({"sharding": "column_wise", "model": "hstu"}, marks=pytest.mark.slow),
        pytest.param(
            {"id_map": "mpzch", "table_rows": 256, "batch_size": 1}, marks=pytest.mark.slow
        ),
    ],
    ids=["row_wise", "column_wise", "mpzch"],
)
def test_two_ranks_give_the_lists_of_one_process(options):
    found, _ = ranks.run(2, lists_after_training, options)
    assert_same_lists(found, lists_after_training(options), 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("id_map", ["hash", "mpzch", "mch"])
def test_items_can_go_through_an_id_map_and_be_quantized(id_map, tmp_path):
    run = train(id_map=id_map, table_rows=256, epochs=6)
    assert run.metrics["ndcg@10"] > 1.5 * run.metrics["baselines"]["popular"]["ndcg@10"]
    assert run.export(tmp_path, dtype="int8")["lists_in_common"] > 0.95


def test_a_baseline_that_wins_is_named():
    baselines = {"popular": {"ndcg@10": 0.1}, "own_favourites": {"ndcg@10": 0.3}}
    words = "LOSES to simply recommending each user's own favourites: NDCG@10 0.2000 against 0.3000"
    assert words in verdict({"ndcg@10": 0.2}, baselines)


@pytest.mark.extended
def test_the_report_compares_with_the_baselines_and_shows_ids_as_text(tmp_path):
    rows = [(f"<b>{user}", f"<script>{item}", time) for user, item, time in PAST]
    with mock.patch("jagrec.training.trainer.render_report", render_report):
        run = train(rows, out=tmp_path, epochs=1)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "&lt;script&gt;i" in page
    assert "<script>i" not in page
    assert "<b>u" not in page
    assert all(title in page for title in ("By length of history", "Sample lists", "Coverage@10"))
    assert f"{run.metrics['baselines']['item_neighbours']['ndcg@10']:.4f}" in page
    groups = run.metrics["by_history_length"]
    mean = np.average([g["ndcg@10"] for g in groups], weights=[g["users"] for g in groups])
    assert mean == pytest.approx(run.metrics["ndcg@10"])
