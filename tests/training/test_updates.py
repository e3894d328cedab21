import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
from torch import nn

import jagrec as library
from jagrec.data.updating import popularity
from jagrec.models.cross_stats.encoder import first_ids
from tests import logs, ranks
from tests.commands import ROOT, jagrec, python, refusal, snapshot
from tests.days import RANKING, RETRIEVAL, changed, day, days, written

BASE = days(range(4), rows=600)


@pytest.fixture(scope="module")
def ranking(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranking")
    files = [written(folder / f"{number}.csv", day(number, rows=600)) for number in range(4)]
    run = library.train(files, out=folder / "run", **RANKING, crosses=2)
    for file in files:
        file.unlink()
    return run


@pytest.fixture(scope="module")
def retrieval(tmp_path_factory):
    return library.train(BASE, out=tmp_path_factory.mktemp("retrieval"), **RETRIEVAL)


def weights_of(run):
    return load_file(run / "model/tensors.safetensors")


def test_an_update_scores_the_new_day_first_learns_it_and_leaves_its_run_alone(ranking, tmp_path):
    before, run = snapshot(ranking.path), ranking
    for number in 4, 5, 6:
        new = day(number, rows=600)
        wanted = roc_auc_score(new["click"], run.predictor.predict(new))
        known = run.predictor._model.known_ids(0).ids.to_pylist()
        run = library.train(new, from_run=run, out=tmp_path / str(number))
        today = run.metrics["updates"][-1]
        assert today["before"]["auc"] == pytest.approx(wanted, abs=1e-4)
        assert today["new_ids"]["item"] == len(set(new["item"].to_pylist()) - set(known))
    later = day(6, rows=2000, seed=1)
    assert run.predictor.evaluate(later)["auc"] > ranking.predictor.evaluate(later)["auc"] + 0.01
    assert [one["number"] for one in run.metrics["updates"]] == [1, 2, 3]
    assert "Day by day" in (run.path / "report.html").read_text()
    assert snapshot(ranking.path) == before


@pytest.mark.parametrize("most_cells", [1 << 21, 700])
def test_statistics_are_those_of_each_ids_rows_since_it_got_its_own(
    ranking, monkeypatch, most_cells
):
    monkeypatch.setattr("jagrec.tasks.ranking.cells.MOST_CELLS", most_cells * 8)
    run, counts = ranking, BASE.to_pandas().groupby("item").size().to_dict()
    for number in 4, 9, 10, 11:
        run = library.train(new := day(number, rows=600), from_run=run, max_idle=1, force=True)
        today = new.to_pandas().groupby("item").size()
        counts = {item: counts.get(item, 0) + count for item, count in today.items()}
    model, encoder = run.predictor._model, run.predictor._model.network.encoder
    batch = model.batcher.batch(model._row_encoder.encode(new))
    sparse = batch.sparse_features
    ids = first_ids(sparse.values(), sparse.lengths().view(-1, len(new)), encoder.num_ids)
    found = encoder.statistics(encoder.slots_of(batch.dense_features, ids), None)[0][:, 0, 0]
    is_right = found.numpy() == [counts[item] for item in new["item"].to_pylist()]
    assert is_right.mean() > 0.98  # A cell past its bucket's window is never found.
    assert not found[~is_right].any()


def test_weights_and_optimizer_state_go_on_and_a_reused_row_starts_afresh():
    base = library.train(BASE, **RANKING, model="dlrm")
    run = library.train(day(20), from_run=base, max_idle=1, lr=1e-30, force=True)
    states = [
        load_file(next(one.path.glob("continuation/optimizers/rank-*"))) for one in (base, run)
    ]
    name = next(key for key in states[0] if key.endswith("shop.weight/sum"))
    assert (states[1][name][1:] > states[0][name][1:]).all()
    steps = next(key for key in states[0] if key.endswith("bias/step"))
    assert states[1][steps] > states[0][steps] > 50
    old, new = weights_of(base.path), weights_of(run.path)
    for key in (key for key in old if key.startswith("weights/") and "embedding_bags" not in key):
        torch.testing.assert_close(new[key], old[key])
    table = next(key for key in old if key.endswith("item.weight"))
    assert old[table].abs().max() > 0.1
    assert new[table][1:].abs().max() <= 0.01


def test_an_id_waits_for_its_count_and_the_longest_idle_make_room():
    base = library.train(BASE, **RANKING, model="dlrm", min_count=3, table_rows=100)
    first = day(4).to_pydict()
    first["item"][:3] = ["rare", "rare", "once"]
    run = library.train(pa.table(first), from_run=base)
    assert not {"rare", "once"} & set(run.predictor._model.known_ids(0).ids.to_pylist())
    second = day(5).to_pydict()
    second["item"][:2] = ["rare", "once"]
    later = library.train(pa.table(second), from_run=run)
    old, known = (set(one.predictor._model.known_ids(0).ids.to_pylist()) for one in (run, later))
    assert ("rare" in known, "once" in known, len(known)) == (True, False, 99)
    assert old - known
    assert not (old - known) & set(second["item"])


def test_popularity_goes_on_from_the_counts_that_it_was_made_of():
    counts = np.random.default_rng(0).zipf(1.6, 500).clip(max=3000).astype(float)
    mean = np.average(np.log(counts), weights=counts)
    scale = np.sqrt(np.average((np.log(counts) - mean) ** 2, weights=counts))
    values = (np.log(counts) - mean) / scale
    assert popularity.scaling_of(values, counts.sum()) == pytest.approx([mean, scale], rel=1e-5)


def _update(run, out):
    library.train(day(4), from_run=run, out=out)


@pytest.mark.parametrize("task", ["ranking", "retrieval"])
def test_any_number_of_ranks_gives_the_same_update(request, task, tmp_path):
    base = request.getfixturevalue(task).path
    _update(base, tmp_path / "1")
    ranks.run(2, _update, base, tmp_path / "2")
    torch.testing.assert_close(
        weights_of(tmp_path / "2"), weights_of(tmp_path / "1"), atol=2e-4, rtol=0
    )


@pytest.mark.parametrize("task", ["ranking", "retrieval"])
def test_the_mistakes_of_a_daily_job_are_caught(request, task, tmp_path):
    run = library.train(written(tmp_path / "5.csv", day(5)), from_run=request.getfixturevalue(task))
    numbered = [str(10**6 + row % 90) for row in range(300)]
    cases = {
        "learnt already": day(5),
        "out of order": day(4),
        "no column 'item'": day(6).drop(["item"]),
        "has no rows": day(6)[:0],
        "'item' seems to have changed its kind": changed(day(6), "item", numbered),
        "'user' seems to have changed its kind": changed(day(6), "user", numbered),
        "it starts as": days([5, 6]),
        "'when'": changed(day(6), "when", ["soon"] * 300),
    }
    if task == "ranking":
        cases |= {
            "has been learnt already": day(1, rows=600),
            "'price'": changed(day(6), "price", ["cheap"] * 300),
            "'price' is empty": changed(day(6), "price", pa.nulls(300, pa.float64())),
            "'shop' seems to have changed": changed(day(6), "shop", np.arange(300) % 3),
            "'tags' seems to have changed": changed(day(6), "tags", numbered),
            "'click' is 0 in all": changed(day(6), "click", np.zeros(300, int)),
            "look flipped": changed(day(6), "click", 1 - day(6)["click"].to_numpy()),
        }
    start = "--from", run.path, "--out", tmp_path / "out"
    for cause, table in cases.items():
        assert cause in refusal("train", written(tmp_path / "new.csv", table), *start)
        assert not (tmp_path / "out").exists()
    file = written(tmp_path / "new.csv", day(4))
    assert "needs new rows" in refusal("train", *start)
    assert "cannot change" in refusal("train", file, *start, "--embedding-dim", 12)
    assert "as it is" in refusal(
        "train", file, "--from", run.path, "--out", run.path, "--overwrite"
    )
    assert "no RUN" in refusal(
        "train", file, "--from", run.path / "model", "--out", tmp_path / "out"
    )
    forced = jagrec("train", file, *start, "--force")
    assert (forced.status, "warning" in forced.err) == (0, True)


def test_ids_that_an_id_map_has_never_seen_are_counted_and_caught():
    base = library.train(BASE, **RANKING, model="dlrm", id_map="mpzch", table_rows=4000)
    run = library.train(day(4), from_run=base, force=True)
    is_known = day(4).to_pandas()["item"].isin(BASE["item"].to_pylist())
    shares = run.metrics["updates"][0]["drift"]["unknown_ids"]
    tags = [pd.Series("|".join(one["tags"].to_pylist()).split("|")) for one in (day(4), BASE)]
    assert shares["item"] == pytest.approx(1 - is_known.mean())
    assert shares["tags"] == pytest.approx(1 - tags[0].isin(tags[1]).mean())
    with pytest.raises(ValueError, match="'item' seems to have changed its kind"):
        library.train(changed(day(5), "item", [f"x{row}" for row in range(300)]), from_run=run)


def test_a_mistyped_year_or_a_forced_day_does_not_block_the_next(ranking):
    rows = day(4, rows=90).to_pandas()
    rows.loc[5, "when"] = pd.Timestamp("2042-01-05")
    run = library.train(day(5), from_run=library.train(rows, from_run=ranking))
    run = library.train(day(2, seed=1), from_run=run, force=True)
    assert library.train(day(3, seed=1), from_run=run).metrics["updates"][-1]["number"] == 4


def test_sessions_are_always_new():
    def rows(number):
        sessions = [f"s{number}-{row // 10}" for row in range(300)]
        return day(number).drop(["when"]).append_column("session", pa.array(sessions))

    base = library.train(pa.concat_tables(map(rows, range(4))), label="click", model="dlrm")
    assert library.train(rows(4), from_run=base).metrics["updates"][0]["new_ids"]["session"] == 30


def test_a_margin_is_for_one_update(ranking):
    run = library.train(day(4), from_run=ranking, margin=1000)
    with pytest.raises(ValueError, match="makes the model worse"):
        library.train(day(5, rows=2000), from_run=run, lr=5, table_lr=50)


def test_a_worse_model_is_not_published_unless_forced(ranking, tmp_path):
    start = "train", written(tmp_path / "4.csv", day(4, rows=2000)), "--from", ranking.path
    start += "--out", tmp_path / "out"
    assert "makes the model worse" in refusal(*start, "--lr", 5, "--table-lr", 50)
    assert not {"model", "metrics.json"} & {path.name for path in (tmp_path / "out").iterdir()}
    assert "has not finished" in refusal(*start[:3], tmp_path / "out", "--out", tmp_path / "next")
    assert jagrec(*start).status == 0  # The same folder takes the mended command.
    done = snapshot(tmp_path / "out")
    assert "done already" in jagrec(*start).out
    assert "already holds a run" in refusal(*start, "--epochs", 2)
    assert "makes the model worse" in refusal(*start, "--lr", 5, "--table-lr", 50, "--overwrite")
    assert all((tmp_path / "out" / name).read_bytes() == content for name, content in done.items())
    assert jagrec(*start, "--lr", 5, "--table-lr", 50, "--overwrite", "--force").status == 0


def test_trusted_validation_rows_catch_a_day_of_wrong_labels(ranking):
    wrong = changed(day(4, rows=3000), "click", (np.arange(3000) % 10 > 0).astype(int))
    with pytest.raises(ValueError, match="makes the model worse"):
        library.train(wrong, valid=day(4, seed=1), from_run=ranking, margin=0.1)


@pytest.mark.parametrize("fixture", sorted((ROOT / "tests/fixtures").glob("format-*")), ids=str)
def test_a_stored_run_of_any_format_goes_on_and_takes_its_delta(fixture, tmp_path):
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    rows = pd.read_csv(fixture / "generated.csv.gz", dtype=str)
    rows.assign(user=rows.user + np.resize(["", "0"], len(rows))).to_csv(
        new := tmp_path / "new.csv", index=False
    )
    result = jagrec("train", new, "--from", run, "--out", tmp_path / "next", "--json")
    before = json.loads(jagrec("evaluate", run, new, "--json").out)["auc"]
    assert json.loads(result.out)["updates"][0]["before"]["auc"] == pytest.approx(before)
    for dtype in "fp32", "int8":
        base, delta, whole = (tmp_path / f"{name}-{dtype}" for name in ("base", "delta", "whole"))
        for source, out in (
            [[run], base],
            [[tmp_path / "next"], whole],
            [[tmp_path / "next", "--since", run], delta],
        ):
            assert jagrec("export", *source, "--dtype", dtype, "--out", out).status == 0
        jagrec(
            "export", run if dtype == "fp32" else base, "--apply", delta, "--out", tmp_path / dtype
        )
        assert snapshot(tmp_path / dtype) == snapshot(whole)


def test_a_retrieval_update_has_the_events_of_all_days_and_scores_the_new_one(retrieval):
    new = day(4)
    run = library.train(new, from_run=retrieval)
    wanted = retrieval.predictor.evaluate(new)["ndcg@10"]
    assert run.metrics["updates"][0]["before"]["ndcg@10"] == pytest.approx(wanted)
    for rows, one in (pa.concat_tables([BASE, new]), run), (day(5), None):
        model = (one or library.train(rows, from_run=run, max_idle=1)).predictor._model
        users, items, _ = model.histories.flat()
        spelled = (
            ids.spelled(n).to_pylist()
            for ids, n in ((model.catalogue.users, users), (model.catalogue.items, items))
        )
        if not one:  # Only the ids of the last day are left, with their earlier events.
            every = pa.concat_tables([BASE, new, rows]).to_pandas()
            rows = pa.table(
                every[
                    every.user.isin(rows["user"].to_pylist())
                    & every.item.isin(rows["item"].to_pylist())
                ]
            )
        assert logs.by_user(zip(*spelled, strict=True)) == logs.by_user(
            zip(rows["user"].to_pylist(), rows["item"].to_pylist(), strict=True)
        )


def test_late_events_and_older_trusted_ones_do_not_flatter_the_day(retrieval):
    late = pa.concat_tables([day(2, seed=7)[:20], day(4)])
    for new, valid in (late, None), (day(4), day(3, seed=5)):
        today = library.train(new, valid=valid, from_run=retrieval).metrics["updates"][0]
        wanted = retrieval.predictor.evaluate(new)["ndcg@10"]
        assert today["before"]["ndcg@10"] == pytest.approx(wanted)


@pytest.mark.parametrize(("old", "new"), [("{}", "{}.0"), ("{}.0", "{}")])
def test_new_numbers_are_spelled_as_the_old_ones(old, new, tmp_path):
    def file(rows, form):
        items = [form.format(item[1:]) for item in rows["item"].to_pylist()]
        return written(tmp_path / "log.csv", changed(rows, "item", items))

    base = library.train(file(days(range(3)), old), **RETRIEVAL)
    run = library.train(file(day(4), new), from_run=base)
    wanted = {old.format(item[1:]) for item in days([0, 1, 2, 4])["item"].to_pylist()}
    assert set(run.predictor.similar(top=1)["item"].to_pylist()) == wanted


class Own(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.items = nn.EmbeddingBag(features.num_embeddings["item"], 1)
        self.tables = library.EmbeddingBagCollection(features.tables(4)[1:], device="meta")
        self.head = nn.Linear(12, 1)

    def forward(self, dense, sparse):
        items = self.items(sparse["item"].values(), sparse["item"].offsets()[:-1])
        return items + self.head(self.tables(sparse).values())


def test_a_model_of_your_own_is_updated_and_shipped(tmp_path):
    base = library.train(BASE, **RANKING, model=Own)
    run = library.train(day(5), from_run=base, max_idle=1, force=True)
    run.export(tmp_path / "delta", since=base)
    base.predictor.update(tmp_path / "delta")
    assert np.array_equal(base.predictor.predict(day(6)), run.predictor.predict(day(6)))
    with pytest.raises(ValueError, match="Name it too"):
        library.train(day(5), from_run=base.path)


@pytest.mark.parametrize("stride", [15, pytest.param(1, marks=pytest.mark.slow)])
def test_after_a_kill_at_any_step_the_same_commands_give_the_same_result(tmp_path, stride):
    base = library.train(BASE, **RANKING, model="dlrm", out=tmp_path / "run")
    written(tmp_path / "4.csv", day(4))
    before = snapshot(base.path)
    code = """
        import itertools, os, shutil, sys, pathlib, torch
        import jagrec
        from tests.commands import jagrec as command
        from tests.crashes import stopped_at, visible
        os.chdir(sys.argv[1])
        torch.set_num_threads(1)

        def job(to):
            jagrec.train("4.csv", from_run="run", out=f"{to}/run")
            since = f"{to}/run --since run --out {to}/delta"
            for line in since, f"run --apply {to}/delta --out {to}/sum":
                result = command("export", *line.split())
                assert result.status == 0, result.err

        def results(folder):
            return [visible(pathlib.Path(folder, part)) for part in ("run/model", "delta", "sum")]

        job("whole")
        for step in itertools.count(0, int(sys.argv[2])):
            if not stopped_at(step, lambda: job("killed")):
                break
            job("killed")
            assert results("killed") == results("whole"), step
            shutil.rmtree("killed")
        print(step)
    """
    assert int(python(code, tmp_path, stride).out) > 30
    assert snapshot(base.path) == before
