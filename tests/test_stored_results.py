"""Plans, sharded checkpoints and exports that an earlier release stored open, with their values."""

import csv
import gzip
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from pyarrow import parquet
from safetensors.torch import load_file

from jagrec import ShardingPlan, load_checkpoint
from tests import stored_sharding as job
from tests.commands import ROOT, jagrec
from tests.crashes import visible
from tests.ranks import on_ranks

STORED = ROOT / "tests/fixtures/format-1"


def check_resumes_like_plain_torch(plan):
    """The steps after the checkpoint also depend on all of the optimizers' state."""
    twin = job.started(is_plain_torch=True)
    optimizers = [
        torch.optim.Adagrad(twin.tables.parameters(), lr=0.1),
        torch.optim.Adam(twin.top.parameters(), lr=0.01),
    ]
    job.train(twin, optimizers, range(job.STEPS))
    model, optimizer = job.sharded(job.Model(is_plain_torch=False), plan)
    load_checkpoint(STORED / "sharded-checkpoint", model, optimizer)
    for step in range(job.STEPS, job.STEPS + 3):
        torch.testing.assert_close(model(step), twin(step), rtol=1e-4, atol=1e-5)
        job.train(model, [optimizer], [step])
        job.train(twin, optimizers, [step])
    return model, twin


def test_a_sharded_checkpoint_resumes_in_one_process():
    plan = ShardingPlan({"tables": dict.fromkeys(job.PLACES, "table_wise")})
    model, twin = check_resumes_like_plain_torch(plan)
    found = model.state_dict()
    for name, weight in twin.state_dict().items():
        value = found[name.replace("tables.", "tables.embedding_bags.")]
        value = value.full_tensor() if hasattr(value, "full_tensor") else value
        torch.testing.assert_close(value, weight, rtol=1e-4, atol=1e-5)


@on_ranks(2)
def test_a_sharded_checkpoint_resumes_under_its_stored_plan():
    check_resumes_like_plain_torch(ShardingPlan.load(STORED / "plan.json"))


def test_a_plan_keeps_every_place():
    plan = ShardingPlan.load(STORED / "plan.json")
    assert plan.to_json() == ShardingPlan({"tables": job.PLACES}, world_size=2).to_json()
    places = plan.get_plan_for_module("tables")
    assert (plan.world_size, places["whole"].ranks, places["grid"].ranks) == (2, [1], [0, 1, 1, 0])


@pytest.mark.extended
def test_exported_graphs_give_the_stored_predictions_without_jagrec(tmp_path):
    pytest.importorskip("onnxruntime")
    # PyTorch does not promise to read a pt2 of a later version.
    forms = ["onnx", "pt2"] if torch.__version__ >= "2.13" else ["onnx"]
    with gzip.open(STORED / "generated.csv.gz", "rt", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    jobs = {"folders": [str(STORED / f"export-{form}") for form in forms], "batches": [rows]}
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    command = [sys.executable, "-P", ROOT / "tests/serving/outside.py", tmp_path / "jobs.json"]
    served = subprocess.run(command, capture_output=True, text=True, check=False)
    assert served.returncode == 0, served.stderr
    expected = np.loadtxt(STORED / "predictions.csv", skiprows=1)
    found = [result["predictions"] for result in json.loads(served.stdout)]
    np.testing.assert_allclose(found, [expected] * len(forms), atol=1e-5)


def test_exported_vectors_are_the_models_rows():
    tensors = load_file(STORED / "run/model/tensors.safetensors")
    names = json.loads((STORED / "export-parquet/export.json").read_text())["vectors"]
    assert sorted(names) == ["city", "item", "tags", "user"]
    for column, name in names.items():
        vectors = parquet.read_table(STORED / "export-parquet" / name).to_pydict()
        (table,) = [value for key, value in tensors.items() if key.endswith(f".{column}.weight")]
        assert vectors["row"] == list(range(1, len(table)))
        assert torch.equal(torch.tensor(vectors["vector"]), table[1:])


@pytest.mark.parametrize("form", ["onnx", "pt2", "parquet"])
def test_every_file_of_a_stored_export_is_known_to_be_replaceable(tmp_path, form):
    out = shutil.copytree(STORED / f"export-{form}", tmp_path / "out")
    assert jagrec("export", STORED / "run", "--out", out, "--overwrite").status == 0
    assert sorted(visible(out)) == ["model.json", "tensors.safetensors"]
