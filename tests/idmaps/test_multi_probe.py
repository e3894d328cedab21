import random

import pytest
import torch

import jagrec
from jagrec import HashZchEvictionConfig as Ttl
from jagrec import HashZchEvictionPolicyName as Policy
from jagrec import HashZchManagedCollisionModule as Map
from jagrec.idmaps import multi_probe
from tests.id_models import MultiProbe, call, evicted, hash_of

EXTREMES = [-1, 0, -(2**63), 2**63 - 1]
both_backends = pytest.mark.parametrize("backend", ["numba", "reference"])


@both_backends
def test_an_empty_map_reads_the_published_rows(backend):
    id_map = Map(64, "cpu", 4, backend=backend).eval()
    assert call(id_map, f=[0, 1, 2, 3, 1000003, 2**40 + 5, -7])["f"] == [0, 21, 34, 61, 57, 31, 26]


@both_backends
def test_plain_hashing_is_murmur_hash_modulo_the_size(backend):
    ids = [*EXTREMES, *torch.randint(-(2**62), 2**62, (50,)).tolist()]
    found = call(multi_probe.Hashing(1009, backend=backend), f=ids)["f"]
    assert found == [hash_of(raw) % 1009 for raw in ids]


@both_backends
@pytest.mark.parametrize("policy", [None, "ttl", "lru"])
def test_random_streams_agree_with_a_dictionary(backend, policy):
    totals = dict.fromkeys(["hits", "inserts", "evictions", "collisions"], 0)
    for seed in range(12):
        draw, clock = random.Random(seed), [0]
        buckets, size = draw.choice([1, 3, 4]), draw.choice([5, 20, 70])
        probes, percent = draw.choice([1, 4, 40, 128]), draw.choice([0, 0, 20])
        ttls, falls_back = {"a": draw.randrange(3), "b": draw.randrange(6)}, seed % 3 > 0
        name = {None: None, "ttl": Policy.PER_FEATURE_TTL_EVICTION, "lru": Policy.LRU_EVICTION}
        id_map = Map(
            *(buckets * size, "cpu", buckets, probes),
            eviction_policy_name=name[policy],
            eviction_config=policy and Ttl(list(ttls), per_feature_ttl=list(ttls.values())),
            percent_reserved_slots=percent,
            disable_fallback=not falls_back,
            clock=lambda clock=clock: clock[0],
            backend=backend,
        )
        model = MultiProbe(
            buckets * size, buckets, probes, policy, size * percent // 100, falls_back
        )
        pool = [*EXTREMES, *(draw.randrange(-(2**63), 2**63) for _ in range(2 * buckets * size))]
        queries = 0
        for _ in range(15):
            batch = {f: draw.choices(pool, k=draw.randrange(buckets * size // 2)) for f in ttls}
            clock[0] += draw.randrange(3)
            taken, before = [], {k: v.clone() for k, v in id_map.state_dict().items()}
            if id_map.train(draw.random() < 0.8).training:
                taken = model.train([(i, ttls[f]) for f in batch for i in batch[f]], clock[0])
                queries += len(batch["a"]) + len(batch["b"])
            rows = {f: [model.read(raw) for raw in ids] for f, ids in batch.items()}
            assert call(id_map, **batch) == {f: [r for r in rows[f] if r is not None] for f in rows}
            assert evicted(id_map) == taken
            if not id_map.training:
                torch.testing.assert_close(dict(id_map.state_dict()), before)
        assert dict(zip(*(t.tolist() for t in id_map.resident_ids()), strict=True)) == model.rows
        if falls_back:
            for raw in set(pool) - set(model.rows):
                assert model.read(raw) in id_map.shared_rows(raw % buckets)
        counters = id_map.counters()
        assert {name: counters[name] for name in totals} == {n: model.counts[n] for n in totals}
        assert counters["queries"] == queries == sum(model.counts.values())
        assert id_map.open_slots() == buckets * (size - model.reserved) - len(model.rows)
        totals = {name: count + counters[name] for name, count in totals.items()}
    assert [name for name, count in totals.items() if not count] == ["evictions"] * (not policy)


def test_threads_and_back_ends_give_the_same_rows_and_slots():
    stream, outcomes = torch.randint(30_000, (4, 2, 6000)).pow(3).tolist(), []
    for backend, threads in ("reference", 1), ("numba", 1), ("numba", 3):
        torch.set_num_threads(threads)
        id_map = Map(
            *(10_000, "cpu", 5, 40),
            eviction_policy_name=Policy.LRU_EVICTION,
            eviction_config=Ttl(["a", "b"], per_feature_ttl=[0, 1]),
            opt_in_prob=60,
            percent_reserved_slots=1,
            clock="steps",
            backend=backend,
        )
        rows = [(call(id_map, a=a, b=b), evicted(id_map)) for a, b in stream]
        outcomes.append((rows, {key: t.tolist() for key, t in id_map.state_dict().items()}))
    assert outcomes[0] == outcomes[1] == outcomes[2]
    assert id_map.counters()["evictions"] > 0


@pytest.mark.parametrize("ids", ["random", "consecutive"])
def test_a_table_filled_to_80_percent_has_no_collision(ids):
    id_map, count = Map(1_000_000, "cpu", 8, max_probe=512), 800_000
    raw = torch.randint(-(2**63), 2**63 - 1, (count,)) if ids == "random" else torch.arange(count)
    batches = [
        jagrec.JaggedTensor(part, lengths=torch.tensor([50_000])) for part in raw.split(50_000)
    ]
    rows = torch.cat([id_map({"f": batch})["f"].values() for batch in batches])
    assert len(rows.unique()) == count
    assert (id_map.counters()["collisions"], id_map.counters()["occupancy"]) == (0, 0.8)


def test_an_id_uses_a_reserved_row_until_it_is_admitted():
    id_map = Map(20_000, "cpu", 2, opt_in_prob=25, percent_reserved_slots=10)
    ids = list(range(4000))
    waiting = torch.tensor([raw % 2 * 10_000 + 9000 + hash_of(raw) % 1000 for raw in ids])
    before, refused = waiting, 0
    for step in 1, 2, 3:
        rows = torch.tensor(call(id_map, f=ids)["f"])
        assert (rows == waiting).float().mean() == pytest.approx(0.75**step, abs=0.03)
        assert rows[before != waiting].equal(before[before != waiting])
        before, refused = rows, refused + int((rows == waiting).sum())
    assert id_map.counters()["not_admitted"] == refused


@pytest.mark.parametrize(("clock", "evicts_at"), [("hours", 4), ("steps", 3)])
def test_a_slot_expires_by_its_clock(monkeypatch, clock, evicts_at):
    ttl = {"eviction_policy_name": Policy.SINGLE_TTL_EVICTION, "eviction_config": Ttl(["f"], 1)}
    id_map = Map(1, "cpu", 1, **ttl, clock=clock)
    for step, minutes in enumerate([0, 50, 119, 120][:evicts_at], 1):
        monkeypatch.setattr(multi_probe.time, "time", lambda minutes=minutes: 60.0 * minutes)
        call(id_map, f=[step])
        assert evicted(id_map) == [0] * (step == evicts_at)


def test_an_inference_map_writes_nothing_even_in_training_mode():
    id_map = Map(8, "cpu", 1, is_inference=True)
    call(id_map, f=[1, 2])
    assert id_map.open_slots() == 8


def test_a_map_from_the_meta_device_or_to_empty_starts_empty():
    for id_map in (
        Map(8, "meta", 2),
        *(Map(8, at, 2).to_empty(device="cpu") for at in ("meta", "cpu")),
    ):
        assert call(id_map, f=[5, 6, 7]) == call(Map(8, "cpu", 2), f=[5, 6, 7])


def test_stamps_of_another_clock_and_misplaced_ids_are_refused():
    ttl = {"eviction_policy_name": Policy.LRU_EVICTION, "eviction_config": Ttl(["f"], 1)}
    with pytest.raises(ValueError, match="stamps of the clock 'hours'"):
        Map(8, **ttl, clock="steps").load_state_dict(Map(8, **ttl).state_dict())
    with pytest.raises(ValueError, match="4 ids of this state would not be found"):
        Map(8, "cpu", 2).load_state_dict({"_hash_zch_identities": torch.arange(8)[:, None]})


@pytest.mark.parametrize("other", [{"total_num_buckets": 2}, {"max_probe": 3}])
def test_a_state_is_refused_under_settings_that_would_lose_its_ids(other):
    with pytest.raises(ValueError, match="would not be found"):
        Map(8, **other).load_state_dict(Map(8).state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"total_num_buckets": 3}, "3 equal buckets"),
        ({"max_probe": 0}, "max_probe is 0"),
        ({"opt_in_prob": 0.5}, "a percentage"),
        ({"opt_in_prob": 50}, "no reserved row"),
        ({"clock": "days"}, "clock is 'days'"),
        ({"tb_logging_frequency": 10}, "does not support tb_logging_frequency"),
        ({"eviction_policy_name": Policy.LRU_EVICTION}, "eviction needs"),
        (
            {
                "eviction_policy_name": Policy.PER_FEATURE_TTL_EVICTION,
                "eviction_config": Ttl([], 1),
            },
            "takes per_feature_ttl alone",
        ),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Map(8, "cpu", **options)
