"""A new task is its own classes and an entry in TASKS, and changes nothing else."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

from jagrec.tasks import built_in
from jagrec.tasks.interfaces import BuiltInTask, SavedModel
from tests.commands import jagrec, refusal


def numbers_in(path):
    return torch.tensor([float(line) for line in path.read_text().split()])


@dataclass
class SavedMean(SavedModel):
    network: nn.Module
    table_dtype, trained_on_generated_data, titles = "fp32", False, {"error": "Squared error"}

    @classmethod
    def from_stored(cls, metadata, tensors, factory, earlier=None):
        return cls(nn.Linear(1, 1, bias=False))

    def check_loaded(self, tensors):
        pass

    def evaluate(self, sources, options, seen):
        values = numbers_in(sources[0].paths[0])
        return {"error": (values - self.network.weight).square().mean().item(), "rows": len(values)}


class Mean(BuiltInTask):
    saved_model = SavedMean

    def __init__(self, values):
        self.values = values

    @classmethod
    def applies_to(cls, config):
        return config.data[0].endswith(".numbers")

    @classmethod
    def from_files(cls, config, report, factory, fingerprint):
        return cls(numbers_in(Path(config.data[0])))

    @classmethod
    def from_prepared(cls, folder, names, config, factory):
        raise NotImplementedError

    def settings(self):
        return {}

    def build_model(self, config):
        return nn.Linear(1, 1, bias=False)

    def num_samples(self, part):
        return len(self.values)

    def batch(self, part, indices):
        return self.values[indices]

    def loss(self, model, batch):
        return (model.weight[0] - batch).square()

    def to_stored(self, model):
        return {"task": "mean"}, {}


def test_the_commands_train_and_evaluate_a_task_that_is_only_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(built_in, "TASKS", {"mean": Mean, **built_in.TASKS})
    data, run = tmp_path / "a.numbers", tmp_path / "run"
    data.write_text("1\n3\n" * 8)
    assert jagrec("train", data, "--out", run, "--optimizer", "sgd", "--lr", 0.4).status == 0
    found = json.loads(jagrec("evaluate", run, data, "--json").out)
    assert found["error"] == pytest.approx(numbers_in(data).var(correction=0).item(), abs=1e-3)
    assert "Squared error" in jagrec("evaluate", run, data).out
    assert "does not score rows" in refusal("predict", run, data)
    assert "only a ranking or a retrieval" in refusal("export", run, "--out", tmp_path / "export")
