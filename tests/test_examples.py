import importlib
import os
import random
import re
import runpy
import subprocess
import sys

import pytest
import torch

import jagrec
from tests.commands import ROOT
from tests.compat.test_scripts import TORCHRUN, run

EXAMPLES = ROOT / "examples"


def here(name, *arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    monkeypatch.setattr("jagrec.tune_process", lambda: None)  # Other tests share the process.
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


@pytest.fixture
def example(monkeypatch, capsys):
    return lambda *arguments: here(*arguments, monkeypatch=monkeypatch, capsys=capsys)


def numbers(before, text):
    return [float(found) for found in re.findall(rf"{before} ([\d.]+\d)", text)]


@pytest.mark.slow
def test_the_sharded_dlrm_learns_under_torchx(tmp_path):
    launch = ["-m", "torchx.cli.main", "run", "-s", "local_cwd", "dist.ddp", "-j", "1x2"]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, *launch, "--script", EXAMPLES / "sharded_dlrm.py"],
        cwd=tmp_path,
        env={**os.environ, "PATH": path, "TMPDIR": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert numbers("AUC", done.stdout + done.stderr)[0] > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("library", ["lightning", "accelerate"])
def test_a_trainer_resumes_on_other_ranks_like_a_plain_loop(tmp_path, library, monkeypatch):
    def loss(epochs, ranks):
        script = [EXAMPLES / f"with_{library}.py", tmp_path / "run", epochs]
        launch = [*TORCHRUN[:-1], ranks, *script] if library == "accelerate" else [*script, ranks]
        done = run(*launch, cwd=tmp_path)
        assert done.returncode == 0, done.stderr[-3000:]
        return numbers("loss", done.stdout)[-1]

    monkeypatch.syspath_prepend(EXAMPLES)
    toy = importlib.import_module("toy_dlrm")
    model, expected = jagrec.DistributedModelParallel(toy.make_dlrm()), []
    optimizer = torch.optim.Adam(
        dict(jagrec.in_backward_optimizer_filter(model.named_parameters())).values(), lr=0.01
    )
    for samples in list(toy.make_loader(toy.BATCH_SIZE)) * 3:
        optimizer.zero_grad()
        (found := model(toy.to_batch(*samples))[0]).backward()
        optimizer.step()
        expected.append(found.item())
    found = [
        loss(n if library == "lightning" else 1, ranks) for n, ranks in enumerate((2, 1, 2), 1)
    ]
    assert found == pytest.approx(torch.tensor(expected).view(3, -1).mean(1).tolist(), abs=1e-4)


def test_two_towers_find_the_movies_of_a_users_taste(example, tmp_path):
    draw = random.Random(0)
    lines = ["userId,movieId,rating,timestamp"] + [
        f"{user},{10 * movie + user % 10},4.0,{time}"
        for user in range(300)
        for time, movie in enumerate(draw.sample(range(60), 20))
    ]
    (tmp_path / "ratings.csv").write_text("\n".join(lines))
    towers, popular = numbers("HR@100", example("two_tower.py", tmp_path / "ratings.csv"))
    assert towers > 0.9
    assert popular < 0.3


@pytest.mark.slow
def test_two_towers_beat_popularity_on_movielens(example, real_data):
    ratings = real_data / "ml-latest-small/ratings.csv"
    towers, popular = numbers("HR@100", example("two_tower.py", ratings))
    assert towers > popular


@pytest.mark.parametrize("model", ["sasrec", "bert4rec"])
@pytest.mark.extended
def test_the_next_item_of_a_cycle_is_learned(example, tmp_path, model):
    histories = [[user, *((user + i) % 200 for i in range(6))] for user in range(512)]
    (tmp_path / "users.txt").write_text("\n".join(" ".join(map(str, h)) for h in histories))
    out = example("next_item.py", tmp_path / "users.txt", "--model", model, "--epochs", 15)
    assert numbers("HR@10", out)[0] > 0.5  # By chance, 0.05.


def test_pretrained_rows_stay_until_they_are_thawed(example):
    out = example("pretrained.py")
    assert re.findall(r"(\d+) rows moved", out) == ["0", "2000"]
    frozen, tuned = numbers("loss", out)
    assert tuned < frozen < 0.5


def test_the_scripted_q_network_takes_the_best_action(example, tmp_path):
    assert numbers("action in", example("q_network.py", tmp_path / "q.pt"))[0] >= 95


@pytest.mark.slow
def test_a_model_of_ones_own_learns_and_two_ranks_equal_one_process(example, tmp_path, monkeypatch):
    assert len((EXAMPLES / "own_model.py").read_text().splitlines()) < 60
    monkeypatch.chdir(tmp_path)
    out = example("own_model.py")
    assert numbers("accuracy", out)[0] > 0.7
    assert numbers("at most", out)[0] < 0.01
    one, two = (numbers("log loss", example("own_model.py", nproc, 0)) for nproc in (1, 2))
    assert one == pytest.approx(two, abs=1e-4)
