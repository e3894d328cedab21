"""The Trainer, on a task that jagrec knows nothing of."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import jagrec
from jagrec.data import order


class Pairs(jagrec.Task):
    """Regress a score on the product of two ids' vectors."""

    def __init__(self, has_bias=True):
        random = torch.Generator().manual_seed(0)
        self.ids = torch.randint(10, (2, 300), generator=random)
        self.scores, self.has_bias = (self.ids[0] % 2 + self.ids[1] % 3).float(), has_bias

    def build_model(self, config):
        tables = [jagrec.EmbeddingBagConfig(10, 16, name) for name in "ab"]
        model = nn.ModuleDict({"tables": jagrec.EmbeddingBagCollection(tables)})
        if self.has_bias:
            model.bias = nn.Parameter(torch.zeros(1))
        self.initial = copy.deepcopy(model)
        return model

    def num_samples(self, part):
        return {"train": 250, "valid": 50}[part]

    def batch(self, part, indices):
        rows = torch.from_numpy(indices) + (250 if part == "valid" else 0)
        ones = torch.ones(2 * len(rows), dtype=torch.int32)
        ids = jagrec.KeyedJaggedTensor(["a", "b"], self.ids[:, rows].flatten(), lengths=ones)
        return {"ids": ids, "scores": self.scores[rows]}

    def loss(self, model, batch):
        vectors = model["tables"](batch["ids"])
        scores = (vectors["a"] * vectors["b"]).sum(1) + getattr(model, "bias", 0)
        return (scores - batch["scores"]).square()

    def metrics_twice(self, predictions):
        mean = torch.cat([losses for _, losses in predictions]).mean()
        return {"loss": mean, "worst": max(losses.max() for _, losses in predictions)}


@pytest.mark.parametrize("has_bias", [True, False])
def test_it_takes_the_steps_of_a_plain_loop_and_keeps_the_averaged_model(tmp_path, has_bias):
    sgd = {"optimizer": "sgd", "table_optimizer": "sgd", "lr": 0.3}
    config = jagrec.TrainConfig(epochs=3, batch_size=50, refit=False, **sgd)
    trainer = jagrec.Trainer(task := Pairs(has_bias), config)
    run = trainer.fit(tmp_path)

    model, average, step = task.initial, torch.zeros(1), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for epoch in range(3):
        for indices in order.batches_of(250, 50, seed=0, epoch=epoch):
            optimizer.zero_grad()
            task.loss(model, task.batch("train", indices)).mean().backward()
            optimizer.step()
            step += 1
            if has_bias:
                average.lerp_(model.bias.detach(), 1 / (1 + step / 10))
    if has_bias:
        model.bias.data = average
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())
    expected = task.loss(model, task.batch("valid", torch.arange(50).numpy())).mean()
    assert run.metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert not any(part.training for part in trainer.model.modules())
    saved = load_file(tmp_path / "model/tensors.safetensors")
    torch.testing.assert_close(saved, {f"weights/{k}": t for k, t in model.state_dict().items()})
    with pytest.raises(ValueError, match="a Task of your own"):
        jagrec.Predictor.load(tmp_path)
    with pytest.raises(RuntimeError, match="trained already"):
        trainer.fit()


def test_a_resumed_run_equals_an_unbroken_one_and_takes_no_other_settings(tmp_path):
    def fit(out=None, resume=False, **settings):
        return jagrec.Trainer(Pairs(), jagrec.TrainConfig(**settings)).fit(out, resume=resume)

    fit(tmp_path, epochs=1)
    with pytest.raises(ValueError, match=r"have lr 0\.002, and the settings have 0\.1"):
        fit(tmp_path, resume=True, epochs=2, lr=0.1)
    unbroken = fit(epochs=2)
    assert fit(tmp_path, resume=True, epochs=2).metrics["loss"] == unbroken.metrics["loss"]
    folder = unbroken.path
    assert (folder / "metrics.json").exists()
    del unbroken
    assert not folder.exists()


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"loss": lambda *a: Pairs.loss(*a).mean()}, "one loss for each sample"),
        ({"loss": lambda *a: Pairs.loss(*a)[::2]}, "gave 25 losses for 50 samples"),
        ({"weights": lambda _, batch: batch["scores"][:, None]}, r"weights are \[50, 1\]"),
        ({"predict": Pairs.loss}, "has to override metrics too"),
        ({"predict": lambda *a: Pairs.loss(*a).sum(), "metrics": Pairs.metrics_twice}, r"\[50, "),
        ({"metrics": lambda *_: {"mse": 1.0}}, r"names the metric 'loss', and returns \['mse'\]"),
    ],
)
def test_a_task_that_breaks_its_contract_is_refused(methods, message):
    with pytest.raises(ValueError, match=message):
        jagrec.Trainer(type("Broken", (Pairs,), methods)(), jagrec.TrainConfig(batch_size=50)).fit()


def test_a_target_needs_an_auc():
    with pytest.raises(ValueError, match="needs the metric 'auc'"):
        jagrec.Trainer(Pairs(), jagrec.TrainConfig(target_auc=0.8)).fit()


def test_metrics_may_be_tensors_from_two_passes_and_a_baseline_may_lack_some():
    class Twice(Pairs):
        quality_metric, metrics = "worst", Pairs.metrics_twice

        def baselines(self):
            return {"zero": {"loss": self.scores.square().mean()}}

    found = jagrec.Trainer(Twice(), jagrec.TrainConfig(epochs=1)).fit().metrics
    assert found["worst"] > found["loss"] > 0
    assert found["baselines"]["zero"]["loss"] == Pairs().scores.square().mean().item()


def test_a_config_is_checked_when_it_is_made_and_takes_its_preset():
    config = jagrec.TrainConfig(preset="kaggle", lr=0.5)
    assert (config.top_layers, config.lr) == ([512, 256], 0.5)
    for settings in {"epochs": 0}, {"epoch": 1}, {"epochs": True}:
        with pytest.raises(ValueError, match="epoch"):
            jagrec.TrainConfig(**settings)
