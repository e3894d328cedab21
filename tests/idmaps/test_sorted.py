import functools
import random

import numpy as np
import pytest
import torch

import jagrec
from jagrec import MCHManagedCollisionModule as Map
from jagrec.idmaps import revision, revision_on_cpu
from jagrec.idmaps.buckets import VACANT, Bucket
from jagrec.kernels.cpu import threads
from jagrec.kernels.cpu.sorting import ascending
from tests.id_models import Sorted, call, evicted

POLICIES = [
    (jagrec.LFU_EvictionPolicy(), lambda count, age: count),
    (jagrec.LRU_EvictionPolicy(), lambda count, age: -age),
    (jagrec.DistanceLFU_EvictionPolicy(), lambda count, age: count / age),
    (jagrec.DistanceLFU_EvictionPolicy(2), lambda count, age: count / age**2),
]


@pytest.mark.parametrize("policy", [policy for policy, _ in POLICIES[:3]])
def test_the_published_calls_give_the_published_rows(policy):
    id_map = Map(4, "cpu", policy, 2)
    for ids, rows, reset in [
        ([10, 10, 10, 20], [3, 3, 3, 3], []),
        ([20, 30, 40, 10], [1, 2, 3, 0], [0, 1, 2]),
        ([40, 40, 50, 50], [3, 3, 3, 3], []),
        ([50, 40, 60, 10], [2, 1, 3, 0], [1, 2]),
    ]:
        assert (call(id_map, f=ids)["f"], evicted(id_map)) == (rows, reset)


@pytest.mark.parametrize(("policy", "score"), POLICIES)
def test_random_streams_agree_with_a_dictionary_and_resume_at_any_call(policy, score):
    for seed in range(10):
        draw = random.Random(seed)
        buckets, size, interval = draw.choice([1, 3]), draw.choice([2, 7, 30]), draw.choice([1, 3])
        make = functools.partial(Map, buckets * size, "cpu", policy, interval, buckets=buckets)
        id_map, models = make(), [Sorted(size, interval, score) for _ in range(buckets)]
        pool = [
            -1,
            -(2**63),
            2**63 - 1,
            *(draw.randrange(-(2**63), 2**63) for _ in range(3 * size)),
        ]
        queries = resets = 0
        for _ in range(20):
            ids, reset = draw.choices(pool, k=draw.randrange(2 * size)), []
            for b, model in enumerate(models) if id_map.train(draw.random() < 0.8).training else ():
                reset += [b * size + r for r in model.train([i for i in ids if i % buckets == b])]
            queries, resets = queries + len(ids) * id_map.training, resets + len(reset)
            rows = [raw % buckets * size + models[raw % buckets].read(raw) for raw in ids]
            assert (call(id_map, f=ids)["f"], evicted(id_map)) == (rows, reset)
            saved, id_map = id_map.state_dict(), make()
            id_map.load_state_dict(saved)
        residents = {i: b * size + r for b, m in enumerate(models) for i, r in m.rows.items()}
        assert dict(zip(*(t.tolist() for t in id_map.resident_ids()), strict=True)) == residents
        assert list(id_map.shared_rows(buckets - 1)) == [buckets * size - 1]
        *counts, _ = id_map.counters().values()
        assert counts[0] == queries == sum(counts[1:]) and min(counts) >= 0  # noqa: PT018
        assert counts[2:4] == [held := sum(len(m.rows) for m in models), resets - held]


@pytest.mark.parametrize(
    ("passes", "admitted"),
    [
        (jagrec.average_threshold_filter, {3, 4}),
        (functools.partial(jagrec.dynamic_threshold_filter, threshold_skew_multiplier=1.5), {4}),
        (jagrec.dynamic_threshold_filter, set()),
        (
            functools.partial(jagrec.probabilistic_threshold_filter, per_id_probability=1),
            {1, 2, 3, 4},
        ),
    ],
)
def test_a_filter_admits_only_some(passes, admitted):
    id_map, ids = (
        Map(10, "cpu", jagrec.LFU_EvictionPolicy(passes), 1),
        [1, 2, 2, 3, 3, 3, 4, 4, 4, 4],
    )
    assert {
        raw for raw, row in zip(ids, call(id_map, f=ids)["f"], strict=True) if row < 9
    } == admitted


def test_the_random_filter_gives_each_occurrence_its_chance():
    passed, _ = jagrec.probabilistic_threshold_filter(torch.full((20_000,), 100))
    assert passed.float().mean() == pytest.approx(1 - 0.99**100, abs=0.02)


def test_an_input_hash_comes_first():
    id_map = Map(10, "cpu", jagrec.LFU_EvictionPolicy(), 1, 100, torch.remainder)
    rows = call(id_map, f=[7, 107, 8])["f"]
    assert rows[0] == rows[1] != rows[2]


@pytest.mark.parametrize("policy", [policy for policy, _ in POLICIES])
def test_a_revision_on_a_cpu_is_that_of_any_other_device(policy, monkeypatch):
    monkeypatch.setattr(revision_on_cpu, "_BLOCK", 64)
    monkeypatch.setattr(threads, "BYTES_PER_WORKER", 1)
    size, pool = 700, torch.randint(-(2**63), 2**63 - 1, [3000])
    blank = torch.full([size], VACANT), torch.arange(size), *torch.zeros(2, size, dtype=int)
    ours, theirs = Bucket(*blank), Bucket(*map(torch.clone, blank))
    for step in range(3, 60, 3):
        ids = pool[(3000 * torch.rand(random.Random(step).choice([0, 5, 90, 900])) ** 2).long()]
        seen = torch.stack([ids, (step - torch.randint_like(ids, 3)) * (ids % 9 > 0)], 1)
        pinned = torch.randperm(size)[: step % 2 * 200].sort().values
        rows, tally = revision_on_cpu.revise(ours, seen, step, policy, pinned, 0)
        expected = revision.revise(theirs, seen, step, policy, pinned, 0)
        assert rows.tolist() == expected.rows[expected.rows >= 0].tolist()
        torch.testing.assert_close([tally, *ours], [expected.tally, *theirs])
    assert ours.counts[:-1].all()


@pytest.mark.parametrize("most", [1, 1000, 2**63 - 1])
def test_ids_are_sorted_however_they_are_spread(most):
    values = np.random.default_rng(0).integers(-most - 1, most, 5000)
    for given in values, np.append(values, -(2**63)), values.repeat(3)[::-2]:
        assert np.array_equal(ascending(given), np.sort(given))
