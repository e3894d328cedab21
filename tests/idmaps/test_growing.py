import copy
import itertools
import pickle
import traceback
from unittest import mock

import pytest
import torch

import jagrec
from jagrec.tables.offload.scratch import ScratchFile
from jagrec.tables.offload.store import RowStore
from tests import growing, ranks
from tests.commands import python
from tests.growing import Model, fused, loss_of, owners, placed, stream
from tests.id_models import call
from tests.kinds import sample_of

RULES = [{}, {"min_count": 2}, {"ttl": 0}, {"ttl": 9, "min_count": 3}, {"max_rows": 500}]
RULES += [{"max_rows": 60, "min_count": 2, "ttl": 5}]
PLACES = ["table_wise", "row_wise", "column_wise", "data_parallel"]
PLACES += [{"sharding_type": "row_wise", "location": "managed_caching"}]
USUAL = {"min_count": 2, "ttl": 20, "buckets": 4}


def table_of(model):
    return jagrec.full_state_dict(model)["tables.embedding_bags.ids.weight"]


@pytest.mark.parametrize("rules", RULES, ids=str)
@pytest.mark.parametrize("buckets", [1, 3])
def test_ids_get_the_rows_that_a_dictionary_gives(rules, buckets):
    limit = {"max_rows": rules["max_rows"] * buckets} if "max_rows" in rules else {}
    id_map = jagrec.GrowingIdMap(2 * buckets, buckets=buckets, **rules | limit)
    models = [growing.Dictionary(**rules) for _ in range(buckets)]
    for step, ids in enumerate(stream(buckets, 40)):
        rows = [iter(m.train([i for i in ids if i % buckets == b])) for b, m in enumerate(models)]
        wanted = [next(rows[raw % buckets]) * buckets + raw % buckets for raw in ids]
        found = call(id_map, a=ids[:100], b=ids[100:])
        assert found["a"] + found["b"] == wanted
        assert max(wanted) < id_map.output_size()
        if step % 7 == 0:  # Its state is all that it needs.
            state, id_map = (
                id_map.state_dict(),
                jagrec.GrowingIdMap(buckets, buckets=buckets, **rules | limit),
            )
            id_map.load_state_dict(state)
    known = {raw: row * buckets + b for b, m in enumerate(models) for raw, row in m.rows.items()}
    assert dict(zip(*(t.tolist() for t in id_map.resident_ids()), strict=True)) == known
    assert call(id_map.eval(), a=[*known, 12])["a"] == [*known.values(), 12 % buckets]
    counters = id_map.counters()
    assert counters["inserts"] - counters["evictions"] == len(known)
    outcomes = "hits", "inserts", "collisions", "not_admitted"
    assert sum(counters[name] for name in outcomes) == counters["queries"] == 40 * 240


def test_ids_that_never_recur_are_forgotten_and_those_that_do_are_not():
    id_map = jagrec.GrowingIdMap(2, min_count=9)
    for step in range(10):
        found = call(id_map, a=[-5, -5, *range(step * 30_000, (step + 1) * 30_000)])["a"]
    assert found[:3] == [1, 1, 0]
    assert id_map.state_dict()["_growing_counts"].size(1) <= 1 << 16


def test_a_table_that_grows_trains_as_one_that_starts_large():
    limits = {"weight_init_min": -0.03125, "weight_init_max": 0.03125}  # Those of 1,024 rows.
    small, large = fused(Model(**USUAL)), Model(rows=8000, **USUAL)
    vars(large.tables.configs[0]).update(limits)
    large.tables.embedding_bags["ids"].weight.data[:1024] = small.tables.embedding_bags[
        "ids"
    ].weight
    large = fused(large)
    for ids in stream(0, 40):
        losses = [loss_of(model, ids) for model in (small, large)]
        assert losses[0] == losses[1]
        sum(losses).backward()
    assert 1024 < len(table_of(small)) < 8000
    assert owners(small) == owners(large)


def test_a_memory_budget_counts_weights_and_state():
    model = fused(Model(memory_budget="54KB"))
    for ids in stream(0, 30):
        loss_of(model, ids).backward()
    assert len(table_of(model)) == 54_000 // (8 * 4 + 4)
    with pytest.raises(ValueError, match="1,024 rows take 36,864 bytes"):
        loss_of(fused(Model(memory_budget="10KB")), ids)
    with pytest.raises(ValueError, match="memory_budget"):
        Model(memory_budget=0)
    assert model.tables.id_maps.counters()["ids"]["evictions"]


@pytest.mark.parametrize("size", sample_of([2, 3], 2))
def test_any_plan_trains_like_one_process_and_loads_its_checkpoint(size, tmp_path):
    ranks.run(size, _train_under_each_plan, tmp_path)


def _train_under_each_plan(tmp_path):
    batches, alone = list(stream(1, 36)), fused(Model(**USUAL))
    for ids in batches:
        loss_of(alone, ids).backward()
    assert len(table_of(alone)) > 1024
    for number, place in enumerate(PLACES):
        model, path = (
            placed(Model(device="meta", **USUAL), place),
            tmp_path / f"{ranks.size()}-{number}",
        )
        for step, ids in enumerate(batches):
            loss_of(model, ids).backward()
            if step == 30:
                jagrec.save_checkpoint(path, model)
                model = placed(Model(device="meta", **USUAL), PLACES[number - 1])
                jagrec.load_checkpoint(path, model)
        torch.testing.assert_close(table_of(model), table_of(alone), atol=1e-5, rtol=0)
        assert owners(jagrec.unshard(model)) == owners(alone)


@pytest.mark.parametrize("location", ["MANAGED", "MANAGED_CACHING"])
def test_an_offloaded_table_grows_in_its_own_files(location, monkeypatch):
    def tables(**where):
        torch.manual_seed(0)
        options = {"lr": 0.1, "initial_accumulator_value": 0.5}
        configs = [jagrec.EmbeddingBagConfig(1, 8, "ids"), jagrec.EmbeddingBagConfig(9, 8, "few")]
        made = jagrec.FusedEmbeddingBagCollection(configs, torch.optim.Adagrad, options, **where)
        return jagrec.manage_collisions(made, "growing", tables=["ids"], ttl=30)

    pair, files = [tables(), tables(location=jagrec.EmbeddingLocation[location])], []
    make = ScratchFile.__init__
    monkeypatch.setattr(ScratchFile, "__init__", lambda *given: files.append(make(*given)))
    for ids in stream(4, 60):
        lengths = torch.tensor([len(ids), 1])
        batch = jagrec.KeyedJaggedTensor(["ids", "few"], torch.tensor([*ids, 3]), lengths=lengths)
        for one in pair:
            one(batch).values().sin().sum().backward()
    states = [[*one.parameters(), *one.engine.store.state()[0].values()] for one in pair]
    assert len(states[0][0]) > 3000
    assert all(a.equal(b.clone()) for a, b in zip(*states, strict=True))
    assert len(files) <= 3  # The first state, and a move of each to a file of its own.


@pytest.mark.parametrize("location", ["managed", "managed_caching"])
@ranks.on_ranks(2)
def test_a_step_that_found_the_disk_full_can_be_repeated(location):
    def reserve(store, more):
        if ranks.rank() == 0 and is_in_look_up() and next(calls) == failing:
            raise ValueError("the disk is full")
        real(store, more)

    def is_in_look_up():
        frames = {frame.name for frame in traceback.extract_stack()}
        # A move has reserved its room before, so it cannot fail.
        return "_follow_maps" in frames and "_move_rows" not in frames

    batches, real = [list(range(900 * i, 900 * i + 900)) for i in range(3)], RowStore.reserve
    alone, place = fused(Model()), {"sharding_type": "row_wise", "location": location}
    for ids in batches:
        loss_of(alone, ids).backward()
    for failing in itertools.count():
        model, calls = placed(Model(device="meta"), place), itertools.count()
        with mock.patch.object(RowStore, "reserve", reserve):
            for ids in batches:
                try:
                    loss = loss_of(model, ids)
                except (ValueError, jagrec.RankError):
                    loss = loss_of(model, ids)
                loss.backward()
        torch.testing.assert_close(table_of(model), table_of(alone), atol=1e-5, rtol=0)
        if ranks.gather(next(calls) <= failing)[0]:
            break
    assert failing > 3


@ranks.on_ranks(2)
def test_a_grown_state_loads_whatever_cuts_its_past_gave_it():
    for place in "row_wise", PLACES[-1]:
        model, fresh = (placed(Model(device="meta"), place) for _ in "ab")
        batches = stream(2, 16)
        for pair in zip(batches, batches, strict=True):  # The last shard takes all new rows.
            sum(loss_of(model, ids) for ids in pair).backward()
        loss_of(fresh, list(range(3000))).backward()
        fresh.load_state_dict(model.state_dict())
        for one in model, fresh:
            one.eval()
        assert fresh([5, *pair[0]]).equal(model([5, *pair[0]]))
        assert table_of(fresh).equal(table_of(model))


@ranks.on_ranks(2)
def test_it_grows_while_gradients_are_on_their_way():
    models = [jagrec.defer_updates(m) for m in (fused(Model()), placed(Model(), "row_wise"))]
    batches = stream(2, 24)
    for step, pair in enumerate(zip(batches, batches, strict=True)):
        for model in models:
            sum(loss_of(model, ids) for ids in pair).backward()
            if step % 3 == 2:
                getattr(model, "module", model).tables.fused_optimizer().step()
    assert len(table_of(models[0])) > 2000
    torch.testing.assert_close(*map(table_of, models), atol=1e-5, rtol=0)


def test_its_state_loads_into_a_larger_a_smaller_and_a_quantized_model(tmp_path):
    model, batches = fused(Model()), list(stream(3, 20))
    loss_of(model, batches[0]).backward()
    jagrec.save_checkpoint(tmp_path / "early", model)
    early = model.eval()(batches[0])
    for ids in batches:
        loss_of(model.train(), ids).backward()
    wanted, plain = model.eval()(batches[-1]), Model()
    plain.load_state_dict(model.state_dict())
    for other in plain, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert other.eval()(batches[-1]).equal(wanted)
    quantized = jagrec.quantize_inference_model(Model().eval())
    quantized.load_state_dict(jagrec.quantize_inference_model(plain).state_dict())
    torch.testing.assert_close(quantized(batches[-1]), wanted, atol=0.02, rtol=0)
    jagrec.load_checkpoint(tmp_path / "early", model)
    assert len(table_of(model)) == 1024
    assert model(batches[0]).equal(early)


def test_a_plain_table_is_refused_before_its_map_changes():
    model = Model()
    with pytest.raises(ValueError, match="fuse_embedding_optimizer"):
        model([1, 2])
    assert not owners(model)


@pytest.mark.slow
def test_growth_holds_one_copy_of_the_weights():
    code = """
        import torch, jagrec
        from jagrec.machine import system
        config = jagrec.EmbeddingBagConfig(1, 512, "ids")
        tables = jagrec.FusedEmbeddingBagCollection([config], torch.optim.Adagrad, {"lr": 0.1})
        jagrec.manage_collisions(tables, "growing")
        for step in range(200):
            ids = torch.arange(1000) + 1000 * step
            batch = jagrec.KeyedJaggedTensor(["ids"], ids, lengths=torch.tensor([1000]))
            tables(batch).values().sum().backward()
            if not step:
                system.reset_peak()
                before = system.resident_bytes(peak=True)
        print((system.resident_bytes(peak=True) - before) / (200_000 * 512 * 4 * 2))
    """
    assert float(python(code).out) < 1.1
