"""Precisions, loss scaling and compilation."""

import copy
import json
import shutil

import pytest
import torch
import torch._inductor.config

import jagrec as library
from jagrec.comm.communicator import Communicator
from jagrec.modules import precision
from jagrec.training.loss_scaling import FIRST_SCALE, LossScaler
from tests import dlrm, ranks
from tests.commands import jagrec, refusal

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:.*is emulated")


def trained(*arguments):
    result = jagrec("train", *arguments, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def outputs_and_gradients(module, inputs, gradient):
    inputs = inputs.clone().requires_grad_()
    outputs = module(inputs)
    return [outputs, *torch.autograd.grad(outputs, [inputs, *module.parameters()], gradient)]


@pytest.mark.parametrize("has_units", [False, True])
@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_with_or_without_units_it_rounds_as_autocast_does(name, dtype, has_units, monkeypatch):
    monkeypatch.setattr(precision, "has_units", lambda *_: has_units)
    mlp, inputs, gradient = library.MLP(20, [30, 10]), torch.randn(16, 20), torch.randn(16, 10)
    exact = outputs_and_gradients(mlp, inputs, gradient)
    with torch.autocast("cpu", dtype):
        expected = outputs_and_gradients(mlp, inputs, gradient.to(dtype))
    precision.set_precision(mlp, name, CPU)
    found = outputs_and_gradients(mlp, inputs, gradient)
    for mine, theirs, unrounded in zip(found, expected, exact, strict=True):
        assert mine.dtype == torch.float32
        assert (mine == theirs).float().mean() > 0.9  # The order of a sum can tip a rounding.
        assert not torch.equal(mine, unrounded)


def test_bf32_rounds_the_operands_of_all_three_products_and_nothing_else(monkeypatch):
    monkeypatch.setattr(precision, "has_units", lambda *_: False)
    mlp, inputs, gradient = library.MLP(20, [10]), torch.randn(16, 20), torch.randn(16, 10)
    with pytest.warns(library.PerformanceWarning, match="no AMX units"):
        precision.set_precision(mlp, "bf32", CPU)
    weight, bias = mlp.parameters()
    x, w, g = (tensor.bfloat16().float() for tensor in (inputs, weight, gradient))
    outputs = (x @ w.T + bias).relu()
    g = g * (outputs > 0)
    found = outputs_and_gradients(mlp, inputs, gradient)
    torch.testing.assert_close(found[:3], [outputs, g @ w, g.T @ x])
    with precision.Precision("bf32", is_native=True).in_force():
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    assert torch.backends.mkldnn.matmul.fp32_precision != "bf16"


@ranks.on_ranks(2)
def test_an_overflow_on_one_rank_skips_the_step_everywhere_and_others_are_unscaled():
    model, whole = dlrm.build(dlrm.PLACES), dlrm.build()
    before, sparse = copy.deepcopy(whole), model.module.model.sparse_arch
    dense = dict(library.in_backward_optimizer_filter(model.named_parameters()))
    scaler = LossScaler(torch.optim.SGD(dense.values(), 0.1), model, Communicator())

    def step(factor):
        scaler.zero_grad()
        with sparse.register_forward_hook(lambda *given: given[2].register_hook(factor) and None):
            (model(dlrm.batches_at(0)[ranks.rank()])[0] * scaler.scale).backward()
        scaler.step()

    step(lambda gradient: gradient + [0, torch.inf][ranks.rank()])
    assert scaler.state() == {"scale": FIRST_SCALE / 2, "clean_steps": 0, "skipped_steps": 1}
    dlrm.assert_alike(model, before, tolerance=0)
    step(lambda gradient: gradient)
    dlrm.step(whole, dlrm.optimizer_of(whole), dlrm.batches_at(0))
    dlrm.assert_alike(model, whole)


@pytest.mark.slow
def test_on_criteo_each_precision_ends_near_fp32(tmp_path, real_data):
    settings = [real_data / "criteo-kaggle/train.txt", "--epochs", 1, "--model", "dlrm"]
    found = {
        name: trained(*settings, "--precision", name, "--out", tmp_path / name)["auc"]
        for name in ("fp32", "bf32", "bf16", "fp16")
    }
    assert len({found[name] for name in ("fp32", "bf16", "fp16")}) == 3
    # With bfloat16 units, torch 2.11 leaves products this small in float32.
    assert found["bf32"] != found["fp32"] or torch.__version__ < (2, 12)
    assert found == pytest.approx(dict.fromkeys(found, found["fp32"]), abs=0.003)


def test_fp16_with_half_tables_resumes_exactly_and_its_model_loads(tmp_path, clicks, monkeypatch):
    monkeypatch.setattr("jagrec.training.loss_scaling.FIRST_SCALE", 2.0**30)
    settings = [clicks, "--precision", "fp16", "--table-dtype", "bf16", "--patience", 0]
    unbroken = trained(*settings, "--epochs", 2, "--out", tmp_path / "a")
    trained(*settings, "--epochs", 1, "--out", tmp_path / "b")
    resumed = trained("--resume", "--epochs", 2, "--out", tmp_path / "b")
    assert resumed["loss_scaling"] == unbroken["loss_scaling"]
    assert 0 < resumed["loss_scaling"]["skipped_steps"] < 20
    assert [r["auc"] for r in resumed["history"]] == [r["auc"] for r in unbroken["history"]]
    network = library.Predictor.load(tmp_path / "b")._model.network
    assert {p.dtype for p in network.tables.parameters()} == {torch.bfloat16}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor_gives_the_same_run(tmp_path, clicks, monkeypatch):
    torch.compiler.reset()
    settings = [clicks, "--epochs", 1, "--batch-size", 250]
    expected = trained(*settings, "--out", tmp_path / "eager")
    # Probing for vector instructions, and their headers, would take a minute.
    quick = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
    with torch._inductor.config.patch(quick), torch._dynamo.config.patch(error_on_recompile=True):
        found = trained(*settings, "--compile", "--out", tmp_path / "compiled")
    assert torch._dynamo.utils.counters["inductor"]
    assert found["log_loss"] == pytest.approx(expected["log_loss"], abs=1e-5)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "needs the C++ compiler" in refusal(
        "train", clicks, "--compile", "--out", tmp_path / "c"
    )
