import csv
import json

import pytest

from jagrec.bench.zch import speed
from jagrec.bench.zch.model import Shape
from tests.commands import jagrec, refusal
from tests.id_models import hash_of
from tests.tables import saved


@pytest.mark.extended
def test_the_drifting_stream_evicts_and_every_batch_is_written(tmp_path):
    flags = ["--rows", 3000, "--table-rows", 200, "--batch-size", 100, "--rounds", 2]
    assert "stream AUC" in jagrec("bench", "zch", *flags, "--out", tmp_path).out
    _, _, case = json.loads((tmp_path / "result.json").read_text())["cases"]
    batches = list(csv.DictReader((tmp_path / "batches.csv").read_text().splitlines()))
    evictions = [float(b["eviction_rate"]) for b in batches if b["id_map"] == "mpzch"]
    assert len(evictions) == 2 * 27
    assert sum(evictions) / len(evictions) == pytest.approx(case["eviction_rate"])
    assert case["eviction_rate"] > 0.05
    assert case["auc"]["min"] < case["auc"]["max"]
    assert (tmp_path / "batches.png").read_bytes().startswith(b"\x89PNG")
    assert "not an empty folder" in refusal("bench", "zch", "--out", tmp_path)


@pytest.mark.parametrize("first_hash", [None, 5])
def test_hashings_collisions_are_counted_from_the_users_ids(tmp_path, first_hash):
    ids = [i * i % 23 for i in range(100)]
    data = saved(tmp_path / "a.csv", [{"user_id": raw, "ok": i % 2} for i, raw in enumerate(ids)])
    flags = ["--label", "ok", "--table-rows", 6, "--rounds", 1, "--json"]
    flags += ["--input-hash-size", first_hash] if first_hash else []
    case = json.loads(jagrec("bench", "zch", data, *flags).out)["cases"][0]
    ids, owners = [hash_of(raw) % first_hash if first_hash else raw for raw in ids[:90]], {}
    collided = sum(owners.setdefault(hash_of(raw) % 6, raw) != raw for raw in ids)
    assert case["collision_rate"] == collided / 90 > 0


@pytest.mark.extended
def test_the_speed_suite_times_each_map_and_step(tmp_path, monkeypatch):
    small = {"SLOTS": 64, "IDS_A_BATCH": 50, "WARM_UP_BATCHES": 1, "TABLES": 2, "SAMPLES": 8}
    for name, value in (small | {"MODELS": {"tiny": Shape(128, [], [4], 1, 2)}}).items():
        monkeypatch.setattr(speed, name, value)
    flags = ["--suite", "speed", "--rounds", 1, "--json", "--plot", tmp_path / "a.svg"]
    first, *_, last = json.loads(jagrec("bench", "zch", *flags).out)["cases"]
    assert first["million_ids_per_second"]["min"] * first["ms"]["min"] == pytest.approx(0.05)
    assert last["over_no_map"]["min"] > 0
