"""Id maps that several threads call at once behave as if the calls had come one by one."""

import copy
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import jagrec
from jagrec.engine.engine import Engine
from tests.id_models import call
from tests.kinds import build, table
from tests.oracle import batch
from tests.systems import needs_unix

OPTIONS = {"mpzch": {}, "mch": {"eviction_policy": jagrec.LFU_EvictionPolicy()}}


@pytest.fixture(autouse=True)
def _frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def managed(rows, id_map="mpzch", kind="numba", **options):
    return jagrec.manage_collisions(build(kind, [table("", rows, 3, "a")]), id_map, **options)


def in_threads(work, inputs):
    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(work, inputs))


@pytest.mark.parametrize("entry", ["collection", "maps", "map"])
@pytest.mark.parametrize("id_map", OPTIONS)
def test_each_id_gets_one_row_of_its_own_and_is_counted(id_map, entry):
    model = pickle.loads(pickle.dumps(copy.deepcopy(managed(20_000, id_map, **OPTIONS[id_map]))))
    ids, maps = torch.randperm(4000) * (2**33 + 1), model.id_maps

    def learn(part):
        if entry == "map":
            call(maps.by_table()["a"], a=part)
        else:
            (model if entry == "collection" else maps)(batch({"a": [part]}))
        counts = maps.counters()["a"]
        assert counts["queries"] == counts["hits"] + counts["inserts"]

    in_threads(learn, [part.tolist() for part in ids.chunk(5) for _ in range(4)])
    assert maps.eval()(batch({"a": [ids.tolist()]})).values().unique().numel() == 4000
    counts = maps.counters()["a"]
    assert (counts["queries"], counts["inserts"], counts["hits"]) == (16_000, 4000, 12_000)


@pytest.mark.parametrize("location", [None, jagrec.EmbeddingLocation.MANAGED_CACHING])
def test_no_gradient_reaches_a_row_that_has_changed_owner(location):
    """Each id is used once, so it has to find a row of zeros, though rows change hands."""
    config = table("", 8, 3, "a", weight_init_min=0.0, weight_init_max=0.0)
    model = build("numba", [config], location=location)
    jagrec.manage_collisions(model, ttl=0, clock="steps")

    def train(raw):
        output = model(batch({"a": [[raw]]})).values()
        output.sum().backward()
        return output.abs().sum().item()

    assert in_threads(train, range(100)) == [0] * 100
    assert model.id_maps.counters()["a"]["evictions"] == 92


def test_a_row_keeps_its_owner_until_its_update_is_over(monkeypatch):
    model, update = managed(1, ttl=0, clock="steps"), Engine.update

    def interrupted(*arguments):
        in_threads(torch.no_grad()(model), [batch({"a": [[2]]})])
        update(*arguments)

    monkeypatch.setattr(Engine, "update", interrupted)
    model(batch({"a": [[1]]})).values().sum().backward()
    counts = model.id_maps.counters()["a"]
    assert (counts["evictions"], counts["collisions"]) == (0, 1)


def test_calls_in_eval_mode_run_side_by_side():
    tables, meeting = build("plain", [table("", 8, 3, "a")]), threading.Barrier(2, timeout=60)
    maps = {"a": jagrec.HashZchManagedCollisionModule(8)}
    id_maps = jagrec.ManagedCollisionCollection(maps, tables.embedding_bag_configs())
    model = jagrec.ManagedCollisionEmbeddingBagCollection(tables, id_maps).eval()
    arrivals = []
    tables.register_forward_pre_hook(lambda *_: arrivals.append(meeting.wait()))
    in_threads(model, [batch({"a": [[5]]})] * 2)
    assert sorted(arrivals) == [0, 1]


@needs_unix("fork")
@pytest.mark.parametrize("other_writes", [False, True])
def test_a_forked_worker_can_use_a_map_that_another_thread_was_in(other_writes):
    id_map = managed(64).id_maps.by_table()["a"]
    is_inside, has_forked = threading.Event(), threading.Event()

    def stay_inside():
        with id_map.lock.held(other_writes):
            is_inside.set()
            time.sleep(0.2) if other_writes else has_forked.wait(30)

    def count(_):
        id_map.load_state_dict(id_map.state_dict())  # It reads, and then writes.
        return id_map.counters()["queries"]

    options = {"num_workers": 1, "timeout": 20, "multiprocessing_context": "fork"}
    with ThreadPoolExecutor(1) as thread:
        thread.submit(stay_inside)
        is_inside.wait()
        worker = iter(torch.utils.data.DataLoader([0], collate_fn=count, **options))
        has_forked.set()
    assert (list(worker), count(None)) == ([0], 0)
