"""Managed collections on several ranks, against one process on the global batch."""

import random

import pytest
import torch
from torch import nn

import jagrec
from tests import ranks
from tests.oracle import batch
from tests.ranks import on_ranks

KINDS = ["row_wise", "table_wise", "column_wise", "data_parallel"]


class Model(nn.Module):
    """Every kind of map, in a wrapped pooled collection and in a sequence one."""

    def __init__(self, device="cpu"):
        super().__init__()
        features = {"probe": ["a", "b"], "sorted": ["c"], "direct": ["d"]}
        bags = [jagrec.EmbeddingBagConfig(24, 3, t, feature_names=f) for t, f in features.items()]
        passes = jagrec.probabilistic_threshold_filter
        policy = jagrec.DistanceLFU_EvictionPolicy(1.0, lambda counts: passes(counts, 0.5))
        maps = {
            "probe": jagrec.HashZchManagedCollisionModule(
                *(24, device, 4, 3),
                eviction_policy_name=jagrec.HashZchEvictionPolicyName.PER_FEATURE_TTL_EVICTION,
                eviction_config=jagrec.HashZchEvictionConfig(["a", "b"], per_feature_ttl=[0, 1]),
                opt_in_prob=80,
                disable_fallback=True,
                clock="steps",
            ),
            "sorted": jagrec.MCHManagedCollisionModule(24, device, policy, 2, buckets=2),
        }
        self.pooled = jagrec.ManagedCollisionEmbeddingBagCollection(
            jagrec.EmbeddingBagCollection(bags, device=device),
            jagrec.ManagedCollisionCollection(maps, bags),
        )
        self.sequences, self.hashed = (
            jagrec.manage_collisions(jagrec.EmbeddingCollection([config], device), *kind, **options)
            for config, kind, options in [
                (jagrec.EmbeddingConfig(9, 3, "a"), [], {"ttl": 0, "clock": "steps"}),
                (jagrec.EmbeddingConfig(9, 3, "b"), ["hash"], {}),
            ]
        )
        jagrec.apply_optimizer_in_backward(torch.optim.Adagrad, self.parameters(), {"lr": 0.1})

    def forward(self, features):
        outputs = [self.pooled(features)[0].values()]
        outputs += [self.sequences(features)["a"].values(), self.hashed(features)["b"].values()]
        return sum((output + 1).square().sum() for output in outputs) * self.scale, outputs


def build(kind, seed=0, device="cpu"):
    """With no kind, for one process. Ranks average their gradients, and it adds them."""
    torch.manual_seed(seed)
    model = Model(device)
    model.scale = ranks.size() if kind else 1
    if kind is None:
        return jagrec.fuse_embedding_optimizer(model, torch.optim.SGD, {"lr": 1})
    tables = {
        "pooled._embedding_module": ["probe", "sorted", "direct"],
        "sequences": "a",
        "hashed": "b",
    }
    plan = {path: dict.fromkeys(names, kind) for path, names in tables.items()}
    return jagrec.DistributedModelParallel(model, plan=jagrec.ShardingPlan(plan))


def batches(step):
    """This rank's, and the global one. Some ranks have no samples."""
    draw, size = random.Random(step), 8
    bags = {
        f: [
            [draw.randrange(-30, 30) * (2**50 + 1) for _ in range(draw.randrange(4))]
            for _ in range(size)
        ]
        for f in "abc"
    } | {"d": [[draw.randrange(24)] for _ in range(size)]}
    cuts = [0, *sorted(draw.randrange(size + 1) for _ in range(ranks.size() - 1)), size]
    mine = slice(*cuts[ranks.rank() : ranks.rank() + 2])
    return batch({f: samples[mine] for f, samples in bags.items()}), batch(bags)


def assert_steps_alike(sharded, alone, steps):
    for step in steps:
        found, expected = (m(b) for m, b in zip((sharded, alone), batches(step), strict=True))
        everyone = ranks.gather([output.detach() for output in found[1]])
        torch.testing.assert_close(list(map(torch.cat, zip(*everyone, strict=True))), expected[1])
        found[0].backward()
        expected[0].backward()


def assert_same_state(sharded, alone):
    torch.testing.assert_close(dict(jagrec.full_state_dict(sharded)), dict(alone.state_dict()))
    assert sharded.module.pooled.id_maps.counters() == alone.pooled.id_maps.counters()


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(3)
def test_any_plan_maps_and_trains_like_one_process(kind):
    sharded, alone = build(kind, device="meta" if kind == "row_wise" else "cpu"), build(None)
    assert_steps_alike(sharded, alone, range(9))
    assert_steps_alike(sharded.eval(), alone.eval(), [9])
    assert_same_state(sharded, alone)
    assert all(found["evictions"] for found in alone.pooled.id_maps.counters().values())


def _go_on(load, save, kind, first):
    alone = build(None)
    for step in range(first):
        alone(batches(step)[1])[0].backward()
    sharded = build(kind, seed=first)
    if load:
        jagrec.load_checkpoint(load, sharded)
    assert_steps_alike(sharded, alone, range(first, first + 3))
    assert_same_state(sharded, alone)
    jagrec.save_checkpoint(save, sharded)


def test_a_checkpoint_goes_on_under_other_ranks_even_between_revisions(tmp_path):
    ranks.run(2, _go_on, None, tmp_path / "3", "row_wise", 0)
    ranks.run(3, _go_on, tmp_path / "3", tmp_path / "6", "row_wise", 3)
    ranks.run(2, _go_on, tmp_path / "6", tmp_path / "9", "column_wise", 6)


@on_ranks(3)
def test_trained_maps_are_sharded_or_loaded_whole():
    alone, twin, loaded = build(None), build(None), build("row_wise", seed=1)
    for step in range(3):
        (alone(batches(step)[1])[0] + twin(batches(step)[1])[0]).backward()
    loaded.load_state_dict(alone.state_dict())
    assert_same_state(loaded, alone)
    twin.scale = ranks.size()
    assert_steps_alike(jagrec.DistributedModelParallel(twin), alone, range(3, 7))


@on_ranks(3)
def test_deferred_gradients_pin_the_same_rows_as_in_one_process():
    sharded, alone, eager = (build(kind) for kind in ("row_wise", None, None))
    jagrec.defer_updates(sharded)
    jagrec.defer_updates(alone)
    for first in 0, 4:
        assert_steps_alike(sharded, alone, range(first, first + 4))
        if not first:
            assert sharded.module.pooled.id_maps.counters()["probe"]["evictions"] == 0
        sharded.fused_optimizer.step()
        for fused in alone.pooled._embedding_module, alone.sequences, alone.hashed:
            fused.fused_optimizer().step()
    assert_same_state(sharded, alone)
    for step in range(4):
        eager(batches(step)[1])[0].backward()
    assert eager.pooled.id_maps.counters()["probe"]["evictions"] > 0


@pytest.mark.filterwarnings("error")
@on_ranks(4)
def test_a_pipeline_maps_no_batch_before_its_step():
    sharded, alone = build("row_wise"), build(None)
    pipeline = jagrec.TrainPipelineSparseDist(sharded, sharded.fused_optimizer, "cpu")
    mine = (batches(step)[0] for step in range(8))
    for step in range(6):
        pipeline.progress(mine)
        alone(batches(step)[1])[0].backward()
    assert_same_state(sharded, alone)


@on_ranks(2)
def test_one_ranks_bad_batch_or_mode_raises_on_all_and_changes_no_map():
    sharded, (mine, _) = build("row_wise"), batches(0)
    with pytest.raises(KeyError, match="reads feature 'c'"):
        sharded(mine.permute([0, 1]) if ranks.rank() else mine)
    with pytest.raises(ValueError, match="disagree on which id maps train"):
        sharded.train(ranks.rank() == 0)(mine)
    assert sharded.module.pooled.id_maps.counters()["probe"]["queries"] == 0


@on_ranks(2)
def test_the_latest_time_of_any_rank_counts():
    now, tables = [0], jagrec.EmbeddingBagCollection([jagrec.EmbeddingBagConfig(1, 3, "t")])
    jagrec.apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 0.1})
    model = jagrec.DistributedModelParallel(
        jagrec.manage_collisions(tables, ttl=5, clock=lambda: now[0])
    )
    for raw, latest in (1, 2**40), (2, 2**40 + 5), (3, 2**40 + 6):
        now[0] = latest * ranks.rank()
        model(batch({"t": [[raw]]})).values().sum().backward()
        assert model.id_maps.counters()["t"]["evictions"] == (raw == 3)


@on_ranks(2)
def test_maps_do_not_train_under_distributed_data_parallel():
    tables = jagrec.EmbeddingBagCollection([jagrec.EmbeddingBagConfig(8, 4, "t")])
    model = nn.parallel.DistributedDataParallel(jagrec.manage_collisions(tables))
    with pytest.raises(ValueError, match="Use DistributedModelParallel"):
        model(batch({"t": [[ranks.rank()]]}))
