import json
import shutil
import threading

import numpy as np
import pytest

import jagrec as library
from jagrec.serving import delta_export
from jagrec.serving.model_folder import Stored
from tests import ranks
from tests.commands import jagrec, refusal, snapshot
from tests.days import RANKING, RETRIEVAL, day, days
from tests.kinds import sample_of

KINDS = {
    "dlrm": RANKING | {"model": "dlrm"},
    "default": RANKING | {"user": "user", "item": "item", "crosses": 3},
    "retrieval": RETRIEVAL,
    "mpzch": RANKING | {"model": "dlrm", "id_map": "mpzch", "table_rows": 3000},
}
IDLE = 3


def _update(folder, number, **settings):
    out = folder / str(number)
    library.train(day(number + 2), from_run=folder / str(number - 1), out=out, **settings)


def chain(folder, kind, count):
    """Two of the updates run on several ranks."""
    library.train(days(range(3)), out=folder / "0", **KINDS[kind])
    for number in range(1, count + 1):
        settings = {"max_idle": IDLE} if number == 1 and kind != "mpzch" else {}
        if number in (2, 17):
            ranks.run(2, _update, folder, number)
        else:
            _update(folder, number, **settings)
    return [folder / str(number) for number in range(count + 1)]


def deltas_of(runs, dtype):
    deltas = [run.with_name(f"{run.name}.{dtype}") for run in runs[1:]]
    for run, since, out in zip(runs[1:], runs, deltas, strict=False):
        assert jagrec("export", run, "--since", since, "--dtype", dtype, "--out", out).status == 0
    return deltas


def outputs(predictor, number):
    if predictor._stored.document.get("task") is None:
        return predictor.predict(days([0, number, number + 1], rows=40)).tolist()
    return predictor.recommend(top=3).to_pydict()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return chain(tmp_path_factory.mktemp("runs"), "dlrm", 30)


@pytest.fixture(autouse=True)
def in_place_whatever_the_size(monkeypatch):
    monkeypatch.setattr("jagrec.serving.model_deltas._WORTH_PATCHING", 256)
    monkeypatch.setattr("jagrec.data.vocabulary._MOST_REVISED", 0.6)


def check_chain(runs, dtype, folder):
    for name, run in ("base", runs[0]), ("whole", runs[-1]):
        assert jagrec("export", run, "--dtype", dtype, "--out", folder / name).status == 0
    deltas, base = deltas_of(runs, dtype), snapshot(folder / "base")
    assert (
        jagrec("export", folder / "base", "--apply", *deltas, "--out", folder / "sum").status == 0
    )
    assert snapshot(folder / "sum") == snapshot(folder / "whole")
    predictor = library.Predictor.load(folder / "base")
    for number, (run, delta) in enumerate(zip(runs[1:], deltas, strict=True), 3):
        predictor.update(delta)
        if dtype == "fp32":
            assert outputs(predictor, number) == outputs(library.Predictor.load(run), number)
    whole = library.Predictor.load(folder / "whole")
    assert outputs(predictor, number) == outputs(whole, number)
    assert predictor.version == whole.version == library.Predictor.load(runs[-1]).version
    assert snapshot(folder / "base") == base


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
def test_a_base_with_30_deltas_is_the_export_of_the_last_run(runs, dtype, tmp_path):
    check_chain(runs, dtype, tmp_path)


@pytest.mark.parametrize(
    "kind", sample_of(["default", "retrieval", "mpzch"], "default", "retrieval")
)
@pytest.mark.parametrize("count", [5, pytest.param(30, marks=pytest.mark.slow)])
def test_so_it_is_for_every_kind_of_model(kind, count, tmp_path):
    runs = chain(tmp_path, kind, count)
    for dtype in "fp32", "int8":
        check_chain(runs, dtype, tmp_path / dtype)


def test_ids_come_and_go_as_in_a_dictionary_and_keep_their_rows(runs):
    last = dict.fromkeys(days(range(3))["item"].to_pylist(), 0)
    before = {}
    for number, run in enumerate(runs):
        if number:
            last |= dict.fromkeys(day(number + 2)["item"].to_pylist(), number)
            last = {item: seen for item, seen in last.items() if number - seen < IDLE}
        known = library.Predictor.load(run)._model.known_ids(0)
        rows = dict(zip(known.ids.to_pylist(), known.rows.tolist(), strict=True))
        assert rows.keys() == last.keys()
        assert all(rows[item] == before[item] for item in rows.keys() & before.keys())
        before = rows
    assert max(rows.values()) < 200  # Of the 500 or so that there have been.


def test_a_delta_over_several_runs_or_from_an_export_is_found_by_comparing(runs, tmp_path):
    jagrec("export", runs[0], "--dtype", "int4", "--out", tmp_path / "base")
    jagrec("export", runs[6], "--dtype", "int4", "--out", tmp_path / "whole")
    for name, since in ("run", [runs[0], "--dtype", "int4"]), ("export", [tmp_path / "base"]):
        found = jagrec("export", runs[6], "--since", *since, "--out", tmp_path / name, "--json")
        assert json.loads(found.out)["removed_ids"] > 0
        jagrec("export", tmp_path / "base", "--apply", tmp_path / name, "--out", tmp_path / "sum")
        assert snapshot(tmp_path / "sum") == snapshot(tmp_path / "whole")


def test_the_delta_of_one_update_reads_no_table(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(Stored, "read", None)
    found = delta_export.export_delta(runs[2], runs[1], tmp_path / "delta", "int8", False)
    distinct = (len(set(day(4)[name].to_pylist())) for name in ("user", "item", "shop"))
    assert sum(distinct) < found["changed_rows"] < 300


def test_a_delta_that_does_not_fit_changes_nothing(runs, tmp_path):
    deltas, predictor = deltas_of(runs[:4], "fp32"), library.Predictor.load(runs[0])
    predictor.update(deltas[0])
    before, damaged = outputs(predictor, 3), shutil.copytree(deltas[1], tmp_path / "damaged")
    (damaged / "tensors.safetensors").write_bytes(
        (deltas[1] / "tensors.safetensors").read_bytes()[:-1]
    )
    causes = {deltas[0]: "applied already", deltas[2]: "is for version", damaged: "damaged"}
    causes |= {deltas_of(runs[1:3], "int8")[0]: "--dtype fp32", runs[1]: "not a jagrec delta"}
    for folder, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            predictor.update(folder)
        assert outputs(predictor, 3) == before
    swapped = "--apply", deltas[1], deltas[0]
    assert "their order" in refusal("export", runs[0], *swapped, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert "is a delta" in refusal("export", deltas[0], "--out", tmp_path / "out")
    assert "--overwrite" in refusal("export", runs[2], "--since", runs[0], "--out", deltas[0])
    assert "same version" in refusal(
        "export", runs[1], "--since", runs[1], "--out", tmp_path / "out"
    )


def test_threads_see_whole_versions_while_deltas_are_applied(runs):
    rows, deltas = days(range(12), rows=20), deltas_of(runs[:13], "fp32")
    loaded = map(library.Predictor.load, runs[:13])
    wanted = {one.version: one.predict(rows) for one in loaded}
    predictor, seen, is_done = library.Predictor.load(runs[0]), [], threading.Event()

    def predict():
        while not is_done.is_set():
            seen.append(predictor.predict(rows))

    threads = [threading.Thread(target=predict) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for delta in deltas:
            predictor.update(delta)
    finally:
        is_done.set()
        for thread in threads:
            thread.join()
    assert seen
    assert all(any(np.array_equal(found, one) for one in wanted.values()) for found in seen)
