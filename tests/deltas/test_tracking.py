import pytest
import torch

import jagrec
from jagrec.deltas.folder import Delta
from tests import growing, ranks
from tests.growing import Model, fused, loss_of, owners, placed, stream

RULES = {"min_count": 2, "ttl": 24}
TABLE = "tables.embedding_bags.ids.weight"
MAPS = {"mpzch": {"ttl": 1, "clock": "steps"}, "mch": {"eviction_interval": 2}, "hash": {}}


def served_state(model):
    state = jagrec.full_state_dict(model)
    return {key: value.clone() for key, value in state.items() if "id_maps" not in key}


def assert_same(served, model):
    found, wanted = served_state(served), served_state(model)
    assert found.keys() == wanted.keys()
    assert [key for key in wanted if not found[key].equal(wanted[key])] == []
    assert owners(jagrec.unshard(served)) == owners(jagrec.unshard(model))


def step(model, ids):
    loss_of(model, ids).backward()
    with torch.no_grad():
        for parameter in getattr(model, "module", model).head.parameters():
            parameter -= 0.01 * parameter.grad
            parameter.grad = None


def _train_some(folder, first, dtype, place):
    """Ten deltas, by a job that starts from the last one's checkpoint."""
    model = placed(Model(**RULES), place)
    if first:
        jagrec.load_checkpoint(folder / "checkpoint", model)
    jagrec.track_changes(model, dtype)
    for number, ids in list(enumerate(stream(0, 60)))[2 * first : 2 * first + 20]:
        step(model, ids)
        if number % 2:
            jagrec.save_delta(folder / str(number // 2), model)
    jagrec.save_checkpoint(folder / "checkpoint", model)


@pytest.mark.parametrize("dtype", [None, torch.int8])
def test_a_base_with_30_deltas_is_the_last_model_and_has_a_dictionarys_ids(tmp_path, dtype):
    ranks.run(2, _train_some, tmp_path, 0, dtype, "row_wise")
    _train_some(tmp_path, 10, dtype, {"sharding_type": "table_wise", "location": "managed_caching"})
    ranks.run(3, _train_some, tmp_path, 20, dtype, "column_wise")
    served, last = Model(**RULES).eval(), fused(Model(**RULES))
    jagrec.load_checkpoint(tmp_path / "checkpoint", last)
    if dtype:
        served, last = map(jagrec.quantize_inference_model, (served, last))
    oracle, batches, removed = growing.Dictionary(**RULES), stream(0, 60), 0
    for number in range(30):
        before = dict(oracle.rows)
        oracle.train(next(batches)), oracle.train(next(batches))
        jagrec.load_delta(tmp_path / str(number), served)
        assert owners(served) == oracle.rows
        listed = Delta.read(tmp_path / str(number)).ids[TABLE]
        assert {*map(tuple, listed["added"].tolist())} == oracle.rows.items() - before.items()
        assert {*map(tuple, listed["removed"].tolist())} == before.items() - oracle.rows.items()
        removed += len(listed["removed"])
    assert removed
    assert len(served.state_dict()[TABLE]) > 1024
    assert_same(served, last)


@ranks.on_ranks(2)
def test_every_id_map_follows_into_a_sharded_model(tmp_path):
    for kind, options in {**MAPS, "growing": {"buckets": 2}}.items():
        model, served = (
            placed(Model(kind, 300, **options), p) for p in ("column_wise", "row_wise")
        )
        jagrec.track_changes(model), served.eval()
        for number, ids in enumerate(stream(1, 9)):
            step(model, ids) if number % 4 else model(ids).detach()  # With no update, too.
            version = jagrec.save_delta(tmp_path / f"{kind}{number}", model)
            assert jagrec.load_delta(tmp_path / f"{kind}{number}", served) == version
        assert_same(served, model)
        assert served(ids).allclose(model.eval()(ids), atol=1e-5)


def test_edits_beside_training_are_shipped_and_unchanged_rows_are_not(tmp_path):
    model, served = jagrec.track_changes(fused(Model("hash", 300))), Model("hash", 300)
    weight = model.tables.embedding_bags["ids"].weight
    with torch.no_grad():
        weight[7] = 1
        model.scale.fill_(2)
    jagrec.save_delta(tmp_path / "1", model)
    weight.data[9] = 1
    jagrec.save_delta(tmp_path / "2", model, rescan=True)
    for name, row in ("1", 7), ("2", 9):
        assert Delta.read(tmp_path / name).changes[TABLE].rows.tolist() == [row]
        jagrec.load_delta(tmp_path / name, served)
    assert_same(served, model)


def test_a_delta_that_is_damaged_or_out_of_order_changes_nothing(tmp_path):
    model, served = jagrec.track_changes(fused(Model())), Model().eval()
    (tmp_path / "file").touch()
    for number, ids in enumerate(stream(0, 3)):
        step(model, ids)
        with pytest.raises(ValueError, match="in use"):  # And the changes are not forgotten.
            jagrec.save_delta(tmp_path / "file", model)
        jagrec.save_delta(tmp_path / str(number), model)
    jagrec.load_delta(tmp_path / "0", served)
    before, file = (served_state(served), owners(served)), tmp_path / "1/tensors.safetensors"
    whole = file.read_bytes()
    file.write_bytes(whole[:-9] + b"x" + whole[-8:])
    for name, cause in ("0", "applied already"), ("1", "damaged"), ("2", "is for version"):
        with pytest.raises(ValueError, match=cause):
            jagrec.load_delta(tmp_path / name, served)
    torch.testing.assert_close((served_state(served), owners(served)), before, atol=0, rtol=0)
    with pytest.raises(ValueError, match="dtype that is served"):
        jagrec.load_delta(tmp_path / "0", jagrec.quantize_inference_model(Model()))
    with pytest.raises(ValueError, match="holds a delta"):
        jagrec.save_delta(tmp_path / "0", model)
    with pytest.raises(ValueError, match="track_changes"):
        jagrec.save_delta(tmp_path / "3", served)
    file.write_bytes(whole)
    jagrec.load_delta(tmp_path / "1", served), jagrec.load_delta(tmp_path / "2", served)
    assert_same(served, model)
