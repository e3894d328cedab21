"""Whole features on a GPU, or on the pretend device, against the same on the CPU."""

import json

import numpy as np
import pytest
import torch
from pyarrow import parquet

import jagrec as library
from jagrec import EmbeddingLocation
from tests import logs, pretend
from tests.commands import jagrec
from tests.days import RANKING, RETRIEVAL, day, days
from tests.kinds import TRITON_DEVICE as DEVICE
from tests.kinds import sample_of, table
from tests.oracle import OPTIMIZERS, descend, flat_output, random_batch
from tests.own_models import SETTINGS, log, without_dropout
from tests.plans import holds_against_one_process
from tests.ranks import on_ranks, rank

pytestmark = pytest.mark.skipif(DEVICE.type == "cpu", reason="test_pretend.py runs these")
CPU = torch.device("cpu")


def on_both(configs, optimizer="rowwise", device=DEVICE, **options):
    made, is_pooled = [], hasattr(configs[0], "pooling")
    kind = library.FusedEmbeddingBagCollection if is_pooled else library.FusedEmbeddingCollection
    for place in device, CPU:
        torch.manual_seed(0)
        made.append(kind(configs, *OPTIMIZERS[optimizer], device=place, **options))
    return made


def train_both(modules, drawn, steps):
    for _ in range(steps):
        features, outputs = random_batch(drawn, 7), []
        for module in modules:
            outputs.append(flat_output(module(features.to(module.device))))
            descend(outputs[-1].cpu())
            module.fused_optimizer().step()
        assert_close(*outputs)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4, check_device=False)


def everything(module):
    state = module.fused_optimizer().state_dict()["state"]
    slots = {f"{name} {slot}": t for name, held in state.items() for slot, t in held.items()}
    return {key: tensor.clone() for key, tensor in (module.state_dict() | slots).items()}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mpzch", {"ttl": 1, "clock": "steps"}),
        pytest.param(
            "mpzch",
            {"ttl": 0, "clock": "steps", "disable_fallback": True, "opt_in_prob": 50},
            marks=pytest.mark.slow,
        ),
        ("mch", {"eviction_interval": 2, "buckets": 2}),
        pytest.param(
            "mch",
            {"eviction_interval": 1, "eviction_policy": library.LRU_EvictionPolicy()},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_id_maps_give_the_same_rows_and_counters(kind, options):
    modules = on_both([table("", 12, 4, "a"), table("", 8, 4, "b"), table("", 9, 4, "c")])
    for module in modules:
        library.manage_collisions(module, kind, tables=["a", "b"], **options)
    drawn = [table("", 40, 4, "a"), table("", 2**62, 4, "b"), table("", 9, 4, "c")]
    train_both(modules, drawn, 2)
    features = random_batch(drawn, 7)
    held = [module(features.to(module.device)) for module in modules]  # Its rows are pinned.
    train_both(modules, drawn, 2)
    assert_close(*(output.values() for output in held))
    assert modules[0].id_maps.counters() == modules[1].id_maps.counters()
    assert modules[0].id_maps.counters()["b"]["evictions"] > 0
    assert_close(*map(everything, modules))


@pytest.mark.slow
@pytest.mark.parametrize("location", ["DEVICE", "MANAGED", "MANAGED_CACHING"])
def test_a_growing_table_and_its_delta_equal_the_cpus(location, tmp_path):
    configs = [table("", 1, 4, "a"), table("", 9, 4, "b")]
    modules, served = on_both(configs, location=EmbeddingLocation[location]), on_both(configs)
    for module in *modules, *served:
        library.manage_collisions(module, "growing", tables=["a"], ttl=1)
    library.track_changes(modules[0])
    for first in 0, 700, 1400, 2100:
        ids = torch.cat([torch.arange(first, first + 700), torch.tensor([first % 9])])
        features = library.KeyedJaggedTensor(["a", "b"], ids, lengths=torch.tensor([700, 1]))
        for module in modules:
            descend(flat_output(module(features.to(module.device))).cpu())
    assert modules[0].id_maps.counters()["a"]["evictions"] > 0
    assert_close(*map(everything, modules))
    library.save_delta(tmp_path / "delta", modules[0])
    library.load_delta(tmp_path / "delta", served[0])
    assert_close(served[0].table_weights(), modules[1].table_weights())


@pytest.mark.parametrize("location", sample_of(["MANAGED", "MANAGED_CACHING", "HOST"], "HOST"))
def test_a_device_with_no_index_checkpoints_the_state_of_offloaded_tables(location, tmp_path):
    configs, where = [table("", 60, 4, "a")], {"location": EmbeddingLocation[location]}
    modules, fresh = (on_both(configs, "adam", DEVICE.type, **where) for _ in "ab")
    train_both(modules, configs, 2)
    library.save_checkpoint(tmp_path / "saved", modules[0])
    for module in fresh:
        library.load_checkpoint(tmp_path / "saved", module)
        assert_close(everything(module), everything(modules[1]))
    train_both(fresh, configs, 1)


@pytest.mark.parametrize("kind", ["pooled", "sequence"])
def test_deferred_updates_and_skipped_ids(kind):
    configs = [table(kind, 9, 4, "a", ["x", "y"]), table(kind, 5, 4, "b", ["y"])]
    modules = on_both(configs, "adam", out_of_range="skip")
    for is_deferred in False, True:
        for module in modules:
            library.defer_updates(module, is_deferred)
        train_both(modules, [table(kind, 12, 4, "a", ["x", "y"])], 2)
    assert modules[0].skipped_ids() == modules[1].skipped_ids() != {}
    assert_close(*map(everything, modules))


def test_a_step_of_several_calls_with_a_spare_key_and_a_move_back():
    configs = [table("", 9, 4, "a", ["x", "y"]), table("", 5, 4, "b", ["y"])]
    modules = on_both(configs, "adam")
    for is_deferred in False, False, True:
        batches = [random_batch([*configs, table("", 99, 4, "spare")], 5) for _ in "ab"]
        for module in modules:
            library.defer_updates(module, is_deferred)
            descend(torch.cat([module(b.to(module.device)).values().cpu() for b in batches]))
            module.fused_optimizer().step()
    modules[0].to(CPU)
    train_both(modules, configs, 1)
    assert_close(*map(everything, modules))


@pytest.mark.skipif(not pretend.IS_ON, reason="these ranks are not on NCCL")
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pooled", "sequence"])
@on_ranks(2)
def test_sharded_tables_train_and_checkpoint_like_one_process(kind, tmp_path):
    cut = {"column_cuts": [0, 5, 10], "row_cuts": [0, 20, 37], "ranks": [[0, 1], [1, 1]]}
    places = [cut, {"sharding_type": "row_wise", "returns": "sums"}, "data_parallel", "table_wise"]
    holds_against_one_process(tmp_path, kind, places, places[2:], "rowwise")


@pytest.mark.skipif(not pretend.IS_ON, reason="these ranks are not on NCCL")
@on_ranks(2)
def test_sharded_id_maps_and_caches():
    configs, models = [table("", 12, 4, "a"), table("", 40, 4, "b")], []
    cached = {"sharding_type": "row_wise", "location": "managed_caching"}
    plan = library.ShardingPlan({"": {"a": "row_wise", "b": cached}})
    for place in DEVICE.type, CPU:
        module = on_both(configs, device="meta")[0]
        options = {"ttl": 0, "clock": "steps", "total_num_buckets": 2}
        library.manage_collisions(module, "mpzch", tables=["a"], **options)
        models.append(library.DistributedModelParallel(module, device=place, plan=plan))
    torch.manual_seed(rank())
    for _ in range(3):
        features = random_batch([table("", 10**9, 4, "a"), configs[1]], 5)
        for model in models:
            descend(model(features.to(model.device)).values().cpu())
    assert_close(*map(library.full_state_dict, models))


OWN = {"id_map": "mpzch", "table_rows": 32, "model": without_dropout}


@pytest.mark.parametrize(
    "options", [{}, pytest.param(OWN, marks=pytest.mark.slow)], ids=["dlrm", "own"]
)
def test_a_model_that_was_trained_there_resumes_predicts_and_exports(options, tmp_path):
    rows, scores = log(160), []
    settings = SETTINGS | {"batch_size": 72, "epochs": 1, "embedding_dim": 16} | options
    for name in DEVICE.type, "cpu":
        library.train(rows, out=tmp_path / name, device=name, **settings)
        more = settings | {"epochs": 2, "resume": True}
        run = library.train(rows, out=tmp_path / name, device=name, **more)
        scores.append(run.predictor.predict(rows))
    np.testing.assert_allclose(*scores, atol=2e-3)

    run, model = tmp_path / DEVICE.type, ["--model", "tests.own_models:without_dropout"]
    model = model if options else []
    assert json.loads((run / "metrics.json").read_text())["kernel_backend"] == "triton"
    parquet.write_table(rows, tmp_path / "rows.parquet")
    assert jagrec("export", run, "--dtype", "int8", "--out", tmp_path / "int8", *model).status == 0
    printed = jagrec("predict", tmp_path / "int8", tmp_path / "rows.parquet", *model).out
    np.testing.assert_allclose(np.float32(printed.split()[1:]), scores[0], atol=0.02)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::jagrec.PerformanceWarning")
@pytest.mark.parametrize("model", ["sasrec", "hstu"])
def test_a_retrieval_model_that_was_trained_there_gives_the_cpus_scores(model, tmp_path):
    side = logs.write(tmp_path / "items.csv", [(f"i{n}", f"g{n % 4}") for n in range(50)], "what,g")
    settings = logs.COLUMNS | logs.SMALL | {"model": model, "dropout": 0, "join": f"{side}:what"}
    settings |= {"epochs": 1, "batch_size": 40, "eval_every": 99}
    rows = logs.frame(logs.shop(400, 20, 50))
    runs = [library.train(rows, device=name, **settings) for name in (DEVICE.type, "cpu")]
    assert runs[0].metrics["kernel_backend"] == "triton"
    np.testing.assert_allclose(*(run.predictor.recommend()["score"] for run in runs), atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    [RANKING, RANKING | {"model": "dlrm"}, RETRIEVAL | {"dropout": 0}],
    ids=["default", "dlrm", "retrieval"],
)
def test_an_update_there_gives_the_cpus_model_and_its_delta(task, tmp_path):
    base, scores = library.train(days(range(2), rows=150), **task | {"epochs": 1}), []
    new = day(4, rows=100)

    def scores_of(predictor):
        return predictor.predict(new) if "label" in task else predictor.recommend()["score"]

    for name in "cpu", DEVICE.type:
        run = library.train(new, from_run=base, device=name, max_idle=1, force=True)
        scores.append(scores_of(run.predictor))
    assert run.metrics["kernel_backend"] == "triton"
    np.testing.assert_allclose(*scores, atol=0.02)
    run.export(tmp_path / "delta", since=base)
    base.predictor.update(tmp_path / "delta")
    np.testing.assert_allclose(scores_of(base.predictor), scores[1], atol=1e-5)
