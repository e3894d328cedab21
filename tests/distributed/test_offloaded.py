import copy

import pytest
import torch

import jagrec
from tests import dlrm, ranks
from tests.kinds import table
from tests.oracle import descend, flat_output
from tests.plans import declare, mixed_tables, random_batches, shard
from tests.ranks import on_ranks

CUT = {"column_cuts": [0, 5, 10], "row_cuts": [0, 20, 37], "ranks": [[0, 1], [1, 1]]}
PLACES = [CUT, *({"sharding_type": kind} for kind in ("data_parallel", "table_wise", "row_wise"))]
CACHED = {"location": "managed_caching", "cache_load_factor": 0.01}
MANAGED = {"location": "managed"}


def with_storage(places, *locations):
    return [place | locations[i % len(locations)] for i, place in enumerate(places)]


@pytest.mark.parametrize(
    ("kind", "optimizer"),
    [("pooled", "rowwise"), pytest.param("sequence", "lamb", marks=pytest.mark.extended)],
)
@on_ranks(2)
def test_any_plan_trains_and_resumes_bit_for_bit_as_in_memory(tmp_path, kind, optimizer):
    configs = mixed_tables(kind)
    models = [
        shard(configs, with_storage(PLACES, *where), optimizer)
        for where in ([CACHED, MANAGED], [{}])
    ]
    for step in range(6):
        if step == 2:
            for number, where in enumerate([[{}, CACHED, MANAGED], [{}]]):
                jagrec.save_checkpoint(tmp_path / "saved", models[number])
                models[number] = shard(configs, with_storage(PLACES[1:], *where), optimizer, seed=1)
                jagrec.load_checkpoint(tmp_path / "saved", models[number])
        if step == 4:
            models[0] = jagrec.defer_updates(copy.deepcopy(models[0]))
            jagrec.defer_updates(models[1])
        features = random_batches(configs, step)[ranks.rank()]
        for model in models:
            descend(flat_output(model(features)))
            model.fused_optimizer.step()
    dlrm.assert_alike(*models, tolerance=0)
    dlrm.assert_alike(*map(jagrec.quantize_inference_model, models), tolerance=0)


@on_ranks(2)
def test_a_huge_table_stays_sparse_through_sharding_and_another_plan(tmp_path):
    configs = [table("", 10**8, 10, "a")]
    alone = declare(configs, "rowwise", device="cpu", location=jagrec.EmbeddingLocation.MANAGED)
    features = random_batches(configs, 1)[0]
    descend(alone(features).values())
    expected = alone(features).values()
    plan = jagrec.ShardingPlan({"": {"a": "column_wise"}})
    jagrec.save_checkpoint(tmp_path / "saved", jagrec.DistributedModelParallel(alone, plan=plan))
    assert sum(file.stat().st_size for file in (tmp_path / "saved").iterdir()) < 20_000
    other = shard(configs, [{"sharding_type": "row_wise", **MANAGED}], "rowwise", seed=1)
    jagrec.load_checkpoint(tmp_path / "saved", other)
    torch.testing.assert_close(other(features).values(), expected)


@on_ranks(2)
def test_offloaded_shards_and_copies_that_each_rank_filled_alone_are_gathered_and_made_equal():
    configs = [table("", 4, 10, "cut"), table("", 4, 10, "copied")]
    places = [{"sharding_type": kind, **MANAGED} for kind in ("row_wise", "data_parallel")]
    model = shard(configs, places)
    cut, copied = (weight.detach() for weight in model.parameters())
    cut.pieces[0].fill_(1 + ranks.rank())
    copied.fill_(3 + ranks.rank())[2] = 7
    model.init_data_parallel()
    found = [weight[:, 0].tolist() for weight in jagrec.full_state_dict(model).values()]
    assert found == [[1, 1, 2, 2], [3, 3, 7, 3]]


@on_ranks(2)
def test_a_pipeline_prefetches_at_the_owners():
    places = [{"sharding_type": kind} for kind in dlrm.PLACES]
    piped, plain = (
        dlrm.build(with_storage(places, CACHED | {"cache_load_factor": 0.5})),
        dlrm.build(places),
    )
    pipeline = jagrec.TrainPipelineSparseDist(piped, dlrm.optimizer_of(piped), "cpu")
    batches = [dlrm.batches_at(step)[ranks.rank()] for step in range(12)]
    stream, optimizer = iter(batches), dlrm.optimizer_of(plain)
    for batch in batches:
        pipeline.progress(stream)
        dlrm.step(plain, optimizer, [batch])
    dlrm.assert_alike(piped, plain, tolerance=0)
    counted = piped.get_submodule(dlrm.PATH).cache_counters()["b"]
    assert counted["prefetched"] > counted["misses"]
