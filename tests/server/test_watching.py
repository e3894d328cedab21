import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import jagrec
from jagrec.deltas.folder import Delta
from jagrec.server.metrics import Metrics
from jagrec.server.ranking import Ranking
from jagrec.server.retrieval import Retrieval
from jagrec.server.watching import Watcher, written_at
from tests.servers import serving, wait_until

USERS = [f"user-number-{number}" for number in range(0, 160, 4)]


def answers_of(shop, task, rows):
    """By version, what each request has to get."""
    found = {}
    for predictor in (jagrec.Predictor.load(shop / f"{task}-{number}") for number in range(4)):
        if task == "ranking":
            found[predictor.version] = predictor.predict(rows[: len(USERS)]).reshape(-1, 1).tolist()
        else:
            scores = predictor.recommend(USERS, top=5)["score"].to_numpy()
            found[predictor.version] = scores.reshape(-1, 5).tolist()
    return found


@pytest.mark.parametrize(
    ("task", "workers"),
    [
        ("ranking", 1),
        pytest.param("retrieval", 1, marks=pytest.mark.slow),
        pytest.param("retrieval", 2, marks=pytest.mark.extended),
        pytest.param("ranking", 2, marks=pytest.mark.slow),
    ],
)
def test_64_clients_get_right_answers_while_versions_change(shop, rows, tmp_path, task, workers):
    wanted, is_done, seen = answers_of(shop, task, rows), threading.Event(), set()
    versions, path = list(wanted), "/predict" if task == "ranking" else "/recommend"

    def client(number):
        with server.connect() as connection:
            for turn in itertools.takewhile(
                lambda _: not is_done.is_set(), itertools.count(number)
            ):
                at, is_bad = turn % len(USERS), number % 10 == 0
                body = {"user": "" if is_bad else USERS[at], "top": 5}
                if task == "ranking":
                    body = {"rows": [rows[at] | ({"price": "cheap"} if is_bad else {})]}
                status, reply, _ = server.ask(path, body, connection=connection)
                assert status == (422 if is_bad else 200), reply
                if not is_bad:
                    found = reply["predictions" if task == "ranking" else "scores"]
                    assert found == pytest.approx(wanted[reply["version"]][at], abs=1e-4)
                    seen.add(reply["version"])

    def publish(source, name, version):
        shutil.copytree(source, tmp_path / name)
        wait_until(lambda: version in seen or any(one.done() for one in clients))

    arguments = shop / f"{task}-0", "--watch", tmp_path, "--workers", workers
    with serving(*arguments) as server, ThreadPoolExecutor(64) as threads:
        clients = [threads.submit(client, number) for number in range(64)]
        try:
            publish(shop / f"{task}-delta-2", "early", versions[0])
            publish(shop / f"{task}-delta-1", "late", versions[2])
            broken = shutil.copytree(shop / f"{task}-3/model", tmp_path / ".broken")
            os.truncate(broken / "tensors.safetensors", 999)
            broken.rename(tmp_path / "broken")
            wait_until(lambda: server.metric("jagrec_updates_total", outcome="failed") == 1)
            assert server.ask("/health").body["version"] == versions[2]
            publish(shop / f"{task}-3", "whole", versions[3])
            os.truncate(tmp_path / "whole/model/tensors.safetensors", 0)  # As `cp` over it does.
            (tmp_path / "whole/model/model.json").write_text("{")
            wait_until(lambda: server.metric("jagrec_updates_total", outcome="failed") == 2)
        finally:
            is_done.set()
        for one in clients:
            one.result()
        assert f"{tmp_path}/broken/tensors.safetensors is damaged" in server.log
        assert server.metric("jagrec_updates_total", outcome="applied") == 3
        assert server.metric("jagrec_batch_rows_sum") > 2 * server.metric("jagrec_batch_rows_count")
        if workers > 1:
            check_workers(server, 1 if task == "ranking" else 2)


def check_workers(server, count):
    """They map the same `count` files, and no earlier version's."""

    def workers():
        children = psutil.Process(server.process.pid).children()
        return [one for one in children if "spawn_main" in str(one.as_dict(["cmdline"]))]

    def mapped(worker):
        return {one.path for one in worker.memory_maps() if ".safetensors" in one.path}

    wait_until(lambda: [len(mapped(one)) for one in workers()] == [count] * 2)
    files, others = map(mapped, workers())
    assert files == others
    (first := workers()[0]).kill()
    wait_until(lambda: len(workers()) == 2 and first not in workers())
    (loading := max(workers(), key=psutil.Process.create_time)).kill()
    wait_until(lambda: len(workers()) == 2 and loading not in workers())
    assert server.ask("/health").status == 200
    left = workers()
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert not any(one.is_running() or os.path.exists(min(files)) for one in left)


@pytest.mark.parametrize("kind", [Ranking, Retrieval])
def test_a_delta_that_fails_the_warm_up_changes_nothing(shop, rows, tmp_path, kind, monkeypatch):
    def answers(predictor):
        if kind is Ranking:
            return predictor.version, predictor.predict(rows).tolist()
        return predictor.version, predictor.recommend(USERS).to_pydict()

    monkeypatch.setattr("jagrec.serving.model_deltas._WORTH_PATCHING", 0)
    delta = Delta.read(shop / f"{kind.task}-delta-1")
    for name, change in delta.changes.items():
        values = change if isinstance(change, torch.Tensor) else change.values
        if name.startswith("weights/") and values.is_floating_point():
            values.fill_(torch.nan)
    delta.write(tmp_path / "broken")
    served = kind(predictor := jagrec.Predictor.load(shop / f"{kind.task}-0"), Metrics())
    before = answers(predictor)
    with pytest.raises(ValueError, match="not finite"):
        predictor.update(tmp_path / "broken", check=served.adopt)
    assert answers(predictor) == before
    predictor.update(shop / f"{kind.task}-delta-1", check=served.adopt)
    assert answers(predictor) == answers(jagrec.Predictor.load(shop / f"{kind.task}-1"))


class Target:
    def __init__(self, folder):
        self.take_model(folder)

    @property
    def versions(self):
        return {"ranking": self.predictor.version}

    def take_model(self, folder):
        self.predictor = jagrec.Predictor.load(folder)

    def take_delta(self, _, folder):
        self.predictor.update(folder)


def test_a_start_catches_up_and_an_earlier_model_is_a_way_back(shop, tmp_path):
    versions = [jagrec.Predictor.load(shop / f"ranking-{number}").version for number in range(4)]
    for number in 2, 1:
        shutil.copytree(shop / f"ranking-delta-{number}", tmp_path / f"delta-{number}")
    target = Target(shop / "ranking-0")
    watcher = Watcher(tmp_path, target, Metrics(), {"ranking": written_at(shop / "ranking-0")})
    watcher.look()
    assert target.predictor.version == versions[2]
    for source, version in ("ranking-1/model", 1), ("retrieval-1", 1), ("ranking-delta-2", 2):
        shutil.copytree(shop / source, tmp_path / source.partition("/")[0])
        watcher.look(), watcher.look()
        assert target.predictor.version == versions[version]


def test_touching_or_restoring_the_folder_is_no_way_back(shop, tmp_path):
    versions = [jagrec.Predictor.load(shop / f"ranking-{number}").version for number in range(4)]
    for name in "ranking-1", "ranking-delta-2", "ranking-0":  # With their own times.
        shutil.copytree(shop / name, tmp_path / name)
    target = Target(named := tmp_path / "ranking-1")
    watcher = Watcher(tmp_path, target, Metrics(), {"ranking": written_at(named)})
    watcher.look()
    assert target.predictor.version == versions[2]
    (tmp_path / "ranking-1/model/notes.txt").touch()
    for path in tmp_path.rglob("*"):
        path.chmod(0o755)
        os.utime(path)
    watcher.look(), watcher.look()
    assert target.predictor.version == versions[2]
