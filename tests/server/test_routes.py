import contextlib
import importlib.metadata
import subprocess
import sys

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import jagrec
from jagrec.server.batching import answered
from jagrec.server.metrics import Metrics
from jagrec.server.ranking import Ranking
from jagrec.server.replies import Refusal
from jagrec.server.retrieval import Recommend, Retrieval
from tests.server.conftest import ODD_TITLE
from tests.servers import serving

USER = "user-number-14"


@pytest.fixture(scope="module")
def scorer(shop):
    with serving(shop / "ranking-0", "--name", "clicks") as server:
        yield server


@pytest.fixture(scope="module")
def lister(shop, tmp_path_factory):
    out = tmp_path_factory.mktemp("int8") / "model"
    jagrec.Run(shop / "retrieval-0", {}, {}).export(out, dtype="int8")
    with serving(out) as server:
        yield server, jagrec.Predictor.load(out)


@pytest.fixture(scope="module")
def both(shop):
    with serving(
        shop / "retrieval-0", "--ranker", shop / "ranking-0", "--candidates", 20
    ) as server:
        yield server


def test_rows_are_scored_and_ranked_as_the_predictor_does(scorer, shop, rows):
    predictor = jagrec.Predictor.load(shop / "ranking-0")
    found = scorer.ask("/predict", {"rows": rows}).body
    assert found == {"predictions": predictor.predict(rows).tolist(), "version": predictor.version}
    assert scorer.ask("/predict", {"rows": []}).body["predictions"] == []
    candidates = [{"item": row["item"], "price": row["price"]} for row in rows[:9]]
    wanted = predictor.predict([rows[0] | one for one in candidates])
    ranked = scorer.ask("/rank", {"context": rows[0], "candidates": candidates}).body
    assert ranked["order"] == np.argsort(-wanted, kind="stable").tolist()
    assert ranked["scores"] == sorted(wanted.tolist(), reverse=True)


def test_a_bad_request_is_told_its_row_and_column(scorer, rows):
    lacking = {name: value for name, value in rows[0].items() if name != "shop"}
    cases = [
        ({"rows": [rows[0], rows[1] | {"price": "cheap"}]}, 422, "row 1: column 'price'"),
        ({"rows": [lacking]}, 422, "row 0 has no column 'shop'"),
        ({"rows": [rows[0], 5]}, 422, "row 1"),
        ({"row": []}, 422, "'rows'"),
        ({}, 422, "'rows'"),
        (b"[]", 422, "JSON object"),
        (b'{"rows": [', 400, "not JSON"),
        (b'{"rows": [{"user": "\\ud800"}]}', 400, "not JSON"),
    ]
    for body, status, cause in cases:
        reply = scorer.ask("/predict", body)
        assert (reply.status, cause in reply.body["error"]) == (status, True), reply
    assert "Use /predict" in scorer.ask("/recommend", {"user": USER}).body["error"]
    assert (scorer.ask("/predict").status, scorer.ask("/docs").status) == (405, 404)


def test_a_batch_answers_each_request_as_it_is_answered_alone(shop, rows):
    ranking = Ranking(jagrec.Predictor.load(shop / "ranking-0"), Metrics())
    odd = [
        None,
        "",
        "NA",
        "x",
        "7",
        "007",
        7,
        7.0,
        1.5,
        "1,5",
        True,
        2**70,
        [],
        ["t1", 2],
        [[1]],
        {"a": 1},
    ]
    odd += [
        "13/02/2024",
        "01/02/2024",
        "Tue 13/02/2024",
        "Thu 01/02/2024",
        "2024-02-01",
        1706745600,
        1706745600000,
        "t1|t2",
        float("inf"),
    ]
    random, groups = np.random.default_rng(0), {}
    for number in range(400):
        own = [dict(rows[i]) for i in random.integers(len(rows), size=random.integers(1, 3))]
        own[-1][random.choice(list(own[-1]))] = odd[number % len(odd)]
        if number % 9 == 0:
            del own[0][random.choice(list(own[0]))]
        with contextlib.suppress(Refusal):  # It is in no batch then.
            groups.setdefault(ranking.group_of(own) or number, []).append(own)
    assert max(map(len, groups.values())) > 200
    for parts in groups.values():
        for part, found in zip(parts, answered(ranking.predict, parts), strict=True):
            (alone,) = answered(ranking.predict, [part])
            if isinstance(alone, Exception):
                assert (type(found), str(found)) == (type(alone), str(alone))
                assert isinstance(alone, jagrec.support.errors.InputError)
            else:
                np.testing.assert_allclose(found[0], alone[0], atol=1e-5)


def test_lists_are_those_of_the_predictor(lister):
    server, predictor = lister
    wanted = predictor.recommend([USER], top=6)["item"].to_pylist()
    allowed = [wanted[4], "i90", wanted[1], "unheard of"]
    with pytest.warns(UserWarning, match="does not know"):
        among = predictor.recommend([USER], items=allowed)
    cases = [
        ({"user": USER, "top": 6}, predictor.recommend([USER], top=6)),
        ({"user": "nobody"}, predictor.recommend(["nobody"])),
        (
            {"history": ["i3", "i7"], "seen": "exclude"},
            predictor.recommend(histories=[["i3", "i7"]], seen="exclude"),
        ),
        ({"user": USER, "items": allowed}, among),
    ]
    for body, table in cases:
        found = server.ask("/recommend", body).body
        assert (found["items"], found["source"]) == (
            table["item"].to_pylist(),
            table["source"][0].as_py(),
        )
        assert found["scores"] == pytest.approx(table["score"].to_pylist(), abs=1e-5)
    found = server.ask("/recommend", {"user": USER, "top": 4, "exclude": [*wanted[:3:2], "x"]}).body
    assert found["items"] == [wanted[1], *wanted[3:]]
    similar = server.ask("/similar", {"item": "i3", "top": 4}).body
    assert similar["items"] == predictor.similar(["i3"], top=4)["similar"].to_pylist()
    assert server.ask("/items?q=BOLD").body["titles"] == [ODD_TITLE]
    refused = [
        ("/similar", {"item": "x"}, 404),
        ("/recommend", {}, 422),
        ("/recommend", {"user": [1]}, 422),
    ]
    refused += [("/recommend", {"user": USER, "top": top}, 422) for top in (0, 1001, "3", 2.5)]
    assert [server.ask(path, body).status for path, body, _ in refused] == [
        one[2] for one in refused
    ]
    assert "unheard of" not in server.log


def test_a_ranker_orders_what_retrieval_finds(both, shop):
    retrieval, ranking = (
        jagrec.Predictor.load(shop / f"{task}-0") for task in ("retrieval", "ranking")
    )
    items = retrieval.recommend([USER], top=20)["item"].to_pylist()
    context = {"user": USER, "when": None, "price": 1.0, "shop": "north", "tags": None}
    scores = ranking.predict([context | {"item": item} for item in items])
    found = both.ask(
        "/recommend", {"user": USER, "top": 5, "context": {"price": 1, "Shop": "north"}}
    ).body
    assert found["items"] == [items[i] for i in np.argsort(-scores)[:5]]
    assert found["scores"] == pytest.approx(sorted(scores, reverse=True)[:5], abs=1e-6)
    assert (found["version"], found["ranker_version"]) == (retrieval.version, ranking.version)
    assert (
        "'price'" in both.ask("/recommend", {"user": USER, "context": {"prise": 1}}).body["error"]
    )


def test_a_history_keeps_its_own_list_unless_the_ranker_is_told_whose_it_is(both, shop):
    retrieval = jagrec.Predictor.load(shop / "retrieval-0")
    for history in [], ["i3", "i7"], ["i90"]:
        found = both.ask("/recommend", {"history": history}).body
        assert found["items"] == retrieval.recommend(histories=[history])["item"].to_pylist()
        assert "ranker_version" not in found
    named = both.ask("/recommend", {"history": ["i3"], "context": {"user": USER}}).body
    assert (len(named["items"]), "ranker_version" in named) == (10, True)
    users = {"name": "user", "shape": [2], "datatype": "BYTES", "data": [USER, "nobody"]}
    reply = both.ask("/v2/models/model/infer", {"inputs": [users]}).body
    assert reply["parameters"] == {"ranker_version": named["ranker_version"]}


def test_lists_of_other_lengths_share_no_search_of_an_index(shop, tmp_path):
    pytest.importorskip("faiss")
    jagrec.Run(shop / "retrieval-0", {}, {}).export(tmp_path / "indexed", index=True)
    requests = [Recommend(user=USER, **more) for more in ({}, {"top": 99}, {"exclude": ["i1"]}, {})]
    for folder, groups in (tmp_path / "indexed", 3), (shop / "retrieval-0", 1):
        retrieval = Retrieval(jagrec.Predictor.load(folder), Metrics())
        assert len(set(map(retrieval.group_of, requests))) == groups


def tensor(name, values, datatype, is_binary):
    return triton.InferInput(name, list(values.shape), datatype).set_data_from_numpy(
        values, is_binary
    )


@pytest.mark.parametrize("is_binary", [True, False])
def test_tritons_client_gets_metadata_and_predictions(scorer, rows, is_binary):
    client = triton.InferenceServerClient(f"127.0.0.1:{scorer.port}")
    assert (client.is_server_live(), client.is_server_ready()) == (True, True)
    assert (client.is_model_ready("clicks"), client.is_model_ready("other")) == (True, False)
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    about, wanted = client.get_model_metadata("clicks"), scorer.ask("/predict", {"rows": rows}).body
    inputs = []
    for one in about["inputs"]:
        values = np.array(
            [row[one["name"]] for row in rows], object if one["datatype"] == "BYTES" else float
        )
        inputs.append(
            tensor(one["name"], values[:, None] if inputs else values, one["datatype"], is_binary)
        )
    options = {"request_id": "7", "model_version": about["versions"][0]}
    outputs = None if is_binary else [triton.InferRequestedOutput("prediction", binary_data=False)]
    result = client.infer(
        "clicks", inputs, outputs=outputs, request_compression_algorithm="gzip", **options
    )
    assert result.as_numpy("prediction").tolist() == wanted["predictions"]
    assert (result.get_response()["id"], result.get_response()["model_version"]) == (
        "7",
        wanted["version"],
    )
    with pytest.raises(
        InferenceServerException, match=f"400.*no column '{about['inputs'][0]['name']}'"
    ):
        client.infer("clicks", inputs[1:])
    client.close()


def test_tritons_client_gets_lists(lister):
    server, predictor = lister
    client = triton.InferenceServerClient(f"127.0.0.1:{server.port}")
    given = {
        "user": np.array([USER, "nobody"], object),
        "history": np.array([["i3", "i7"], ["i9", ""]], object),
    }
    tables = (
        predictor.recommend([USER, "nobody"], top=3),
        predictor.recommend(histories=[["i3", "i7"], ["i9"]], top=3),
    )
    for (name, values), table in zip(given.items(), tables, strict=True):
        result = client.infer("model", [tensor(name, values, "BYTES", True)], parameters={"top": 3})
        assert [item.decode() for item in result.as_numpy("items").flat] == table[
            "item"
        ].to_pylist()
    client.close()


def test_the_schema_has_the_models_columns_and_metrics_count_unknown_ids(scorer, rows):
    document = scorer.ask("/openapi.json").body
    row = document["components"]["schemas"]["Row"]
    assert (sorted(row["required"]), "kind" in row["properties"]) == (sorted(rows[0]), True)
    assert "/recommend" not in document["paths"]
    names = "jagrec_ids_total", "jagrec_unknown_ids_total"
    before = [scorer.metric(name, column="shop") for name in names]
    requests = scorer.metric("jagrec_requests_total", route="/predict", status="200")
    scorer.ask("/predict", {"rows": [rows[0], rows[1] | {"shop": "west"}, rows[2]]})
    ids, unknown = (scorer.metric(name, column="shop") for name in names)
    assert (ids - before[0], unknown - before[1]) == (3, 1)
    assert scorer.metric("jagrec_unknown_id_share", column="shop") == pytest.approx(unknown / ids)
    assert scorer.metric("jagrec_requests_total", route="/predict", status="200") == requests + 1
    assert scorer.metric("jagrec_model_info", version=scorer.ask("/health").body["version"]) == 1
    assert (
        scorer.metric("jagrec_batch_rows_count") > 0 < scorer.metric("jagrec_request_seconds_sum")
    )


@pytest.mark.extended
@pytest.mark.parametrize("examples", [15, pytest.param(500, marks=pytest.mark.slow)])
def test_schemathesis_finds_no_server_error(both, examples, tmp_path):
    if importlib.metadata.version("schemathesis").startswith("3."):
        pytest.skip("the oldest FastAPI allows only Schemathesis 3, which has other options")
    command = [
        sys.executable,
        "-m",
        "schemathesis.cli",
        "run",
        f"{both.url}/openapi.json",
        "--seed",
        "0",
    ]
    command += [
        "--checks",
        "not_a_server_error,response_schema_conformance",
        "--max-examples",
        str(examples),
    ]
    command += ["--phases", "examples,fuzzing" if examples < 100 else "examples,coverage,fuzzing"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr + both.log
    assert both.metric("jagrec_requests_total", route="/predict") >= examples
    assert "error" not in both.log


def test_a_row_needs_its_columns_among_others_too(scorer, rows):
    odd = {("itme" if name == "item" else name): value for name, value in rows[1].items()}
    status, reply, _ = scorer.ask("/predict", {"rows": [rows[0], odd]})
    assert (status, reply["error"].partition(".")[0]) == (422, "row 1 has no column 'item'")
    assert scorer.ask("/predict", {"rows": [rows[0], odd | {"ITEM": None}]}).status == 200
