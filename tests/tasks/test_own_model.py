"""A user's own nn.Module, from training to exports."""

import json
import signal
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from pyarrow import parquet
from sklearn.metrics import log_loss
from torch import nn

import jagrec as library
from jagrec import Predictor, Trainer
from tests import ranks
from tests.commands import jagrec, refusal, snapshot
from tests.own_models import SETTINGS, Lambda, Plain, WideAndDeep, log, without_dropout

NAME = "tests.own_models:WideAndDeep"


@pytest.fixture(scope="module")
def run():
    return library.train(log(), model=WideAndDeep, refit=False, **SETTINGS)


def test_the_metrics_are_those_of_the_saved_model_with_no_dropout(run):
    held_out = log()[-run.metrics["valid_rows"] :]
    scores = run.predictor.predict(held_out)
    assert run.metrics["log_loss"] == pytest.approx(log_loss(held_out["y"], scores), abs=1e-5)
    assert run.metrics["log_loss"] < run.metrics["baselines"]["mean_label"]["log_loss"] - 0.05
    one_by_one = [run.predictor.predict([row])[0] for row in held_out[:5].to_pylist()]
    np.testing.assert_allclose(one_by_one, scores[:5], atol=1e-6)


def test_batch_norm_has_the_statistics_of_the_averaged_weights(run):
    seen, network = [], run.predictor._model.network
    with network.norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        run.predictor.predict(log()[: run.metrics["train_rows"]])
    torch.testing.assert_close(network.norm.running_mean, seen[0].mean(0))
    torch.testing.assert_close(network.norm.running_var, seen[0].var(0))


def test_a_resumed_run_draws_the_same_dropout_and_the_callers_numbers_stay(
    run, tmp_path, monkeypatch
):
    def stopping(trainer, train_step=Trainer.train_step):
        train_step(trainer)
        if trainer.progress.step == 5:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Trainer, "train_step", stopping)
    with pytest.raises(KeyboardInterrupt, match="after step 5"):
        library.train(log(), model=WideAndDeep, refit=False, out=tmp_path, **SETTINGS)
    state = torch.manual_seed(7).get_state()
    with pytest.raises(ValueError, match="imports no code that only a folder names"):
        library.train(log(), out=tmp_path, resume=True)
    assert library.train(log(), model=WideAndDeep, out=tmp_path, resume=True).predictor
    assert snapshot(tmp_path / "model") == snapshot(run.path / "model")
    assert torch.equal(torch.get_rng_state(), state)


def train_without_dropout(out):
    with mock.patch("jagrec.training.trainer.render_report", return_value=""):
        run = library.train(log(), model=without_dropout, sharding="row_wise", out=out, **SETTINGS)
    return run.metrics["ranks"], run.predictor.predict(log())


def test_two_ranks_train_like_one_process_batch_norm_included(tmp_path):
    _, expected = train_without_dropout(None)
    for size, scores in ranks.run(2, train_without_dropout, tmp_path):
        assert size == 2
        np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_the_commands_take_its_name_and_never_import_what_only_the_folder_names(
    run, tmp_path, monkeypatch
):
    (tmp_path / "mine.py").write_text("from tests.own_models import WideAndDeep as make\n")
    parquet.write_table(log(), tmp_path / "log.parquet")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    flags = ["--label", "y", "--categorical", "user,item", "--epochs", 2, "--batch-size", 64]
    result = jagrec(
        "train", "log.parquet", *flags, "--no-refit", "--model", "mine:make", "--out", "a"
    )
    assert result.status == 0, result.err
    del sys.modules["mine"]
    for command in (
        ["predict", "a", "log.parquet"],
        ["evaluate", "a", "log.parquet"],
        ["export", "a", "--out", "b"],
        ["train", "--out", "a", "--resume"],
    ):
        assert "mine:make" in refusal(*command)
        assert "mine" not in sys.modules
    assert "each_tag" in jagrec("plan", "a").out
    scores = jagrec("predict", "a", "log.parquet", "--model", "mine:make").out.split()[1:]
    np.testing.assert_allclose(np.float32(scores), run.predictor.predict(log()), atol=1e-6)
    evaluated = jagrec("evaluate", "a", "log.parquet", "--model", "mine:make", "--json")
    assert json.loads(evaluated.out)["auc"] > 0.7
    assert "cannot be imported" in refusal("predict", "a", "log.parquet", "--model", "mine:other")


def test_a_factory_that_has_changed_is_refused(run):
    class Edited(WideAndDeep):
        def forward(self, dense, sparse):
            return super().forward(dense * 2, sparse)

    with pytest.raises(ValueError, match="other predictions than when it was saved"):
        Predictor.load(run.path, model=Edited)
    with pytest.raises(ValueError, match="builds another model"):
        Predictor.load(run.path, model=lambda features: Lambda(features, torch.neg))


@pytest.mark.parametrize(
    "form",
    [
        "safetensors",
        *(pytest.param(f, marks=pytest.mark.extended) for f in ("pt2", "torchscript", "onnx")),
    ],
)
def test_it_exports_as_int8(run, tmp_path, form):
    found = run.export(tmp_path, dtype="int8", format=form)
    assert found["table_bytes"] / found["source_table_bytes"] == (16 + 4) / 64
    assert found["largest_difference_by_format"] < 1e-5 < found["largest_difference"] < 0.02
    if form == "safetensors":
        scores = Predictor.load(tmp_path, model=NAME).predict(log())
        np.testing.assert_allclose(scores, run.predictor.predict(log()), atol=0.02)


@pytest.mark.filterwarnings("ignore:.*is emulated")
def test_id_maps_and_loss_scaling_serve_every_collection(tmp_path):
    class WithMlp(WideAndDeep):
        def __init__(self, features):
            super().__init__(features)
            self.hidden = library.MLP(self.hidden.in_features, [8])

    settings = {"id_map": "mpzch", "table_rows": 100, "precision": "fp16", **SETTINGS}
    run = library.train(log(), model=WithMlp, **settings)
    assert run.metrics["auc"] > 0.7
    assert len(run.metrics["id_maps"]) == 7
    run.export(tmp_path, format="parquet")
    files = json.loads((tmp_path / "export.json").read_text())["vectors"]
    assert len(files) == 7
    deep, wide = (parquet.read_table(tmp_path / files[f"item@{c}.item"]) for c in ("deep", "wide"))
    assert sorted(deep["id"].to_pylist()) == sorted(wide["id"].to_pylist()) == [*range(12)]
    assert deep["vector"] != wide["vector"]


@pytest.mark.parametrize(
    "form", ["safetensors", *(pytest.param(f, marks=pytest.mark.extended) for f in ("pt2", "onnx"))]
)
def test_a_model_with_no_collection_scores_one_row_and_exports(tmp_path, form):
    run = library.train(log(), model=Plain, **SETTINGS)
    assert run.predictor.predict(log()[:1]) == pytest.approx(run.predictor.predict(log())[:1])
    assert run.export(tmp_path, format=form)["largest_difference"] < 1e-5
    assert "nothing to plan" in refusal("plan", run.path)


def test_a_model_that_reads_a_tables_weight_exports_only_as_it_is(tmp_path):
    class Tied(WideAndDeep):
        def forward(self, dense, sparse):
            return (
                super().forward(dense, sparse)
                + self.deep.embedding_bags["item"].weight.detach()[0, 0]
            )

    run = library.train(log(), model=Tied, **SETTINGS)
    assert run.export(tmp_path / "a")["largest_difference"] == 0
    with pytest.raises(ValueError, match="reads 'embedding_bags' of a collection"):
        run.export(tmp_path / "b", dtype="int8")


class Counting(Lambda):
    def __init__(self, features):
        super().__init__(features, lambda x: x)
        self.steps = 0

    def forward(self, dense, sparse):
        self.steps += self.training
        return super().forward(dense, sparse) * min(self.steps / 5, 1)


def with_hidden_layer(features):
    layers = [nn.Linear(1, 1)]
    return Lambda(features, lambda x: layers[0](x))


def with_lazy_layer(features):
    return Lambda(features, nn.LazyLinear(1))


def initialised_on_meta(features):
    model = WideAndDeep(features)
    nn.init.zeros_(model.wide.embedding_bags["item"].weight)
    return model


@pytest.mark.extended
def test_a_branch_on_values_is_not_exported_as_one_of_its_sides(tmp_path):
    def make(features):
        return Lambda(features, lambda x: x if x.max() < 99 else -x)

    run = library.train(log(), model=make, **SETTINGS)
    with pytest.raises(ValueError, match="must not branch"):
        run.export(tmp_path / "script", format="torchscript")
    with pytest.raises(ValueError, match="no embedding collection"):
        run.export(tmp_path / "int8", dtype="int8")


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda f: Lambda(f, lambda x: x.sigmoid().squeeze(1)), {}, "has to return logits"),
        (lambda f: Lambda(f, lambda x: x.expand(-1, 2).softmax(1)[:, 1]), {}, "return logits"),
        (lambda f: Lambda(f, lambda x: x.sigmoid().clamp(0.1, 0.9)), {}, "return logits"),
        (lambda f: Lambda(f, nn.functional.dropout), {}, "differently after saving and loading"),
        (Counting, {}, "differently after saving and loading"),
        (with_hidden_layer, {}, "differently after saving and loading"),
        (with_lazy_layer, {}, "'function.weight' belongs to a lazy layer"),
        (initialised_on_meta, {}, "'item' was initialised on the meta device"),
        (lambda f: Lambda(f, lambda x: x.expand(-1, 2)), {}, r"\[64, 2\] for 64 samples"),
        (lambda f: Lambda(f, lambda x: (x, x)), {}, "returned a tuple"),
        (lambda f: None, {}, "returned a NoneType"),
        (WideAndDeep, {"precision": "bf16"}, "the model has none"),
        (WideAndDeep, {"table_dtype": "fp16"}, "table 'each_tag' is FP32"),
        (WideAndDeep, {"start": "additive"}, "no additive start"),
        (nn.Linear(1, 1), {}, "Pass a function that builds it"),
    ],
)
def test_a_model_that_cannot_work_is_refused(make, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        library.train(log(), model=make, **SETTINGS, **settings)
