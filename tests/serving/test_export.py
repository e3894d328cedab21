import csv
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pyarrow import parquet
from safetensors.torch import load_file

from jagrec import Predictor
from jagrec.serving import formats, portable
from tests.commands import jagrec, refusal, snapshot


def make_rows(count, seed):
    dice = random.Random(seed)
    return [
        {
            "user": f"u{dice.randrange(30 + 20 * seed)}",
            "item": str(dice.randrange(-5, 20 + 20 * seed)),
            "tags": "|".join(dice.sample("abcdefghijklmnop", dice.randrange(3 + 9 * seed))),
            "price": dice.choice(["", f"{dice.gauss(0, 50 + 99 * seed):.2f}"]),
            "when": f"2024-03-{dice.randrange(1, 29):02d} {dice.randrange(24):02d}:30:00",
            "label": str(int(dice.random() < 0.4)),
        }
        for _ in range(count)
    ]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("runs"), make_rows(400, 0)
    with (folder / "rows.csv").open("w") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    (folder / "small.yaml").write_text("embedding_dim: 10\ntop_layers: [8]\nstart: random")
    kinds = ["--categorical", "user,item", "--multi-valued", "tags", "--time", "when"]
    shared = [folder / "rows.csv", *kinds, "--config", folder / "small.yaml", "--epochs", 1]
    for name, flags in {
        "vocabulary": ["--unknown-rows", 3],
        "mpzch": ["--id-map", "mpzch", "--table-rows", 300, "--model", "dlrm_dcn"],
        "mch": ["--id-map", "mch", "--table-rows", 20, "--task", "regression"],
        "hash": ["--id-map", "hash", "--table-rows", 20],
        "deepfm": ["--model", "deepfm"],
        "projection": ["--model", "dlrm_projection"],
    }.items():
        result = jagrec("train", *shared, *flags, "--out", folder / name)
        assert result.status == 0, result.err
    return folder


def exported(source, out, *flags):
    result = jagrec("export", source, "--out", out, "--json", *flags)
    assert result.status == 0, result.err
    return json.loads(result.out)


@pytest.mark.extended
def test_every_format_scores_raw_rows_in_a_process_with_no_jagrec(runs, tmp_path, monkeypatch):
    onnx = pytest.importorskip("onnx")
    cases = [
        *(("vocabulary", "onnx", "int8"), ("mpzch", "onnx", "int4")),
        *(("mpzch", "pt2", "int8"), ("hash", "torchscript", "int2")),
        *(("mch", "torchscript", "fp16"), ("vocabulary", "torchscript", "fp32")),
        *(("deepfm", "onnx", "fp32"), ("projection", "torchscript", "int8")),
    ]
    rows, expected = make_rows(60, 1), []
    batches = [rows[:1], [row | {"tags": ""} for row in rows[1:3]], rows[3:]]
    for i, (run, form, dtype) in enumerate(cases):
        monkeypatch.setattr(formats, "MOST_EMBEDDED_BYTES", 0 if i == 1 else 1 << 30)
        exported(runs / run, tmp_path / str(i), "--format", form, "--dtype", dtype)
        exported(runs / run, tmp_path / "model", "--dtype", dtype, "--overwrite")
        expected.append(
            Predictor.load(tmp_path / "model").predict([row for b in batches for row in b])
        )
    jobs = {"folders": [str(tmp_path / str(i)) for i in range(len(cases))], "batches": batches}
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    command = [sys.executable, "-P", Path(__file__).with_name("outside.py"), tmp_path / "jobs.json"]
    served = subprocess.run(command, capture_output=True, text=True, check=False)
    assert served.returncode == 0, served.stderr
    for found, wanted in zip(json.loads(served.stdout), expected, strict=True):
        np.testing.assert_allclose(found["predictions"], wanted, atol=1e-5)
        assert found["refused"] == 4
        assert wanted.std() > 1e-3

    assert (tmp_path / "1/model.onnx.data").exists()
    graph = onnx.load(tmp_path / "0/model.onnx").graph
    assert not {node.op_type for node in graph.node} & {"Loop", "Scan", "If"}
    assert {t.data_type for t in graph.initializer if t.name.endswith(".table")} == {
        onnx.TensorProto.UINT8
    }


def test_a_quantized_model_is_smaller_mapped_from_its_file_and_reports_its_loss(runs, tmp_path):
    found = exported(runs / "vocabulary", tmp_path / "a", "--dtype", "int8")
    assert found["table_bytes"] / found["source_table_bytes"] == (10 + 4) / 40
    assert found["largest_difference_by_format"] == 0 < found["largest_difference"] < 0.01
    assert found["files"] == {p.name: p.stat().st_size for p in (tmp_path / "a").iterdir()}
    network = Predictor.load(tmp_path / "a")._model.network
    if sys.platform == "linux":
        lines = [
            s for s in Path("/proc/self/maps").read_text().splitlines() if f"{tmp_path}/a/" in s
        ]
        spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
        assert all(any(p.data_ptr() in span for span in spans) for p in network.parameters())
    assert exported(tmp_path / "a", tmp_path / "b")["largest_difference"] == 0
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")
    assert "INT8 already" in refusal(
        "export", tmp_path / "a", "--out", tmp_path / "c", "--dtype", "int4"
    )


@pytest.mark.slow
def test_on_criteo_int8_loses_at_most_a_thousandth_of_auc(tmp_path, real_data):
    lines = (real_data / "criteo-kaggle/train.txt").read_text().splitlines(keepends=True)
    train, test = tmp_path / "train.txt", tmp_path / "test.txt"
    train.write_text("".join(lines[:-7600]))
    test.write_text("".join(lines[-7600:]))
    jagrec("train", train, "--epochs", 1, "--out", tmp_path / "run")
    exported(tmp_path / "run", tmp_path / "int8", "--dtype", "int8")
    before, after = (
        json.loads(jagrec("evaluate", tmp_path / name, test, "--json").out)["auc"]
        for name in ("run", "int8")
    )
    assert before != after >= before - 0.001


@pytest.mark.parametrize("run", ["vocabulary", "mpzch", "mch"])
def test_vectors_come_with_their_raw_ids(runs, tmp_path, run):
    exported(runs / run, tmp_path / "v", "--format", "parquet", "--table", "Item")
    found = parquet.read_table(tmp_path / "v/vectors-item.parquet").to_pydict()
    model = Predictor.load(runs / run)._model
    rows = [make_rows(1, 0)[0] | {"item": raw} for raw in found["id"]]
    seen = []
    with model.network.sparse_arch.register_forward_hook(lambda *given: seen.append(given[2])):
        Predictor(model).predict(rows)
    assert len(rows) > 10
    assert torch.equal(seen[0][:, model.batcher.keys.index("item")], torch.tensor(found["vector"]))


def test_nothing_is_lost_and_what_is_not_supported_is_named(runs, tmp_path, monkeypatch):
    run, out = shutil.copytree(runs / "hash", tmp_path / "run"), tmp_path / "out"
    exported(run, out)
    exported(run, tmp_path / "script", "--format", "torchscript")
    (theirs := tmp_path / "theirs").mkdir()
    (theirs / "model.json").write_text('{"format": "layers-model"}')
    (theirs / "model.pt").write_text("weights")
    out.chmod(0o700)
    mode = out.stat().st_mode
    exported(run, out, "--overwrite")
    assert out.stat().st_mode == mode
    before = snapshot(tmp_path)
    assert "which is no export" in refusal("export", run, "--out", theirs, "--overwrite")
    predict = ["predict", run, runs / "rows.csv", "--out"]
    assert "part of a run or a model" in refusal(*predict, tmp_path / "script/ids-0.parquet")
    assert "not .parquet.gz" in refusal(*predict, tmp_path / "scores.parquet.gz")
    assert "a torchscript export" in refusal("predict", tmp_path / "script", runs / "rows.csv")
    assert "cannot stand in" in refusal("export", run, "--out", out, "--format", "pt2")
    out = tmp_path / "script"
    for flags, message in [
        (["--format", "onnx", "--dtype", "bf16"], "--format onnx with --dtype bf16"),
        (["--format", "parquet"], "its rows are hashed"),
        (["--format", "parquet", "--table", "items"], "Did you mean 'item'"),
        (["--table", "item"], "--table is for --format parquet"),
    ]:
        assert message in refusal("export", run, "--out", out, "--overwrite", *flags)
    assert "Pass --overwrite" in refusal("export", run, "--out", out)
    assert "the model itself" in refusal("export", run, "--out", run / "model", "--overwrite")
    assert "a run's own model" in refusal("export", out, "--out", run / "model", "--overwrite")
    assert "which is no export" in refusal("export", out, "--out", run, "--overwrite")
    monkeypatch.setattr(portable, "pools_by_mean", lambda _: False)
    flags = ["--format", "torchscript", "--overwrite"]
    assert "nothing was written" in refusal("export", run, "--out", out, *flags)
    assert snapshot(tmp_path) == before


def test_a_model_holds_no_pickle(runs, monkeypatch):
    for name in "pickle.loads", "pickle.load", "pickle.Unpickler", "torch.load":
        monkeypatch.setattr(name, None)
    assert len(Predictor.load(runs / "mch").predict(make_rows(2, 0))) == 2
    assert load_file(runs / "mch/model/tensors.safetensors")
